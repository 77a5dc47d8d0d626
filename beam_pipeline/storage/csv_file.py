"""Writes CSV files in which a spreadsheet will not run a user's text as a formula.

A cell that looks like a formula is guarded: it gets an apostrophe in front.
"""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from beam_pipeline import storage

# Matches a cell that a spreadsheet would run. A signed number is not a formula. A cell that already
# looks guarded matches too and gets a second apostrophe, so that `unguarded` restores every text.
_FORMULA = re.compile(r"(?![-+][\d.]+(?:e[-+]?\d+)?\Z)'*[=+\-@\t\r]")
_GUARD = re.compile(r"\A'(?='*[=+\-@\t\r])")


def write_csv(path: str, rows: Iterable[Sequence[str]], verbatim: bool = False) -> int:
    """Writes or replaces a CSV file, and returns the number of cells that had to be guarded.

    With `verbatim`, no cell is guarded.
    """
    guarded_count = 0
    with storage.writer(path, replace=True) as file:
        for row in rows:
            cells = list(row)
            for index, cell in enumerate(cells):
                if not verbatim and _FORMULA.match(cell):
                    cells[index] = "'" + cell
                    guarded_count += 1
            file.write(_format_line(cells))
    return guarded_count


def unguarded(cell: str) -> str:
    """Returns a cell without the ' that `write_csv`, or a spreadsheet, put before a formula."""
    return _GUARD.sub("", cell)


def _format_line(cells: Iterable[str]) -> bytes:
    # Python's writer quotes a carriage return only if its own line ending contains one. So the
    # line is written with "\r\n", and that ending is replaced afterwards.
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode() + b"\n"
