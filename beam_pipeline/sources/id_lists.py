"""Lists of ids that a user gives: one on each line, or in the id column of a table."""

import csv
import itertools
import re

from beam_pipeline.errors import DataError
from beam_pipeline.sources.parsing.text import TextFile

# `write_csv` and spreadsheets put it before what would be a formula.
_GUARD = re.compile(r"^'(?=[=+\-@\t\r])")
_LINES_BEFORE_A_HEADER = 10


def read_ids(given: tuple[str, ...] | str, encoding: str | None = None) -> list[str]:
    if not isinstance(given, str):
        return list(given)
    lines = list(TextFile(given, encoding).lines())
    try:
        ids = _column(lines)
    except csv.Error as error:
        raise DataError(f"{given} is no valid table: {error}.\nSave it as CSV again.") from None
    if ids is None and given.lower().endswith((".csv", ".tsv")):
        if any(re.search("[,;\t]", line) for line in lines[:1]):
            raise DataError(f"{given} has no column called id.\nName the column of ids so.")
        ids = [cell for row in csv.reader(lines) for cell in row[:1]]
    stripped = (_GUARD.sub("", each.strip()) for each in (lines if ids is None else ids))
    return list(dict.fromkeys(filter(None, stripped)))


def has_column(path: str, name: str, encoding: str | None = None) -> bool:
    start = itertools.islice(TextFile(path, encoding).lines(), _LINES_BEFORE_A_HEADER)
    return _column(list(start), name) is not None


def _column(lines: list[str], name: str = "id") -> list[str] | None:
    for number, line in enumerate(lines[:_LINES_BEFORE_A_HEADER]):
        for mark in sorted(",;\t|", key=line.count, reverse=True)[:1]:
            rows = csv.reader(lines[number:], delimiter=mark, skipinitialspace=True)
            header = [cell.strip().lower() for cell in next(rows, [])]
            if name in header:
                place = header.index(name)
                return [row[place] for row in rows if row[place:] and row[place].lower() != name]
    return None
