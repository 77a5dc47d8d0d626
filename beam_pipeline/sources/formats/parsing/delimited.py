"""CSV and its kin: which separator, where the header is, and the rows.

`csv.Sniffer` is no use here: it takes the colon of `gs://` for the separator.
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

_SEPARATORS = "\t;,|"
_LINES_TO_LOOK_AT = 30


def _own_csv() -> Any:
    """A copy of the parser, because its limit on a cell's length holds for all who share it."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(text.LONGEST_LINE)
    return module


csv = _own_csv()


class NotATableError(DataError):
    """The file is no table of images at all, as opposed to a faulty one."""


class Dialect(NamedTuple):
    separator: str
    # Empty if the rows start at once.
    header: tuple[str, ...]
    # The lines before the first row.
    skipped: int

    @property
    def decimal_comma(self) -> bool:
        return self.separator == ";"


def names_image(cell: str) -> bool:
    is_address = storage.is_address(cell) and set(cell).isdisjoint(_SEPARATORS)
    return is_address or image_formats.has_image_name(cell)


def find_dialect(file: TextFile, is_image_column: Callable[[str], bool]) -> Dialect:
    head = itertools.islice(enumerate(file.lines(), start=1), 10 * _LINES_TO_LOOK_AT)
    lines = [(number, line) for number, line in head if line.strip(_SEPARATORS + ' \n"')]
    if any("\0" in line for _, line in lines):
        raise DataError(
            f"{file.path} holds NUL bytes, so it is not text.\nUnpack it, or save it as CSV."
        )
    del lines[_LINES_TO_LOOK_AT:]
    for place, (number, line) in enumerate(lines):
        for separator in _by_likelihood(line):
            if any(map(names_image, cells := cells_of(line, separator))):
                above = [(n, cells_of(text_above, separator)) for n, text_above in lines[:place]]
                header = _header(above, cells, is_image_column)
                return Dialect(separator, *(header or ((), number - 1)))
    # The rows name their images by bare ids, so only the header can tell.
    split = [(n, s, cells_of(line, s)) for n, line in lines for s in _by_likelihood(line)[:1]]
    known = [row for row in split if any(map(is_image_column, row[2]))]
    if not split:
        raise NotATableError(f"{file.path} is empty.\nCheck that it is the right file.")
    number, separator, cells = max(known or split[:5], key=lambda row: _filled(row[2]))
    return Dialect(separator, tuple(cells), number)


def separator_of(line: str) -> str:
    """Returns the mark that most likely separates the cells of a line, and else a comma."""
    return _by_likelihood(line)[0]


def _by_likelihood(line: str) -> list[str]:
    """Commas also stand in numbers and in prose, so any other mark outranks them."""
    present = [each for each in _SEPARATORS if cells_of(line, each)[1:]]
    clean = [s for s in present if not any(_is_still_joined(c, s) for c in cells_of(line, s))]
    return clean or present or [","]


def _is_still_joined(cell: str, separator: str) -> bool:
    """Whether another mark parts an image's name from the rest of this cell."""
    pieces = re.split(f"[{_SEPARATORS}]", cell)
    starts = any(image_formats.has_image_name(piece.strip('" ')) for piece in pieces[:-1])
    return starts or any(storage.is_address(piece.strip('" ')) for piece in pieces if pieces[1:])


def _header(
    above: list[tuple[int, list[str]]], row: list[str], is_image_column: Callable[[str], bool]
) -> tuple[tuple[str, ...], int] | None:
    """Of the lines above the first that names an image, the header and its number."""
    known = [each for each in above if any(map(is_image_column, each[1]))]
    wide = [each for each in above if _filled(each[1]) >= 2 and len(each[1]) >= _width(row)]
    if not (candidates := [each for each in known if each in wide] or wide[-1:] or known[-1:]):
        return None
    number, cells = candidates[-1]
    return tuple(cells), number


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, start=1) if cell), default=0)


def cells_of(line: str, separator: str) -> list[str]:
    cells: list[str] = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def rows(file: TextFile, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """The first line and the stripped cells of each row that is not blank."""
    lines = (line.rstrip(" \n") + "\n" for line in file.lines())
    body = itertools.islice(lines, dialect.skipped, None)
    reader = csv.reader(body, delimiter=dialect.separator, skipinitialspace=True, strict=True)
    line = dialect.skipped + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and tuple(cells) != dialect.header:
                yield line, cells
            line = dialect.skipped + reader.line_num + 1
    except csv.Error as error:
        fix = 'Close the quotation mark, and write one inside a cell as "".'
        raise ParseError(f"its quotation marks do not pair up ({error})", fix).at(
            file.path, line
        ) from None


def records(file: TextFile, dialect: Dialect) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows by the header's names. A column without a name is left out."""
    header, width = dialect.header, _width(list(dialect.header))
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        parse_error = ParseError(f"two columns are called {fields.show(twice[0])}", "Rename one.")
        raise parse_error.at(file.path, dialect.skipped)
    for line, cells in rows(file, dialect):
        if _width(cells) > width:
            cause = f"it has {_width(cells)} cells, and the header {width}"
            fix = f"Put a cell that holds {dialect.separator!r} in quotation marks."
            raise ParseError(cause, fix).at(file.path, line)
        pairs = itertools.zip_longest(header, cells, fillvalue="")
        yield line, {name: cell for name, cell in pairs if name}
