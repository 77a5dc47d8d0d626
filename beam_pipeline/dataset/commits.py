"""Reads commit records, which say which files Shardwright wrote in a folder, and from what.

Each run that publishes a data set leaves one record, `_commits/N.json`, with N counting from 1.
"""

import contextlib
import re

from pydantic import BaseModel, ValidationError

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.sections import RelativePath
from beam_pipeline.errors import NotFoundError, OutputError

_RECORD_NAME = re.compile(r"([1-9][0-9]*)\.json")


class StagedFile(BaseModel):
    """A finished file at `path`, to be published as `name`. Both are relative to the output."""

    name: RelativePath
    path: RelativePath
    size: int
    crc32c: str

    @property
    def stays(self) -> bool:
        """Returns whether this is a file of the previous data set that keeps its name."""
        return self.path == self.name


class Commit(BaseModel):
    """The record of one publication: the files that it adds, and the files that it replaces."""

    number: int
    run: str
    # Identifies what the data set was made from. It lets a rerun recognize its own data set, even
    # if that is unfinished or damaged.
    fingerprint: str
    files: list[StagedFile]
    # The previous data set's files, each with the only version at which it may be deleted.
    replaces: dict[RelativePath, str]
    # If only attached columns change: the number of the commit that published the shards.
    attaches_to: int | None = None

    @property
    def names(self) -> list[str]:
        """Returns the published names of the commit's files."""
        return [file.name for file in self.files]


def path_of(output: str, number: int) -> str:
    """Returns the path of the commit record with this number in an output folder."""
    return storage.join(output, layout.COMMITS, f"{number}.json")


def last_number(output: str) -> int:
    """Returns the highest number among an output folder's commit records, or 0 if it has none."""
    files = storage.children(storage.join(output, layout.COMMITS)).files
    matches = (_RECORD_NAME.fullmatch(entry.name) for entry in files)
    return max((int(match[1]) for match in matches if match), default=0)


def last(output: str) -> Commit | None:
    """Returns an output folder's latest commit, or None if it has none."""
    number = last_number(output)
    if not number:
        return None
    return read(output, number)


def of_shards(output: str, number: int) -> int:
    """Returns the number of the commit whose shards a folder had as of the commit `number`."""
    with contextlib.suppress(OutputError, NotFoundError):
        return read(output, number).attaches_to or number
    return number


def read(output: str, number: int) -> Commit:
    """Returns the commit with this number. Raises OutputError if its record is damaged."""
    path = path_of(output, number)
    with contextlib.suppress(ValidationError):
        commit = Commit.model_validate_json(storage.read(path))
        if commit.number == number and layout.STATS in commit.names:
            return commit
    raise OutputError(
        f"{path} is damaged, so it is unknown which files in {output} may be replaced.\n"
        "Remove the data set and its _commits folder, or choose another --output."
    )
