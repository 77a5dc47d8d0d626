"""What a storage backend must do. Paths are literal: nothing here is a glob."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

_SYSTEM_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_SYSTEM_NAMES |= {"lost+found", "System Volume Information"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name or not _SYSTEM_NAMES.isdisjoint(name.split("/"))


class Entry(NamedTuple):
    """A file. `name` is relative to the folder that was listed.

    A folder marker's name is empty or ends in a slash. A dangling link has no version.
    """

    name: str
    size: int
    version: str

    def is_at(self, version: str) -> bool:
        """What follows a slash in a version hints at a change, but is no proof of one."""
        return (
            self.version == version or self.version.partition("/")[0] == version.partition("/")[0]
        )


class Children(NamedTuple):
    folders: list[str]
    files: list[Entry]


class Backend(Protocol):
    # Other machines reach it, and each request waits long enough to be worth overlapping.
    is_remote: bool
    # A `walk` costs nothing for the names before its start, so several workers can share one.
    lists_ranges: bool
    # A file that is written again with the same bytes gets the same version.
    versions_follow_bytes: bool
    # A Google account opens it, so Dataflow and its workers need no other credentials.
    takes_google_accounts: bool

    def normalized(self, path: str) -> str:
        """The one spelling of what a user typed. Raises ValueError, with the right form."""

    def real_path(self, path: str) -> str:
        """With its links followed."""

    def stat(self, path: str) -> Entry | None:
        """The file at `path`, or None if there is none or it is a folder."""

    def is_gzipped(self, path: str) -> bool:
        """Whether it has `Content-Encoding: gzip`, so that `stat` gives the size when packed."""

    def children(self, folder: str, limit: int | None = None) -> Children:
        """What is directly in a folder, sorted; only the first `limit` names, if given."""

    def walk(self, folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
        """Every file below a folder, lazily, in order of name, from `start` up to before `end`.

        A hidden folder that cannot be listed comes as an empty file.
        """

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
        """Raises ChangedError if a version is given and the file is no longer at it."""

    def open(self, path: str) -> IO[bytes]:
        """A buffered, seekable stream for a file that may not fit in memory."""

    def writer(
        self, path: str, *, replace: bool = False, durable: bool = True
    ) -> AbstractContextManager[IO[bytes]]:
        """The file appears whole when the block ends, or not at all if the block raises.

        Raises AlreadyExistsError unless `replace`. With `durable` it survives a power cut.
        """

    def promote(self, source: str, target: str) -> None:
        """Gives a file a second name, only if that is free. The source may or may not remain."""

    def link(self, source: str, target: str, version: str) -> bool:
        """Gives a file a second, new name with no byte read. False if that cannot be done.

        Raises ChangedError if the source is no longer at the version.
        """

    def checksum(self, path: str) -> str:
        """CRC-32C, as eight hex digits."""

    def delete(self, path: str, version: str = "") -> None:
        """Does nothing if the file is gone, or is not at the given version."""

    def prune(self, folder: str) -> None:
        """Removes a folder, and those below it, where they hold no file."""
