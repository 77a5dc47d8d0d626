"""Reads a table that may lack a header, and whose cells may be separated by spaces.

The columns of a table without a header are called `column1`, `column2` and so on.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from beam_pipeline.sample import image_formats
from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.formats.parsing.delimited import Dialect, NotATableError
from beam_pipeline.sources.formats.parsing.json_stream import is_json, json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout.columns import matching
from beam_pipeline.sources.layout.columns.cells import Values, flattened

# Patterns for `matching`, best first: the usual names of the column of images.
IMAGE_COLUMNS = (
    "filename",
    "(image|img|photo|picture|file)s?(file)?(path|name|id|uri|url)?s?",
    "path|fname|id|name|stem",
)
_SPACE = " "
_LINES_TO_LOOK_AT = 50
# A path may hold spaces, as long as it ends in an image's extension.
_PATH_AND_REST = re.compile(rf"([^\t,;|]+?{image_formats.SUFFIX_PATTERN})(?: +(?![ \t,;|])(.*))?")


class LooseTable(NamedTuple):
    """A table, and the way in which it is written."""

    file: TextFile
    # This is None for JSON and JSONL. Its header has a name for each column, even if made up.
    dialect: Dialect | None
    has_header: bool = True

    def rows(self) -> Iterator[tuple[int, Values]]:
        """Yields each row's line number, and the list of values that it has in each column."""
        if not self.dialect:
            for line, item in json_rows(self.file):
                yield line, flattened(item)
            return
        read = _spaced_records if self.dialect.separator == _SPACE else delimited.records
        for line, row in read(self.file, self.dialect):
            yield line, {name: [cell] if cell else [] for name, cell in row.items()}


def open_table(file: TextFile, is_image: Callable[[str], bool]) -> LooseTable:
    """Works out how a table is written. `is_image` tells whether a cell is known to be an image.

    Raises NotATableError if the file is empty, and DataError if it is not text.
    """
    if is_json(file.path):
        return LooseTable(file, None)
    head = itertools.islice(enumerate(map(str.strip, file.lines()), start=1), _LINES_TO_LOOK_AT)
    lines = {number: line for number, line in head if line}
    body = [line for line in lines.values() if not line.startswith("#")]
    if not body:
        raise NotATableError(f"{file.path} is empty.\nCheck that it is the right file.")
    if _PATH_AND_REST.fullmatch(body[-1]) or not re.search("[\t,;|]", body[-1]):
        return _open_spaced(file, lines, is_image)

    dialect = delimited.find_dialect(file, lambda name: bool(matching([name], *IMAGE_COLUMNS)))
    rows = [cells for _, cells in itertools.islice(delimited.rows(file, dialect), len(lines))]
    if dialect.header and _is_header(list(dialect.header), rows, is_image):
        return LooseTable(file, dialect)
    skipped = dialect.skipped
    if dialect.header:
        skipped -= 1
    header = _numbered(max(map(len, [dialect.header, *rows])))
    return LooseTable(file, Dialect(dialect.separator, header, skipped), has_header=False)


def _open_spaced(
    file: TextFile, lines: dict[int, str], is_image: Callable[[str], bool]
) -> LooseTable:
    """Returns a table with spaces between its cells, from its first lines by their numbers."""
    rows = {number: _spaced_cells(line) for number, line in lines.items() if line[0] != "#"}
    first_number, *later_numbers = rows
    # The first line may hold just the number of rows.
    if later_numbers and lines[first_number].isdecimal() and len(rows[later_numbers[0]]) > 1:
        first_number, *later_numbers = later_numbers
    first = rows[first_number]
    later = [rows[number] for number in later_numbers]

    if later and _is_header(first, later, is_image):
        # The header may have no name for the column of images.
        if len(first) == len(later[0]) - 1 and not matching(first[:1], *IMAGE_COLUMNS):
            first = ["image", *first]
        return LooseTable(file, Dialect(_SPACE, tuple(first), first_number))
    # Where rows differ in width, their last cell holds spaces.
    width = min((len(row) for row in [first, *later] if len(row) > 1), default=1)
    comment = lines.get(first_number - 1, "").removeprefix("#").split()
    if len(comment) == width and matching(comment[:1], *IMAGE_COLUMNS):
        return LooseTable(file, Dialect(_SPACE, tuple(comment), first_number - 1))
    return LooseTable(file, Dialect(_SPACE, _numbered(width), first_number - 1), has_header=False)


def _is_header(cells: list[str], rows: list[list[str]], is_image: Callable[[str], bool]) -> bool:
    """Tells whether a table's first cells are the names of its columns, and not its first row."""
    if any(map(delimited.names_image, cells)):
        return False
    if matching(cells, *IMAGE_COLUMNS):
        return True
    if len(cells) == 1 or any(map(is_image, cells)) or any(map(fields.is_number, cells)):
        return False
    return not any(cell == other for row in rows for cell, other in zip(cells, row, strict=False))


def _numbered(width: int) -> tuple[str, ...]:
    return tuple(f"column{number}" for number in range(1, width + 1))


def _spaced_cells(line: str, width: int = 0) -> list[str]:
    """Returns the cells of a line. With a `width`, the last cell takes all that is left."""
    match = _PATH_AND_REST.fullmatch(line)
    if not match or width == 1:
        return line.split(maxsplit=width - 1)
    return [match[1], *(match[2] or "").split(maxsplit=max(width - 2, -1))]


def _spaced_records(file: TextFile, dialect: Dialect) -> Iterator[tuple[int, dict[str, str]]]:
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        if number > dialect.skipped and line and line[0] != "#":
            cells = _spaced_cells(line, len(dialect.header))
            yield number, dict(itertools.zip_longest(dialect.header, cells, fillvalue=""))
