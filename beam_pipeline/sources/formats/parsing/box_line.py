"""Splits the lines of a text file of boxes into fields, and reads them by a --line_format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from beam_pipeline.config.line_format import (
    CROWD,
    DIFFICULT,
    FIELD_NAMES,
    LABEL,
    OUTLINE,
    SKIPPED,
    LineFormat,
    compile_line_format,
)
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box, masks
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError

# The class of all boxes if the lines have no label.
DEFAULT_LABEL = "object"
# Coordinates are fractions of the image if none is larger than this.
LARGEST_FRACTION = 1.5
_BOX_NUMBERS = 4
# A count of the boxes, or a setting such as DOTA's `gsd:0.14`.
_HEADER = re.compile(r"[0-9]+|[^\W\d]\w* ?[:=].*")
_COMMENT_MARKS = ("#", "%")
# A field in a line that mixes its separators, such as `(5,4),(30,12),1`.
_MIXED_CELL = re.compile(r"[^\s,;()\[\]]+")


class Line(NamedTuple):
    """One line that is not blank, a comment or a header."""

    number: int
    cells: list[str]
    separator: str
    # Whether it has enough numbers for a box.
    has_box: bool


def _split(text: str, number: int) -> Line:
    """Splits a line at the first separator that gives enough numbers, or else at all of them."""
    for separator in ("\t", ";", ",", " "):
        if separator in text:
            cells = text.split() if separator == " " else text.split(separator)
            if _has_box(cells):
                return Line(number, cells, separator, has_box=True)
    cells = _MIXED_CELL.findall(text)
    return Line(number, cells, " ", _has_box(cells))


def _has_box(cells: list[str]) -> bool:
    return sum(map(is_number, cells)) >= _BOX_NUMBERS


def is_number(cell: str) -> bool:
    """Returns whether a cell is a number, perhaps with spaces around it."""
    return fields.is_number(cell.strip())


def split_lines(content: str) -> Iterator[Line]:
    """Yields the lines of a file, without comments and without the header before the first box."""
    is_at_start = True
    for number, text in enumerate(content.split("\n"), start=1):
        text = text.lstrip("\ufeff").strip()
        if not text:
            continue
        line = _split(text, number)
        if text.startswith(_COMMENT_MARKS) and (text[1:2].isspace() or not line.has_box):
            continue
        if is_at_start and not line.has_box and (_HEADER.fullmatch(text) or _names_columns(line)):
            continue
        is_at_start = False
        yield line


def _names_columns(line: Line) -> bool:
    """Returns whether a line has no numbers, and the usual name of a field such as `x_min`."""
    names = [re.sub(r'["_]', "", cell.lower()) for cell in line.cells]
    has_known_name = not FIELD_NAMES.isdisjoint(names)
    return has_known_name and len(names) >= _BOX_NUMBERS and not any(map(is_number, names))


@dataclass(frozen=True)
class LineReader:
    """A reader of one line's box, by a --line_format and by what a sample of the lines has shown.

    A label may hold the separator, so it takes the cells that a line has too many. Cells that all
    lines have too many are further fields at the end, and are skipped.
    """

    line_format: LineFormat
    # The number of those further fields.
    further_fields: int
    has_class_numbers: bool
    is_relative: bool
    wants_masks: bool

    @classmethod
    def for_sample(cls, text: str, lines: list[Line], options: SourceOptions) -> Self:
        """Returns the reader for the --line_format `text`, in files with these example lines."""
        line_format = compile_line_format(text)
        names = line_format.names
        lines = [line for line in lines if line.has_box]
        further_fields = 0
        has_class_numbers = False
        if LABEL in names:
            position = names.index(LABEL)
            labelled = [line for line in lines if len(line.cells) > position]
            further_fields = min((_count_further(line, names) for line in labelled), default=0)
            has_class_numbers = all(is_number(line.cells[position]) for line in labelled)

        wants_masks = "masks" in options.include
        reader = cls(line_format, further_fields, has_class_numbers, False, wants_masks)
        is_relative = options.box_units == "fractions"
        if not options.box_units:
            boxes = [box for box in map(reader.read_or_none, lines) if box]
            small = [box for box in boxes if max(box.box) <= LARGEST_FRACTION]
            is_relative = 2 * len(small) > len(boxes)
        return cls(line_format, further_fields, has_class_numbers, is_relative, wants_masks)

    def read_or_none(self, line: Line) -> Box | None:
        """Returns a line's box without naming its class, or None if the line does not fit."""
        try:
            return self.read(line, {})
        except ParseError:
            return None

    def read(self, line: Line, class_names: dict[int, str]) -> Box:
        """Returns a line's box, or raises ParseError. `class_names` name any class numbers."""
        names, box_format, box_positions = self.line_format
        cells = self._with_whole_label(line)
        if not set(names[len(cells) :]) <= {SKIPPED, DIFFICULT, CROWD}:
            raise _wrong_count(line, names)
        values = [
            fields.number(cells[position], f"field {position + 1}", line.separator != ",")
            for position in box_positions
        ]
        cell_by_name = dict(zip(names, cells, strict=False))
        label = DEFAULT_LABEL
        if LABEL in cell_by_name:
            label = self._read_label(cell_by_name[LABEL], class_names)

        is_outline = box_format == OUTLINE
        return Box(
            label,
            fields.bounds(values) if is_outline else fields.corners(values, box_format),
            self.is_relative,
            crowd=_read_flag(cell_by_name.get(CROWD), CROWD),
            difficult=_read_flag(cell_by_name.get(DIFFICULT), DIFFICULT),
            mask=masks.from_polygons([values]) if is_outline and self.wants_masks else "",
        )

    def _with_whole_label(self, line: Line) -> list[str]:
        """Returns a line's cells, in which the parts of a label such as `stop sign` are joined."""
        names = self.line_format.names
        surplus = len(line.cells) - len(names) - self.further_fields
        if surplus <= 0 or LABEL not in names or self.has_class_numbers:
            return line.cells
        start = names.index(LABEL)
        end = start + 1 + surplus
        if names[-1] != LABEL:
            if line.separator != " ":
                return line.cells
            if all(map(is_number, line.cells[start + 1 : end])):
                # The numbers may end the label, or may as well start the box.
                raise _wrong_count(line, names)
        label = line.separator.join(line.cells[start:end])
        return [*line.cells[:start], label, *line.cells[end:]]

    def _read_label(self, cell: str, class_names: dict[int, str]) -> str:
        cell = cell.strip()
        if self.has_class_numbers:
            number = fields.number(cell, "the class")
            if not number.is_integer():
                raise ParseError(f"the class is {cell}, not a whole number")
            return fields.class_by_number(int(number), class_names)
        if len(cell) > 1 and cell[0] == cell[-1] == '"':
            cell = cell[1:-1]
        return fields.class_name(cell, "the label")


def _count_further(line: Line, names: tuple[str, ...]) -> int:
    """Returns how many of a line's surplus cells are left once the label has taken its words."""
    surplus = max(0, len(line.cells) - len(names))
    start = names.index(LABEL) + 1
    cells = line.cells[start : start + surplus]
    count = 0
    while cells and is_number(cells.pop() or "0"):
        count += 1
    return count


def _read_flag(cell: str | None, name: str) -> bool:
    # Tiles of DOTA have a difficulty of 2 for objects that are cut off.
    if cell and is_number(cell):
        return fields.number(cell, name) > 0
    return fields.boolean(cell, name)


def _wrong_count(line: Line, names: tuple[str, ...]) -> ParseError:
    return ParseError(
        f"--line_format names {len(names)} fields, and the line has {len(line.cells)}",
        "Correct the line, or --line_format.",
    )
