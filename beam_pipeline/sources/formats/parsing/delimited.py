"""Reads CSV and similar files, after finding their separator and their header.

`csv.Sniffer` is of no use here, because it takes the colon of `gs://` for the separator.
"""

import importlib.util
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sample import image_formats
from beam_pipeline.sources.formats.parsing import fields, text
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.text import TextFile

# In order of preference. Commas also occur in numbers and in prose, so they come after tabs and
# semicolons.
_SEPARATORS = "\t;,|"
# The dialect is found from this many lines that are not blank, among the first `_LINES_TO_READ`.
_LINES_TO_LOOK_AT = 30
_LINES_TO_READ = 10 * _LINES_TO_LOOK_AT
# If no line has a known column name, the header is the fullest of this many first lines.
_HEADER_CANDIDATES = 5


def _load_private_csv_module() -> Any:
    """Returns a separate copy of Python's CSV parser that accepts long cells.

    The limit on a cell's length is global, so raising it in `csv` would affect the user's own code.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(text.LONGEST_LINE)
    return module


csv = _load_private_csv_module()


class NotATableError(DataError):
    """An error for a file that is not a table of images at all, as opposed to a faulty table."""


class Dialect(NamedTuple):
    """How one table is written: its separator, its header and where its rows start."""

    separator: str
    # The column names. This is empty if the table has no header.
    header: tuple[str, ...]
    # The number of lines before the first row, including the header.
    skipped: int

    @property
    def decimal_comma(self) -> bool:
        """Returns whether a comma in a number is a decimal mark, as in tables with semicolons."""
        return self.separator == ";"


class _Line(NamedTuple):
    """A line near the start of a table, split into cells."""

    number: int
    separator: str
    cells: list[str]


def names_image(cell: str) -> bool:
    """Returns whether a cell has an image's extension, or is one address such as `gs://b/x`."""
    is_address = storage.is_address(cell) and set(cell).isdisjoint(_SEPARATORS)
    return is_address or image_formats.has_image_name(cell)


def find_dialect(file: TextFile, is_image_column: Callable[[str], bool]) -> Dialect:
    """Returns a table's dialect, judging by its first lines.

    The first line that names an image gives the separator, and the header is sought above it.
    `is_image_column` tells whether a cell may be the name of the column of images. Raises
    NotATableError if the file is empty, and DataError if it is not text.
    """
    head = itertools.islice(enumerate(file.lines(), start=1), _LINES_TO_READ)
    lines = [(number, line) for number, line in head if line.strip(_SEPARATORS + ' \n"')]
    if any("\0" in line for _, line in lines):
        raise DataError(
            f"{file.path} holds NUL bytes, so it is not text.\nUnpack it, or save it as CSV."
        )
    if not lines:
        raise NotATableError(f"{file.path} is empty.\nCheck that it is the right file.")
    lines = lines[:_LINES_TO_LOOK_AT]

    for index, (number, line) in enumerate(lines):
        for separator in _likely_separators(line):
            cells = cells_of(line, separator)
            if not any(map(names_image, cells)):
                continue
            header = _find_header(lines[:index], separator, cells, is_image_column)
            if header:
                return Dialect(separator, header=tuple(header.cells), skipped=header.number)
            return Dialect(separator, header=(), skipped=number - 1)
    return _dialect_from_header_alone(lines, is_image_column)


def _dialect_from_header_alone(
    lines: list[tuple[int, str]], is_image_column: Callable[[str], bool]
) -> Dialect:
    """Returns the dialect of a table whose rows name their images by ids without extensions."""
    split_lines = []
    for number, line in lines:
        separator = separator_of(line)
        split_lines.append(_Line(number, separator, cells_of(line, separator)))
    with_known_name = [line for line in split_lines if any(map(is_image_column, line.cells))]
    candidates = with_known_name or split_lines[:_HEADER_CANDIDATES]
    header = max(candidates, key=lambda line: _count_filled(line.cells))
    return Dialect(header.separator, header=tuple(header.cells), skipped=header.number)


def separator_of(line: str) -> str:
    """Returns the character that most likely separates the cells of a line, or else a comma."""
    return _likely_separators(line)[0]


def _likely_separators(line: str) -> list[str]:
    """Returns the characters that may separate the cells of a line, the most likely first."""
    present = [separator for separator in _SEPARATORS if len(cells_of(line, separator)) > 1]
    plausible = []
    for separator in present:
        if not any(map(_holds_several_cells, cells_of(line, separator))):
            plausible.append(separator)
    return plausible or present or [","]


def _holds_several_cells(cell: str) -> bool:
    """Returns whether another separator divides an image's name from the rest of this cell."""
    pieces = [piece.strip('" ') for piece in re.split(f"[{_SEPARATORS}]", cell)]
    if len(pieces) == 1:
        return False
    # An image's name in the last piece does not count, because a file name may hold a comma.
    has_name_before_separator = any(map(image_formats.has_image_name, pieces[:-1]))
    return has_name_before_separator or any(map(storage.is_address, pieces))


def _find_header(
    lines_above: list[tuple[int, str]],
    separator: str,
    first_row: list[str],
    is_image_column: Callable[[str], bool],
) -> _Line | None:
    """Returns the header among the lines above the first row, or None if there is none.

    A header should be as wide as the row and have a known name for the image column. Width counts
    for more than the name, and the last of several equally good lines wins.
    """
    lines = [_Line(number, separator, cells_of(line, separator)) for number, line in lines_above]
    with_known_name = [line for line in lines if any(map(is_image_column, line.cells))]
    wide_enough = [
        line
        for line in lines
        if _count_filled(line.cells) >= 2 and len(line.cells) >= _used_width(first_row)
    ]
    with_both = [line for line in with_known_name if line in wide_enough]
    candidates = with_both or wide_enough or with_known_name
    return candidates[-1] if candidates else None


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _used_width(cells: list[str]) -> int:
    """Returns the number of cells, without the empty ones at the end."""
    return max((number for number, cell in enumerate(cells, start=1) if cell), default=0)


def cells_of(line: str, separator: str) -> list[str]:
    """Returns the cells of one line, without quotation marks and surrounding spaces."""
    cells: list[str] = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def rows(file: TextFile, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yields the number of each row's first line, and the row's stripped cells.

    Blank rows and repeats of the header are skipped. Raises DataError for bad quotation marks.
    """
    lines = (line.rstrip(" \n") + "\n" for line in file.lines())
    body = itertools.islice(lines, dialect.skipped, None)
    reader = csv.reader(body, delimiter=dialect.separator, skipinitialspace=True, strict=True)
    line_number = dialect.skipped + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and tuple(cells) != dialect.header:
                yield line_number, cells
            line_number = dialect.skipped + reader.line_num + 1
    except csv.Error as error:
        cause = f"its quotation marks do not pair up ({error})"
        fix = 'Close the quotation mark, and write one inside a cell as "".'
        raise ParseError(cause, fix).at(file.path, line_number) from None


def records(file: TextFile, dialect: Dialect) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's line number, and the row's cells by column name.

    A column without a name is left out, and missing cells are empty. Raises DataError if two
    columns have the same name, or if a row is wider than the header.
    """
    header = dialect.header
    header_width = _used_width(list(header))
    for name, count in Counter(header).items():
        if name and count > 1:
            error = ParseError(f"two columns are called {fields.show(name)}", "Rename one.")
            raise error.at(file.path, dialect.skipped)

    for line_number, cells in rows(file, dialect):
        width = _used_width(cells)
        if width > header_width:
            cause = f"it has {width} cells, and the header {header_width}"
            fix = f"Put a cell that holds {dialect.separator!r} in quotation marks."
            raise ParseError(cause, fix).at(file.path, line_number)
        pairs = itertools.zip_longest(header, cells, fillvalue="")
        yield line_number, {name: cell for name, cell in pairs if name}
