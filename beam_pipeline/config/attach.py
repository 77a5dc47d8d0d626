"""Defines the options of `shardwright attach`."""

from typing import Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import group
from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.config.tools import FolderOptions

_columns = group("Columns")
_tables = group("Tables")

# The flags that say what to do. A run takes exactly one.
_ACTIONS = ("table", "remove")
_TABLE_FLAGS = ("image_column", "keep_columns", "encoding")


class AttachOptions(PrintOptions, FolderOptions):
    """The options of `shardwright attach`."""

    table: values.Location | None = _columns(
        None,
        "A CSV, JSONL or Parquet table with a row for each image. Its columns are joined to the "
        "images by id.",
        metavar="FILE",
    )
    remove: values.Names = _columns(None, "The attached columns to remove.", metavar="COLUMNS")
    where: str | None = _columns(
        None,
        "Attach values only to the images that match this SQL condition on the manifest's columns.",
        metavar="CONDITION",
    )
    accept: values.StopNames = _columns(
        None,
        "The names of the stops to overrule. When a run stops to ask, its message gives the name.",
        metavar="NAMES",
    )

    image_column: str | None = _tables(
        None,
        "The table's column of ids. By default, it is found by its name and its cells.",
        metavar="COLUMN",
    )
    keep_columns: values.Names = _tables(
        None, "The table's columns to attach. By default, all are attached.", metavar="COLUMNS"
    )
    encoding: values.Encoding | None = _tables(
        None, "The table's text encoding, such as gbk or cp1251.", metavar="NAME"
    )

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if sum(bool(getattr(self, name)) for name in _ACTIONS) != 1:
            flags = [f"--{name}" for name in _ACTIONS]
            raise ValueError(f"Give exactly one of {', '.join(flags[:-1])} and {flags[-1]}.")
        for name in _TABLE_FLAGS:
            if getattr(self, name) and not self.table:
                raise ValueError(f"--{name} applies only to a --table.")
        if self.remove and self.where is not None:
            raise ValueError("--remove removes whole columns, so it takes no --where.")
        return self
