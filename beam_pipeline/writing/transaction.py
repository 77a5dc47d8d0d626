"""One run's attempt to write an output folder, and the work files that it makes there.

A work folder holds `parts/`, with the encoded records, and `staged/`, with finished files that wait
for the commit. `commit` explains how the staged files are published.
"""

import contextlib
import io
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any, Literal, Self

from beam_pipeline import storage
from beam_pipeline.dataset import commits, layout
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.encoding.parts import PartsFolder
from beam_pipeline.errors import (
    AlreadyExistsError,
    NotFoundError,
    OutputError,
    ShardwrightError,
    StorageError,
)
from beam_pipeline.sample import hashing
from beam_pipeline.storage import disk, scratch
from beam_pipeline.storage.base import Entry
from beam_pipeline.storage.crc import Crc32c

# A staged file's name starts with this many digits of a hash of the run's fingerprint, and as many
# of a hash of the file's final name.
_KEY_DIGITS = 12


class CommitConflict(OutputError):
    """The error for a run whose commit another run has claimed first."""

    @classmethod
    def at(cls, output: str) -> "CommitConflict":
        """Returns the error with its message for this output folder."""
        return cls(
            f"Another run published to {output} first, so this one wrote nothing there.\n"
            "After an `attach` or an `update`, run the same command again. Otherwise choose "
            "another --output, or add --overwrite to replace that data set."
        )


def work_folder(number: int) -> str:
    """Returns the work folder for a commit number, relative to the output.

    All runs that compete for the commit share the folder. Once the commit exists, none of the
    others can claim it, so the folder may be deleted.
    """
    return f"{layout.WORK}/{number}"


def _short_digest(text: str) -> str:
    return hashing.digest(text)[:_KEY_DIGITS]


class _ChecksumWriter(io.RawIOBase):
    """A stream that tracks the size and checksum of its bytes, and passes them to any target."""

    def __init__(self, target: IO[bytes] | None = None) -> None:
        self._target = target
        self._crc = Crc32c()
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        data = bytes(data)
        self._crc.update(data)
        self._size += len(data)
        return self._target.write(data) if self._target else len(data)

    def as_staged(self, name: str, path: str) -> StagedFile:
        return StagedFile(name=name, path=path, size=self._size, crc32c=self._crc.hex())


@dataclass(frozen=True)
class Transaction:
    """One run's attempt to publish a data set. Every worker has a copy, and stages files with it.

    `commit.begin` creates a transaction, and `commit.publish` ends it.
    """

    output: str
    # The number of the commit that this run will try to claim.
    number: int
    # A random id, which tells this run from all others.
    id: str
    # Identifies the data set, so it is the same when a command is repeated.
    fingerprint: str
    # "to_do": the data set has to be written.
    # "completed": a killed run had claimed this very data set, and this run has published it.
    # "up_to_date": the output already held the data set.
    state: Literal["to_do", "completed", "up_to_date"] = "to_do"
    # Whether earlier runs left any parts in the work folder.
    has_parts: bool = False
    # The files that earlier attempts at the same data set have staged, by `_key`.
    left_staged: dict[str, Entry] = field(default_factory=dict)
    # For an output in a bucket: a local folder that takes the parts instead, as long as its disk
    # has more than `least_free` bytes free.
    local_parts: str = ""
    least_free: int = 0

    @property
    def folder(self) -> str:
        """Returns the full path of the work folder."""
        return storage.join(self.output, work_folder(self.number))

    def local_folder(self) -> str | None:
        """Returns the local stand-in for a work folder in a bucket, or None if there is none."""
        local_work = scratch.local_folder_for(storage.join(self.output, layout.WORK), create=True)
        if not local_work:
            return None
        return storage.join(local_work, str(self.number))

    @property
    def parts(self) -> PartsFolder:
        """Returns where the encoder writes its parts, and looks for those of earlier runs."""
        local = storage.join(self.local_parts, "parts") if self.local_parts else ""
        path = storage.join(self.folder, "parts")
        return PartsFolder(path, self.has_parts, local, self.least_free)

    def with_earlier_work(self) -> Self:
        """Returns a copy that knows which parts and staged files earlier attempts have left.

        On a local disk, it first deletes the half-written files of processes that have died.
        """
        if not storage.is_remote(self.output):
            disk.remove_dead_drafts(self.folder)
        same_data_set_prefix = f"staged/{_short_digest(self.fingerprint)}"
        has_parts = False
        left_staged = {}
        for entry in storage.walk(self.folder):
            if entry.name.startswith("parts/"):
                has_parts = True
            if entry.name.startswith(same_data_set_prefix):
                key = entry.name.removeprefix("staged/").partition("-")[0]
                left_staged[key] = entry._replace(name=f"{work_folder(self.number)}/{entry.name}")
        return replace(self, has_parts=has_parts, left_staged=left_staged)

    def reusable_paths(self) -> set[str]:
        """Returns the full paths of the files that earlier attempts at this data set staged."""
        return {storage.join(self.output, entry.name) for entry in self.left_staged.values()}

    def stage(self, name: str, data: bytes) -> StagedFile:
        """Writes the bytes to a work file that is to be published as `name`, and returns it."""
        return self.stage_written(name, lambda file: file.write(data))

    def stage_written(self, name: str, write: Callable[[Any], object]) -> StagedFile:
        """Returns a staged file with what `write` writes to the stream that it is given.

        The file is to be published as `name`. If an earlier attempt staged that name, `write` first
        runs only to compute a checksum. It is called a second time if the earlier file turns out to
        have other bytes.
        """
        with self.watching_for_conflict():
            reused = self._reuse(name, write)
            if reused:
                return reused
            path = self._new_path(f"{self._key(name)}-")
            # The path is unique. It can exist only if this very upload succeeded, lost its answer
            # and was retried.
            with (
                contextlib.suppress(AlreadyExistsError),
                storage.writer(storage.join(self.output, path)) as file,
            ):
                writer = _ChecksumWriter(file)
                write(writer)
        return writer.as_staged(name, path)

    def _reuse(self, name: str, write: Callable[[Any], object]) -> StagedFile | None:
        """Returns an earlier attempt's file if it has the right bytes, or else discards it."""
        earlier = self.left_staged.get(self._key(name))
        if not earlier:
            return None
        writer = _ChecksumWriter()
        write(writer)
        wanted = writer.as_staged(name, earlier.name)
        path = storage.join(self.output, earlier.name)
        with contextlib.suppress(NotFoundError):
            if earlier.size == wanted.size and storage.checksum(path) == wanted.crc32c:
                return wanted
            self.discard([path])
        return None

    def _key(self, name: str) -> str:
        """Returns the start of a staged file's name, by which a repeated run finds the file."""
        return _short_digest(self.fingerprint) + _short_digest(name)

    def discard(self, paths: Iterable[str]) -> None:
        """Deletes work files from a local disk, unless the commit is being claimed or is claimed.

        A live run that needs one of the files then fails in `holding`, before it claims the
        folder. In a bucket this does nothing: a bucket has no lock, and no limit on space either,
        so the files wait for the clean-up after the commit.
        """
        if storage.is_remote(self.output):
            return
        with disk.locked(self.folder, alone=True) as is_alone:
            if is_alone and not self._is_claimed():
                for path in paths:
                    storage.delete(path)

    @contextlib.contextmanager
    def holding(self, files: Iterable[StagedFile]) -> Iterator[None]:
        """Checks that the staged files exist, and keeps other runs from discarding them meanwhile.

        Raises StorageError if one is missing and the commit is not yet claimed.
        """
        is_remote = storage.is_remote(self.output)
        lock = contextlib.nullcontext() if is_remote else disk.locked(self.folder)
        with lock:
            staged_folder = f"{work_folder(self.number)}/staged"
            entries = storage.walk(storage.join(self.output, staged_folder))
            present = {f"{staged_folder}/{entry.name}" for entry in entries}
            missing = [file for file in files if not file.stays and file.path not in present]
            if missing and not self._is_claimed():
                raise StorageError(
                    f"The work file for {missing[0].name} is gone from {self.folder}, so nothing "
                    "is published. Another run may have needed its room.\n"
                    "Run the same command again, once no other writes there."
                )
            yield

    def _is_claimed(self) -> bool:
        return bool(storage.stat(commits.path_of(self.output, self.number)))

    def adopt(self, name: str, source: str, version: str) -> str | None:
        """Stages a file of another data set without reading it, and returns its relative path.

        The path is `name` itself if the file is already in place. Returns None if the storage
        cannot link the file at this version.
        """
        # Compare the real paths of the folders, not of the files. A file may itself be a link to
        # a file of another version of the data set.
        folder = source.removesuffix(f"/{name}")
        if storage.real_path(folder) == storage.real_path(self.output):
            return name
        with self.watching_for_conflict():
            path = self._new_path()
            is_linked = storage.link(source, storage.join(self.output, path), version)
            return path if is_linked else None

    def _new_path(self, prefix: str = "") -> str:
        """Returns a unique relative path for a staged file.

        No path is used twice, so a late task cannot bring back a file that a commit names.
        """
        return f"{work_folder(self.number)}/staged/{prefix}{uuid.uuid4().hex}"

    def concatenate(self, name: str, files: list[StagedFile]) -> str:
        """Joins staged files into one work file for the user to read, and returns its path."""
        path = storage.join(self.folder, name)
        with self.watching_for_conflict(), storage.writer(path, replace=True) as target:
            for file in sorted(files, key=lambda file: file.name):
                target.write(storage.read(storage.join(self.output, file.path)))
        return path

    @contextlib.contextmanager
    def watching_for_conflict(self) -> Iterator[None]:
        """Turns a ShardwrightError into CommitConflict if another run has claimed the commit.

        The winner deletes the shared work folder. The loser then fails on a missing file, which
        would hide the real cause.
        """
        try:
            yield
        except CommitConflict:
            raise
        except ShardwrightError as error:
            if self._has_lost():
                raise CommitConflict.at(self.output) from error
            raise

    def _has_lost(self) -> bool:
        """Returns whether the commit record exists and is another run's."""
        try:
            record = storage.read(commits.path_of(self.output, self.number))
        except ShardwrightError:
            return False
        return self.id.encode() not in record
