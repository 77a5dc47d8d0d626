"""CSV files in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from beam_pipeline import storage

# What a spreadsheet would run. A signed number is only a number. Text that already looks guarded
# gets another ' too, so that `unguarded` gives every text back.
_FORMULA = re.compile(r"(?![-+][\d.]+(?:e[-+]?\d+)?\Z)'*[=+\-@\t\r]")
_GUARD = re.compile(r"\A'(?='*[=+\-@\t\r])")


def write_csv(path: str, rows: Iterable[Sequence[str]], verbatim: bool = False) -> int:
    """Gives how many cells got a ' in front."""
    guarded = 0
    with storage.writer(path, replace=True) as file:
        for row in rows:
            risky = [not verbatim and bool(_FORMULA.match(cell)) for cell in row]
            guarded += sum(risky)
            file.write(_line("'" * guard + cell for guard, cell in zip(risky, row, strict=True)))
    return guarded


def unguarded(cell: str) -> str:
    """Returns a cell without the ' that `write_csv`, or a spreadsheet, put before a formula."""
    return _GUARD.sub("", cell)


def _line(cells: Iterable[str]) -> bytes:
    # The writer quotes a carriage return only while that is part of its line ending.
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode() + b"\n"
