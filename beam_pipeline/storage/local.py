"""The storage backend for the local disk, and for mounted file systems such as gcsfuse."""

import contextlib
import errno
import os
import stat
from collections import Counter
from collections.abc import Iterator
from typing import IO

from beam_pipeline.errors import AlreadyExistsError, ChangedError, NotFoundError, StorageError
from beam_pipeline.storage import disk
from beam_pipeline.storage.base import Children, Entry, is_hidden
from beam_pipeline.storage.crc import checksum_of

# The error numbers that mean that there is nothing at a path.
_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
# The error numbers with which gcsfuse, Google Drive and exFAT refuse to make a hard link.
_NO_LINKS = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK, errno.EXDEV, errno.EINVAL}
# How often a walk may reach one folder through symbolic links before it gives up.
_MAX_VISITS = 100
_BUFFER_BYTES = 2**20
# The shell's `<(command)` and /dev/stdin are pipes that the user passes on purpose.
_INTENDED_PIPES = ("/dev/fd/", "/dev/stdin", "/proc/self/fd/")
_FIXES = {
    errno.ENOSPC: "Free some space, then run the same command again.",
    errno.EDQUOT: "Free some space, then run the same command again.",
    errno.EACCES: "Fix its permissions, then run the same command again.",
    errno.EROFS: "Choose a folder that can be written to.",
}


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns an OSError in the block into "Cannot <action> <path>", with the cause and a fix.

    Raises NotFoundError for a missing file, and StorageError otherwise.
    """
    try:
        yield
    except OSError as error:
        raise _storage_error(error, action, path) from error


def _storage_error(error: OSError, action: str, path: str) -> StorageError:
    fix = _FIXES.get(error.errno or 0, "Check the path, then run the same command again.")
    error_class = NotFoundError if error.errno == errno.ENOENT else StorageError
    return error_class(f"Cannot {action} {path}: {error.strerror or error}.\n{fix}")


def _stat_or_none(path: str) -> os.stat_result | None:
    """Returns `os.stat(path)`, or None if there is no such file.

    Any other failure raises a storage error.
    """
    try:
        return os.stat(path)
    except ValueError:  # No file can have this name, for example because it holds a null byte.
        return None
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise _storage_error(error, "read", path) from error


def _entry(name: str, status: os.stat_result | None) -> Entry:
    """Returns a file's `Entry`, whose version is made of its size and its times.

    Without a `status`, the entry has the size 0 and no version.
    """
    if status is None:
        return Entry(name, 0, "")
    # Pipes and devices count as empty, so that no reader blocks on them.
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    # The change time reveals an edit that kept the size and the modification time, so that no old
    # part file is reused for it. It goes after the slash, as a mere hint, because a new hard link
    # changes it too.
    return Entry(name, size, f"{size}-{status.st_mtime_ns}/{status.st_ctime_ns}")


def _open_without_blocking(path: str, flags: int) -> int:
    """Returns a new file descriptor without waiting for a writer, as opening a named pipe would."""
    # Windows has no O_NONBLOCK.
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _open_refusing_pipes(path: str, flags: int) -> int:
    """Returns a new file descriptor, or raises StorageError for an unintended pipe or device."""
    if path.startswith(_INTENDED_PIPES):
        return os.open(path, flags)
    descriptor = _open_without_blocking(path, flags)
    if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        os.close(descriptor)
        raise StorageError(f"{path} is a pipe or a device.\nReplace it with a regular file.")
    return descriptor


def _sorted_names(folder: str) -> list[str]:
    """Returns the names in a folder, or an empty list if the folder does not exist.

    A subfolder's name ends in a slash, so that the names sort in the same order as in a bucket.
    """
    with explained("list", folder):
        try:
            with os.scandir(folder) as items:
                return sorted(item.name + "/" if _is_folder(item) else item.name for item in items)
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise


def _is_folder(item: os.DirEntry[str]) -> bool:
    try:
        return item.is_dir()
    except OSError:
        return False


def _count_visit(real_folder: str, folder: str, visits: Counter[str]) -> None:
    """Counts one visit of a walk to a folder, and raises StorageError after too many.

    Skipping loops is not enough: ten folders that all link to each other have a million paths that
    contain no loop.
    """
    visits[real_folder] += 1
    if visits[real_folder] > _MAX_VISITS:
        raise StorageError(
            f"Over {_MAX_VISITS} ways lead to {real_folder} through links, such as {folder}.\n"
            "Remove the links between these folders."
        )


def _link_or_rename(source: str, target: str) -> None:
    """Gives a file the name `target`, or raises AlreadyExistsError if that name is taken."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise AlreadyExistsError(f"{target} already exists.") from None
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        # With a rename, the target is still either whole or absent. But two runs could both pass
        # this check.
        if os.path.lexists(target):
            raise AlreadyExistsError(f"{target} already exists.") from None
        os.rename(source, target)


class LocalDisk:
    """The `Backend` for local paths. A file's version is made of its size and its timestamps."""

    is_remote = False
    lists_ranges = False
    versions_follow_bytes = False
    takes_google_accounts = False

    def normalized(self, path: str) -> str:
        """Returns the absolute path, with a leading `~` expanded."""
        return os.path.abspath(os.path.expanduser(path))

    def real_path(self, path: str) -> str:
        """Returns the absolute path with all symbolic links resolved."""
        return os.path.realpath(path)

    def stat(self, path: str) -> Entry | None:
        """Returns the file's entry, or None if the path does not exist or is a folder."""
        status = _stat_or_none(path)
        if status is None or stat.S_ISDIR(status.st_mode):
            return None
        return _entry(os.path.basename(path), status)

    def is_gzipped(self, path: str) -> bool:
        """Returns False, because a local file has no content encoding."""
        return False

    def children(self, folder: str, limit: int | None = None) -> Children:
        """Returns the first `limit` subfolders and files directly in a folder, sorted by name."""
        names = _sorted_names(folder)[:limit]
        folders = [name[:-1] for name in names if name.endswith("/")]
        file_names = [name for name in names if not name.endswith("/")]
        files = [_entry(name, _stat_or_none(f"{folder}/{name}")) for name in file_names]
        return Children(folders, files)

    def walk(self, folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
        """Yields the files below a folder in order of name, from `start` up to before `end`.

        Symbolic links are followed, except for those that lead back to a parent folder.
        """
        for entry in self._walk(folder, "", (), Counter()):
            if end and entry.name >= end:
                return
            if entry.name >= start:
                yield entry

    def _walk(
        self, folder: str, prefix: str, ancestors: tuple[str, ...], visits: Counter[str]
    ) -> Iterator[Entry]:
        """Yields the files below a folder, whose own path from the walk's root is `prefix`."""
        real_folder = os.path.realpath(folder)
        # Following a link back to an ancestor would never end, and would find no new file.
        if real_folder in ancestors:
            return
        _count_visit(real_folder, folder, visits)
        try:
            names = _sorted_names(folder)
        except StorageError:
            if not is_hidden(prefix):
                raise
            yield _entry(prefix[:-1], None)
            return
        folder_with_slash = os.path.join(folder, "")
        for name in names:
            path = folder_with_slash + name
            if name.endswith("/"):
                yield from self._walk(path, prefix + name, (*ancestors, real_folder), visits)
            else:
                yield _entry(prefix + name, _stat_or_none(path))

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
        """Returns a file's bytes from `start` up to `end`, as `Backend.read` describes."""
        # A version with a size above 0 is that of a regular file, and is checked below. So such a
        # file needs no separate check for being a pipe.
        is_regular_file = version and not version.startswith("0-")
        opener = _open_without_blocking if is_regular_file else _open_refusing_pipes
        # Reading to the end without a buffer takes fewer system calls, and after each system call
        # the thread has to wait for the GIL.
        buffering = 0 if end is None else -1
        try:
            with open(path, "rb", buffering=buffering, opener=opener) as file:
                if start:
                    file.seek(start)
                data = file.read(-1 if end is None else end - start)
                if version and not _entry(path, os.fstat(file.fileno())).is_at(version):
                    raise ChangedError.at(path)
                return data
        except OSError as error:
            if version and error.errno == errno.ENOENT:
                raise ChangedError.at(path) from None
            raise _storage_error(error, "read", path) from error

    def open(self, path: str) -> IO[bytes]:
        """Opens a file for buffered reading. Raises StorageError for a named pipe or a device."""
        with explained("read", path):
            return open(path, "rb", buffering=_BUFFER_BYTES, opener=_open_refusing_pipes)

    @contextlib.contextmanager
    def writer(
        self, path: str, *, replace: bool = False, durable: bool = True
    ) -> Iterator[IO[bytes]]:
        """Yields a draft file in the same folder, which gets the name `path` when the block ends.

        Raises AlreadyExistsError if the file exists, unless `replace` is set. With `durable`, the
        bytes are flushed to the disk first.
        """
        with explained("write", path), disk.draft_in(os.path.dirname(path) or ".") as draft:
            with open(draft, "wb", buffering=_BUFFER_BYTES) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if replace:
                os.replace(draft, path)
            else:
                _link_or_rename(draft, path)

    def promote(self, source: str, target: str) -> None:
        """Hard-links a file as `target`, or renames it where there are no hard links.

        Raises AlreadyExistsError if the target exists.
        """
        with explained("write", target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            _link_or_rename(source, target)

    def replace(self, source: str, target: str) -> None:
        """Renames a file to `target`, which may exist."""
        with explained("write", target):
            os.replace(source, target)

    def link(self, source: str, target: str, version: str) -> bool:
        """Hard-links a file as `target`, and returns False if the file system cannot do that.

        Raises ChangedError if the source has another version or is gone.
        """
        with explained("write", target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            try:
                os.link(os.path.realpath(source), target)
            except OSError as error:
                if error.errno in _NO_LINKS:
                    return False
                # A missing source fails the check of the version below.
                if error.errno != errno.ENOENT:
                    raise
            if not _entry(target, _stat_or_none(target)).is_at(version):
                raise ChangedError.at(source)
        return True

    def checksum(self, path: str) -> str:
        """Reads the whole file, and returns its CRC-32C as eight hex digits."""
        with explained("read", path), self.open(path) as file:
            return checksum_of(file)

    def delete(self, path: str, version: str = "") -> None:
        """Deletes a file, unless it is gone already or does not have the given version."""
        with explained("delete", path), contextlib.suppress(FileNotFoundError):
            if not version or _entry(path, os.stat(path)).is_at(version):
                os.unlink(path)

    def prune(self, folder: str) -> None:
        """Removes a folder and its subfolders, except for those that contain files."""
        for path, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(path)
