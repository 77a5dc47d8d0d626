"""Proposes the values of --line_format that fit some lines of boxes and their images' sizes."""

import itertools
import math
from typing import NamedTuple

from beam_pipeline.config.line_format import BOX_FIELDS, DIFFICULT, LABEL, OUTLINE, SKIPPED
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.box_line import (
    DEFAULT_LABEL,
    LARGEST_FRACTION,
    Line,
    is_number,
)
from beam_pipeline.stops import Way

_MEANINGS = {
    OUTLINE: "four corners",
    "xyxy": "two corners",
    "xywh": "a corner and a size",
    "cxcywh": "a centre and a size",
    "yxyx": "two corners with y first",
}
_FIELDS = BOX_FIELDS | {"yxyx": ("y1", "x1", "y2", "x2")}
# A reading must fit this share of the lines, in which a box may overhang its image by `_MARGIN`.
_SHARE_TO_FIT = 0.85
_MARGIN = 0.1
# With so many lines, it is no accident if every second corner lies beyond the first.
_MANY_LINES = 20
# Longer lines hold polygons, landmarks or features.
_MOST_FIELDS = 20
_MOST_LABEL_FIELDS = 2
_MOST_WAYS = 6
# A line of KITTI has 15 fields and perhaps a score. Its box follows the class and three numbers.
_KITTI_FIELDS = (15, 16)
_KITTI_BOX_START = 4


class Example(NamedTuple):
    """A line, and the size of its image in pixels, which is infinite if it is not known."""

    line: Line
    width: float
    height: float


class _Box(NamedTuple):
    """A way to find a box in a line."""

    box_format: str
    start: int

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(_FIELDS[self.box_format]))


def propose(examples: list[Example], box_units: str | None) -> list[Way]:
    """Returns the line formats under which the boxes lie inside their images, likeliest first."""
    rows = [_cells(example.line) for example in examples]
    # A last label may have several cells, so long lines say little. A few short ones may be broken.
    field_count = sorted(map(len, rows))[len(rows) // 10]
    if field_count > _MOST_FIELDS:
        return []
    whole = [index for index, row in enumerate(rows) if len(row) >= field_count]
    examples = [examples[index] for index in whole]
    columns = list(zip(*(rows[index] for index in whole), strict=False))

    boxes = _fitting_boxes(columns, examples, box_units)
    labels_by_box = [_label_positions(columns, box) for box in boxes]
    ways = []
    # Every box is offered with its likeliest label before any box is offered with another.
    for rank in range(_MOST_LABEL_FIELDS + 1):
        for box, labels in zip(boxes, labels_by_box, strict=True):
            if rank < len(labels) and (not rank or labels[rank] is not None or box is boxes[0]):
                ways.append(_way(columns, box, labels[rank]))
    return ways[:_MOST_WAYS]


def _cells(line: Line) -> list[str]:
    """Returns a line's cells, in which the words of a label such as `stop sign` are one."""
    cells = [cell.strip() for cell in line.cells]
    if line.separator != " ":
        return cells
    joined: list[str] = []
    for are_numbers, run in itertools.groupby(cells, is_number):
        parts = list(run)
        joined += parts if are_numbers else [" ".join(parts)]
    return joined


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if is_number(cell) else math.nan


def _fitting_boxes(
    columns: list[tuple[str, ...]], examples: list[Example], box_units: str | None
) -> list[_Box]:
    """Returns the ways to find a box that fit the examples, the likeliest first."""
    numbers = [list(map(_number, column)) for column in columns]

    def fitting(*box_formats: str) -> list[_Box]:
        boxes = itertools.starmap(_Box, itertools.product(box_formats, range(len(columns))))
        return [box for box in boxes if _fits(box, numbers, examples, box_units)]

    def variety(box: _Box) -> int:
        # Coordinates take many values, unlike classes and flags.
        return min(len(set(columns[position])) for position in box.positions)

    outlines = fitting(OUTLINE)
    if outlines:
        return outlines[:1]
    corners = fitting("xyxy")
    kitti = _Box("xyxy", _KITTI_BOX_START)
    if len(columns) in _KITTI_FIELDS and kitti in corners:
        return [kitti]

    boxes = [*corners, *fitting("xywh", "cxcywh")] or fitting("yxyx")
    most_variety = max(map(variety, boxes), default=0)
    boxes = [box for box in boxes if 2 * variety(box) >= most_variety]
    if len(examples) >= _MANY_LINES and boxes and boxes[0] in corners:
        return [box for box in boxes if box.start == boxes[0].start]
    return sorted(boxes, key=lambda box: (box not in corners, -variety(box), box.start))


def _fits(
    box: _Box, numbers: list[list[float]], examples: list[Example], box_units: str | None
) -> bool:
    """Returns whether nearly all examples have a box of a plausible size inside their image."""
    if box.positions.stop > len(numbers):
        return False
    rows = list(zip(*(numbers[position] for position in box.positions), strict=True))
    is_relative = box_units == "fractions"
    if not box_units:
        is_relative = 2 * sum(max(row) <= LARGEST_FRACTION for row in rows) > len(rows)

    fit_count = 0
    for values, example in zip(rows, examples, strict=True):
        if any(map(math.isnan, values)):
            continue
        if box.box_format != OUTLINE:
            left, top, right, bottom = fields.corners(values, box.box_format)
        elif _is_like_a_rectangle(values):
            left, top, right, bottom = fields.bounds(values)
        else:
            continue
        width, height = (1, 1) if is_relative else (example.width, example.height)
        smallest_side = 0 if is_relative else LARGEST_FRACTION
        has_area = min(right - left, bottom - top) > smallest_side
        overhang = max(-left / width, -top / height, right / width - 1, bottom / height - 1)
        if has_area and overhang <= _MARGIN:
            fit_count += 1
    return fit_count >= _SHARE_TO_FIT * len(rows)


def _is_like_a_rectangle(values: tuple[float, ...]) -> bool:
    """Returns whether the diagonals of four corners roughly halve each other."""
    first, second, third, fourth = map(complex, values[::2], values[1::2])
    return 3 * abs(first + third - second - fourth) < min(abs(first - third), abs(second - fourth))


def _label_positions(columns: list[tuple[str, ...]], box: _Box) -> list[int | None]:
    """Returns the positions that the label may have, the likeliest first. None is for no label."""
    others = [position for position in range(len(columns)) if position not in box.positions]

    def is_mostly_unique(position: int) -> bool:
        # Ids and transcribed text are, and classes are not.
        return len(set(columns[position])) > max(_MANY_LINES, len(columns[position]) / 2)

    for position in others:
        cells = set(columns[position]) - {""}
        if all(map(is_number, cells)):
            continue
        if position < box.start:
            # Only a label may have several words, so `_` would miss the start of the box.
            return [position]
        return [None, position] if is_mostly_unique(position) else [position, None]

    def rank(position: int) -> tuple[bool, int, float]:
        values = set(map(_number, columns[position]))
        return is_mostly_unique(position), -len(values), -max(values)

    whole_numbers = [
        position
        for position in others
        if all(_number(cell).is_integer() for cell in columns[position])
    ]
    return [*sorted(whole_numbers, key=rank)[:_MOST_LABEL_FIELDS], None]


def _way(columns: list[tuple[str, ...]], box: _Box, label: int | None) -> Way:
    """Returns the way that reads this box, with the label at this position or without one."""
    names = [SKIPPED] * len(columns)
    names[box.start : box.positions.stop] = _FIELDS[box.box_format]
    meaning = f"If a box is {_MEANINGS[box.box_format]} from field {box.start + 1}"
    if label is None:
        meaning += f", and its class is {DEFAULT_LABEL}"
    else:
        meaning += f", and its class is field {label + 1}"
        names[label] = LABEL
        is_like_dota = box.box_format == OUTLINE and names[-2:] == [LABEL, SKIPPED]
        if is_like_dota and set(columns[-1]) <= {"0", "1", "2"}:
            names[-1] = DIFFICULT
    return Way(meaning, {"line_format": " ".join(names)})
