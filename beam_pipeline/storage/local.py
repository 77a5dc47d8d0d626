"""The local disk, and mounts that look like one."""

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

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
# What gcsfuse, Drive and exFAT answer when asked for a hard link.
_NO_LINKS = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK, errno.EXDEV, errno.EINVAL}
_MOST_VISITS = 100
_FIXES = {
    errno.ENOSPC: "Free some space, then run the same command again.",
    errno.EDQUOT: "Free some space, then run the same command again.",
    errno.EACCES: "Fix its permissions, then run the same command again.",
    errno.EROFS: "Choose a folder that can be written to.",
}


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns an OSError into an error that names the file and the fix."""
    try:
        yield
    except OSError as error:
        raise _explanation(error, action, path) from error


def _explanation(error: OSError, action: str, path: str) -> StorageError:
    fix = _FIXES.get(error.errno or 0, "Check the path, then run the same command again.")
    kind = NotFoundError if error.errno == errno.ENOENT else StorageError
    return kind(f"Cannot {action} {path}: {error.strerror or error}.\n{fix}")


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except ValueError:
        return None
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise _explanation(error, "read", path) from error


def _entry(name: str, status: os.stat_result | None) -> Entry:
    if status is None:
        return Entry(name, 0, "")
    # Pipes and devices count as empty, so that nothing blocks on them.
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    # The change time shows an edit that kept size and date, so no old part is reused for it.
    # It is only a hint, because a new hard link moves it too.
    return Entry(name, size, f"{size}-{status.st_mtime_ns}/{status.st_ctime_ns}")


def _open_at_once(path: str, flags: int) -> int:
    """Opening a named pipe would wait for a writer. Windows lacks the flag."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _open_file(path: str, flags: int) -> int:
    # The shell's `<(command)` and /dev/stdin are pipes that the user means.
    if path.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/fd/")):
        return os.open(path, flags)
    descriptor = _open_at_once(path, flags)
    if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        os.close(descriptor)
        raise StorageError(f"{path} is a pipe or a device.\nPut the file itself in its place.")
    return descriptor


def _names(folder: str) -> list[str]:
    """Sorted as a bucket sorts: folders carry their slash."""
    with explained("list", folder):
        try:
            with os.scandir(folder) as found:
                return sorted(item.name + "/" * _is_folder(item) for item in found)
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise


def _is_folder(item: os.DirEntry[str]) -> bool:
    try:
        return item.is_dir()
    except OSError:
        return False


def _count_visit(real: str, folder: str, visits: Counter[str]) -> None:
    """Ten folders that all link to each other have a million paths with no loop in them."""
    visits[real] += 1
    if visits[real] > _MOST_VISITS:
        raise StorageError(
            f"Over {_MOST_VISITS} ways lead to {real} through links, such as {folder}.\n"
            "Remove the links between these folders."
        )


def _rename_new(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        raise AlreadyExistsError(f"{target} already exists.") from None
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        # Still whole or absent, but two runs could both pass this check.
        if os.path.lexists(target):
            raise AlreadyExistsError(f"{target} already exists.") from None
        os.rename(source, target)


class LocalDisk:
    is_remote = lists_ranges = versions_follow_bytes = takes_google_accounts = False

    def normalized(self, path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def stat(self, path: str) -> Entry | None:
        status = _status(path)
        if status is None or stat.S_ISDIR(status.st_mode):
            return None
        return _entry(os.path.basename(path), status)

    def is_gzipped(self, path: str) -> bool:
        return False

    def children(self, folder: str, limit: int | None = None) -> Children:
        names = _names(folder)[:limit]
        return Children(
            [name[:-1] for name in names if name.endswith("/")],
            [_entry(name, _status(f"{folder}/{name}")) for name in names if not name.endswith("/")],
        )

    def walk(self, folder: str, start: str = "", end: str = "") -> Iterator[Entry]:
        for entry in self._walk(folder, "", (), Counter()):
            if end and entry.name >= end:
                return
            if entry.name >= start:
                yield entry

    def _walk(
        self, folder: str, prefix: str, above: tuple[str, ...], visits: Counter[str]
    ) -> Iterator[Entry]:
        real = os.path.realpath(folder)
        # A link back to a folder above would never end, and leads to no new file.
        if real in above:
            return
        _count_visit(real, folder, visits)
        try:
            names = _names(folder)
        except StorageError:
            if not is_hidden(prefix):
                raise
            yield _entry(prefix[:-1], None)
            return
        inside = os.path.join(folder, "")
        for name in names:
            if name.endswith("/"):
                yield from self._walk(inside + name, prefix + name, (*above, real), visits)
            else:
                yield _entry(prefix + name, _status(inside + name))

    def read(self, path: str, start: int = 0, end: int | None = None, version: str = "") -> bytes:
        # What a listing saw as a file needs no second look: its version is checked below.
        opener = _open_at_once if version and not version.startswith("0-") else _open_file
        try:
            # With no buffer there are fewer system calls, and after each is a wait for the GIL.
            with open(path, "rb", buffering=0 if end is None else -1, opener=opener) as file:
                if start:
                    file.seek(start)
                data = file.read(-1 if end is None else end - start)
                if version and not _entry(path, os.fstat(file.fileno())).is_at(version):
                    raise ChangedError.at(path)
                return data
        except OSError as error:
            if version and error.errno == errno.ENOENT:
                raise ChangedError.at(path) from None
            raise _explanation(error, "read", path) from error

    def open(self, path: str) -> IO[bytes]:
        with explained("read", path):
            return open(path, "rb", buffering=2**20, opener=_open_file)

    @contextlib.contextmanager
    def writer(
        self, path: str, *, replace: bool = False, durable: bool = True
    ) -> Iterator[IO[bytes]]:
        with explained("write", path), disk.draft_in(os.path.dirname(path) or ".") as draft:
            with open(draft, "wb", buffering=2**20) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            (os.replace if replace else _rename_new)(draft, path)

    def promote(self, source: str, target: str) -> None:
        with explained("write", target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            _rename_new(source, target)

    def link(self, source: str, target: str, version: str) -> bool:
        with explained("write", target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            try:
                os.link(os.path.realpath(source), target)
            except OSError as error:
                if error.errno in _NO_LINKS:
                    return False
                if error.errno != errno.ENOENT:
                    raise
            if not _entry(target, _status(target)).is_at(version):
                raise ChangedError.at(source)
        return True

    def checksum(self, path: str) -> str:
        with explained("read", path), self.open(path) as file:
            return checksum_of(file)

    def delete(self, path: str, version: str = "") -> None:
        with explained("delete", path), contextlib.suppress(FileNotFoundError):
            if not version or _entry(path, os.stat(path)).is_at(version):
                os.unlink(path)

    def prune(self, folder: str) -> None:
        for path, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(path)
