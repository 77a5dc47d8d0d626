"""Defines `attached.json`, which lists the attached columns of a data set.

The field names of these models are its keys, so they must not change.
"""

import hashlib
import json
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
)

from beam_pipeline.dataset.sections import RelativePath, Section
from beam_pipeline.errors import DataError

# The `dtype` of an attached column of strings.
TEXT = "text"


class ColumnSource(Section):
    """The table, function or backbone that fills an attached column."""

    kind: Literal["table", "function", "backbone"]
    # How messages refer to it.
    name: str
    # A digest of all that decides the values, apart from the image and the `inputs`.
    digest: str = ""
    # What a function is given besides the pixels: "annotations", or columns of the manifest.
    inputs: list[str] = []
    # The arguments after `shardwright attach DIR` that fill the column. They hold no secret.
    arguments: list[str] = []

    def agrees(self, other: "ColumnSource") -> bool:
        """Returns whether the values of two sources may share a column, as those of tables may."""
        return (self.kind, self.digest, self.inputs) == (other.kind, other.digest, other.inputs)


class ValueFile(Section):
    """One Parquet file of an attached column."""

    path: RelativePath
    count: NonNegativeInt
    bytes: NonNegativeInt
    crc32c: str
    # The result of `attached.hash_sum` for its rows.
    hash_sum: Annotated[str, Field(pattern="^[0-9a-f]+$")]


class AttachedColumn(Section):
    """A column that was added to a published data set."""

    dtype: Annotated[str, Field(pattern=r"^(text|bool|u?int(8|16|32|64)|float(16|32|64))$")]
    # The shape of one image's value. It is empty for a number or a text.
    shape: list[PositiveInt] = []
    source: ColumnSource
    # All the columns that the source fills at once.
    made_with: list[str] = []
    # The `shards_digest` of the data set to whose images the values belong.
    shards: str
    files: list[ValueFile] = []

    @property
    def count(self) -> int:
        """Returns the number of images that have a value."""
        return sum(file.count for file in self.files)

    @property
    def numpy_dtype(self) -> str:
        """Returns the name of the numpy type that holds the values."""
        return "object" if self.dtype == TEXT else self.dtype

    @property
    def type_name(self) -> str:
        """Returns the type as messages show it, such as "text" or "float32[4, 8]"."""
        return f"{self.dtype}{self.shape or ''}"

    @property
    def version(self) -> str:
        """Returns a hash of the type, the ids and the values, however they are cut into files."""
        total = sum(int(file.hash_sum, 16) for file in self.files) % 2**64
        return hashlib.sha256(f"{self.type_name} {total:x}".encode()).hexdigest()[:12]

    def holding(self, other: "AttachedColumn") -> Self | None:
        """Returns this column with a type that also holds another's values, if there is one."""
        import numpy as np

        if self.shape != other.shape or (self.dtype == TEXT) != (other.dtype == TEXT):
            return None
        if self.dtype == other.dtype:
            return self
        return self.model_copy(update={"dtype": np.result_type(self.dtype, other.dtype).name})


class AttachedList(Section):
    """The contents of `attached.json`, which docs/output.md describes."""

    columns: dict[str, AttachedColumn]

    def to_json(self) -> bytes:
        """Returns the contents of the file."""
        return json.dumps(self.model_dump(mode="json"), indent=1).encode() + b"\n"

    @classmethod
    def from_json(cls, data: bytes, path: str) -> Self:
        """Returns the list in the bytes of the file at `path`. Raises DataError at any damage."""
        try:
            return cls.model_validate(json.loads(data))
        except (ValueError, RecursionError):
            raise DataError(
                f"{path} is damaged, or not Shardwright's.\n"
                "Restore it. Or move it elsewhere, and attach the columns again."
            ) from None
