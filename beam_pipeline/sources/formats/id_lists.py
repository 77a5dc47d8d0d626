"""Reads the lists of image ids that a user gives: one id on each line, or a table's id column."""

import csv
import io
import re
from collections.abc import Container, Iterable

from beam_pipeline.errors import DataError
from beam_pipeline.sources.formats.parsing import delimited
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.storage.csv_file import unguarded

# A table's header is sought among this many first lines.
_MAX_HEADER_LINE = 10


def read_ids(given: tuple[str, ...] | str, encoding: str | None = None) -> list[str]:
    """Returns the distinct ids in the file at the path `given`, or else the given ids themselves.

    Spaces around an id are kept, and `strip_unless_existing` decides whether they count. Raises
    DataError if the file is an invalid table, or a table with several columns and none called `id`.
    """
    if not isinstance(given, str):
        return list(given)
    lines = _read_lines(given, encoding)
    try:
        ids = _read_column(lines, "id")
    except csv.Error as error:
        raise DataError(f"{given} is not a valid table: {error}.\nSave it as CSV again.") from None

    if ids is None and given.lower().endswith((".csv", ".tsv")):
        has_several_columns = lines and re.search("[,;\t]", lines[0])
        if has_several_columns:
            raise DataError(f"{given} has no column called id.\nRename the column of ids to `id`.")
        ids = [row[0] for row in csv.reader(lines) if row]
    if ids is None:
        ids = [line.rstrip("\r\n") for line in lines]
    return list(dict.fromkeys(unguarded(image_id) for image_id in ids if image_id.strip()))


def strip_unless_existing(listed: Iterable[str], existing: Container[str]) -> list[str]:
    """Returns the ids without surrounding spaces, except where an existing id has those spaces."""
    return [image_id if image_id in existing else image_id.strip() for image_id in listed]


def has_column(path: str, name: str, encoding: str | None = None) -> bool:
    """Returns whether the file is a table with a column of this name, given in lower case."""
    first_lines = _read_lines(path, encoding)[:_MAX_HEADER_LINE]
    return _read_column(first_lines, name) is not None


def _read_lines(path: str, encoding: str | None) -> list[str]:
    """Returns the lines with their original line ends, since a quoted id may hold any of those."""
    with TextFile(path, encoding).opened() as file:
        assert isinstance(file, io.TextIOWrapper)
        file.reconfigure(newline="")
        # Files that were joined with `cat` have a byte order mark where each one starts.
        return [line.lstrip("\ufeff") for line in file]


def _read_column(lines: list[str], name: str) -> list[str] | None:
    """Returns the cells below the first header that has this column, or None if none has."""
    for start, line in enumerate(lines[:_MAX_HEADER_LINE]):
        separator = delimited.separator_of(line)
        is_padded = f"{separator} " in line
        header, *rows = csv.reader(lines[start:], delimiter=separator, skipinitialspace=is_padded)
        column_names = [cell.strip().lower() for cell in header]
        if name in column_names:
            index = column_names.index(name)
            return [row[index] for row in rows if index < len(row) and row != header]
    return None
