"""The interface that every storage backend implements, and the types that it returns.

Paths are always literal. No operation treats a path as a glob.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

# Files and folders that operating systems and tools leave among a user's own.
_SYSTEM_NAMES = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "Thumbs.db",
    "desktop.ini",
    "lost+found",
    "System Volume Information",
}


def is_hidden(name: str) -> bool:
    """Returns whether any part of a relative path starts with a dot or is a system file's name."""
    return name.startswith(".") or "/." in name or not _SYSTEM_NAMES.isdisjoint(name.split("/"))


class Entry(NamedTuple):
    """A file as a listing or `stat` reports it."""

    # The path relative to the folder that was listed. A bucket's folder marker has a name that is
    # empty or ends in a slash.
    name: str
    size: int
    # Changes when the file does. It is empty for a dangling link.
    version: str

    def is_at(self, version: str) -> bool:
        """Returns whether the file has the given version, ignoring anything after a slash.

        The part of a version after a slash hints at a change, but does not prove one.
        """
        if self.version == version:
            return True
        return self.version.partition("/")[0] == version.partition("/")[0]


class Children(NamedTuple):
    """The subfolders and the files that are directly in one folder."""

    folders: list[str]
    files: list[Entry]


def sorted_children(entries: Mapping[str, Entry | None], limit: int | None) -> Children:
    """Returns the first `limit` names of a bucket's listing, split into folders and files.

    In `entries`, a folder's name ends in a slash, and a file's name maps to its entry.
    """
    names = sorted(entries)[:limit]
    folders = [name[:-1] for name in names if name.endswith("/")]
    file_entries = [entries[name] for name in names if not name.endswith("/")]
    return Children(folders, [entry for entry in file_entries if entry])


class Backend(Protocol):
    """The operations and abilities of one kind of storage."""

    # Whether other machines can reach the storage. Its requests are then slow enough to be worth
    # running in parallel.
    is_remote: bool
    # Whether `walk` skips the names before `start` at no cost, so that several workers can each
    # list one range of a folder.
    lists_ranges: bool
    # Whether a file that is written again with the same bytes gets the same version.
    versions_follow_bytes: bool
    # Whether a Google account gives access, so that Dataflow's workers need no other credentials.
    takes_google_accounts: bool

    def normalized(self, path: str) -> str:
        """Returns the canonical spelling of a path that a user typed.

        Raises ValueError, with a message that shows the right form, if the path is malformed.
        """

    def real_path(self, path: str) -> str:
        """Returns the path with all symbolic links resolved."""

    def stat(self, path: str) -> Entry | None:
        """Returns the file's entry, or None if the path does not exist or is a folder."""

    def is_gzipped(self, path: str) -> bool:
        """Returns whether the file is stored with `Content-Encoding: gzip`.

        For such a file, `stat` gives the compressed size.
        """

    def children(self, folder: str, limit: int | None = None) -> Children:
        """Returns the subfolders and files directly in a folder, sorted by name.

        With a `limit`, only that many of the first names are returned, counting both kinds.
        """

    def walk(self, folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
        """Yields every file below a folder, lazily and in order of name.

        Only names from `start` up to, but not including, `end` are yielded. An empty `end` sets no
        bound. A hidden folder that cannot be listed is yielded as an empty file.
        """

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
        """Returns a file's bytes from `start` up to `end`; by default, the whole file.

        Raises ChangedError if a version is given and the file has another version or is gone.
        """

    def open(self, path: str) -> IO[bytes]:
        """Opens a buffered, seekable stream, for a file that may not fit in memory."""

    def writer(
        self, path: str, *, replace: bool = False, durable: bool = True
    ) -> AbstractContextManager[IO[bytes]]:
        """Returns a context manager that writes a file atomically.

        The file appears whole when the block ends, or not at all if the block raises. If the file
        exists, AlreadyExistsError is raised unless `replace` is set. A file that is written with
        `durable` survives a power cut.
        """

    def promote(self, source: str, target: str) -> None:
        """Makes a finished file available as `target`. The source may or may not remain.

        Raises AlreadyExistsError if the target exists.
        """

    def replace(self, source: str, target: str) -> None:
        """Does the same as `promote`, but replaces an existing target atomically.

        Raises NotFoundError if the source is gone.
        """

    def link(self, source: str, target: str, version: str) -> bool:
        """Makes a file also available under the new name `target`, without reading its bytes.

        Returns False if the storage cannot do that. Raises ChangedError if the source does not
        have the given version.
        """

    def checksum(self, path: str) -> str:
        """Returns the file's CRC-32C as eight hex digits."""

    def delete(self, path: str, version: str = "") -> None:
        """Deletes a file, unless it is gone already or does not have the given version."""

    def prune(self, folder: str) -> None:
        """Removes a folder and its subfolders, except for those that contain files."""
