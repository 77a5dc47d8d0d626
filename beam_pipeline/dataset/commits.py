"""Commit records: which files of a folder are Shardwright's, and what they were made from."""

import contextlib
import re

from pydantic import BaseModel, ValidationError

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.stats import RelativePath
from beam_pipeline.errors import OutputError


class StagedFile(BaseModel):
    """A finished file at `path`, to be published as `name`. Both are relative to the output."""

    name: RelativePath
    path: RelativePath
    size: int
    crc32c: str

    @property
    def stays(self) -> bool:
        """Whether it is a file of the previous data set, under the same name."""
        return self.path == self.name


class Commit(BaseModel):
    number: int
    run: str
    # It lets a rerun know its own data set, even while that is unfinished or damaged.
    fingerprint: str
    files: list[StagedFile]
    # The previous data set's files, each with the one version at which it may be deleted.
    replaces: dict[RelativePath, str]

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files]


def path_of(output: str, number: int) -> str:
    return storage.join(output, layout.COMMITS, f"{number}.json")


def last_number(output: str) -> int:
    records = storage.children(storage.join(output, layout.COMMITS)).files
    matches = (re.fullmatch(r"([1-9][0-9]*)\.json", entry.name) for entry in records)
    return max((int(match[1]) for match in matches if match), default=0)


def last(output: str) -> Commit | None:
    return read(output, number) if (number := last_number(output)) else None


def read(output: str, number: int) -> Commit:
    path = path_of(output, number)
    with contextlib.suppress(ValidationError):
        commit = Commit.model_validate_json(storage.read(path))
        if commit.number == number and layout.STATS in commit.names:
            return commit
    raise OutputError(
        f"{path} is damaged, so it is unknown which files in {output} may be replaced.\n"
        "Remove the data set and its _commits folder, or choose another --output."
    )
