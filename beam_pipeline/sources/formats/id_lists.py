"""Lists of ids that a user gives: one on each line, or in the id column of a table."""

import csv
import io
import re
from collections.abc import Container, Iterable

from beam_pipeline.errors import DataError
from beam_pipeline.sources.formats.parsing import delimited
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.storage.csv_file import unguarded

_LINES_BEFORE_A_HEADER = 10


def read_ids(given: tuple[str, ...] | str, encoding: str | None = None) -> list[str]:
    """Returns the ids with any spaces around them. `as_meant` decides whether those count."""
    if not isinstance(given, str):
        return list(given)
    lines = _lines(given, encoding)
    try:
        ids = _column(lines)
    except csv.Error as error:
        raise DataError(f"{given} is no valid table: {error}.\nSave it as CSV again.") from None
    if ids is None and given.lower().endswith((".csv", ".tsv")):
        if any(re.search("[,;\t]", line) for line in lines[:1]):
            raise DataError(f"{given} has no column called id.\nName the column of ids so.")
        ids = [cell for row in csv.reader(lines) for cell in row[:1]]
    if ids is None:
        ids = [line.rstrip("\r\n") for line in lines]
    return list(dict.fromkeys(unguarded(each) for each in ids if each.strip()))


def as_meant(listed: Iterable[str], existing: Container[str]) -> list[str]:
    """Returns the ids without the spaces around them, but for those that an image really has."""
    return [each if each in existing else each.strip() for each in listed]


def has_column(path: str, name: str, encoding: str | None = None) -> bool:
    """Returns whether the file is a table with a column of this name."""
    return _column(_lines(path, encoding)[:_LINES_BEFORE_A_HEADER], name) is not None


def _lines(path: str, encoding: str | None) -> list[str]:
    """Returns the lines with their own line ends, since a quoted id may hold any of those."""
    with TextFile(path, encoding).opened() as file:
        assert isinstance(file, io.TextIOWrapper)
        file.reconfigure(newline="")
        # Files that were joined with `cat` have a byte order mark at each seam.
        return [line.lstrip("\ufeff") for line in file]


def _column(lines: list[str], name: str = "id") -> list[str] | None:
    for number, line in enumerate(lines[:_LINES_BEFORE_A_HEADER]):
        mark = delimited.separator_of(line)
        is_padded = f"{mark} " in line
        header, *rows = csv.reader(lines[number:], delimiter=mark, skipinitialspace=is_padded)
        titles = [cell.strip().lower() for cell in header]
        if name in titles:
            place = titles.index(name)
            return [row[place] for row in rows if place < len(row) and row != header]
    return None
