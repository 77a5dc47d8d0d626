"""One attempt at an output folder, and its work files. `commit` says how they are published."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Literal

from beam_pipeline import storage
from beam_pipeline.dataset import commits, layout
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.encoding.parts import PartsFolder
from beam_pipeline.errors import AlreadyExistsError, OutputError, ShardwrightError
from beam_pipeline.storage.crc import Crc32c


class CommitConflict(OutputError):
    @classmethod
    def at(cls, output: str) -> "CommitConflict":
        return cls(
            f"Another run published to {output} first, so this one wrote nothing there.\n"
            "Choose another --output, or run again with --overwrite to replace that data set."
        )


def work_folder(number: int) -> str:
    """Runs that race for one commit share it; none of them can claim once that commit exists."""
    return f"{layout.WORK}/{number}"


@dataclass(frozen=True)
class Transaction:
    output: str
    # Of the commit that it will claim.
    number: int
    id: str
    fingerprint: str
    # "completed": an earlier run had claimed this very data set, and is now published.
    state: Literal["to_do", "completed", "up_to_date"] = "to_do"
    has_parts: bool = False

    @property
    def parts(self) -> PartsFolder:
        folder = storage.join(self.output, work_folder(self.number), "parts")
        return PartsFolder(folder, self.has_parts)

    @contextlib.contextmanager
    def staging(self) -> Iterator[tuple[str, IO[bytes]]]:
        """A new work file, and its relative path. The name is unique to this attempt."""
        path = self._new_path()
        with (
            self.watching_for_conflict(),
            # Only this call's own first try, whose answer was lost, can have taken the name.
            contextlib.suppress(AlreadyExistsError),
            storage.writer(storage.join(self.output, path)) as file,
        ):
            yield path, file

    def stage(self, name: str, data: bytes) -> StagedFile:
        with self.staging() as (path, file):
            file.write(data)
        return StagedFile(name=name, path=path, size=len(data), crc32c=Crc32c(data).hex())

    def adopt(self, name: str, source: str, version: str) -> str | None:
        """Stages another data set's file without reading it, if that can be done."""
        # Only the folders' links are followed: one file may be a link to another version's.
        folder = source.removesuffix(f"/{name}")
        if storage.real_path(folder) == storage.real_path(self.output):
            return name
        with self.watching_for_conflict():
            path = self._new_path()
            return path if storage.link(source, storage.join(self.output, path), version) else None

    def _new_path(self) -> str:
        return f"{work_folder(self.number)}/staged/{uuid.uuid4().hex}"

    def gather(self, name: str, files: list[StagedFile]) -> str:
        """Joins staged files into one work file for a user to read, and gives its path."""
        path = storage.join(self.output, work_folder(self.number), name)
        with self.watching_for_conflict(), storage.writer(path, replace=True) as target:
            for file in sorted(files, key=lambda file: file.name):
                target.write(storage.read(storage.join(self.output, file.path)))
        return path

    @contextlib.contextmanager
    def watching_for_conflict(self) -> Iterator[None]:
        """A run that wins removes the loser's work files. That, then, is the cause to report."""
        try:
            yield
        except CommitConflict:
            raise
        except ShardwrightError as error:
            if self._has_lost():
                raise CommitConflict.at(self.output) from error
            raise

    def _has_lost(self) -> bool:
        try:
            return self.id.encode() not in storage.read(commits.path_of(self.output, self.number))
        except ShardwrightError:
            return False
