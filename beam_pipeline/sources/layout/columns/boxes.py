"""Works out the format of a box from the names of its columns, or stops to ask for it."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout.columns import matching, plain

# Boxes are fractions of the image if no number is larger.
LARGEST_FRACTION = 1.5
# The values of --box_format, as a stop describes them.
FORMATS = {
    "xywh": "the top left corner and the size, as in COCO",
    "cxcywh": "the centre and the size, as in YOLO",
    "xyxy": "two corners, as in Pascal VOC",
    "yxyx": "two corners with y first, as in TensorFlow",
}
_CENTRE_X = "cx|xc|xcent(er|re)|cent(er|re)x"
_CENTRE_Y = "cy|yc|ycent(er|re)|cent(er|re)y"
# Each entry is a format, and the patterns for the names of its four columns. The first entry that
# fits wins, so if there are `w` and `h`, then `width` and `height` are left for the image's size.
_COLUMN_PATTERNS = (
    (
        "xyxy",
        ("xmin|x1|x0|xtl|left", "ymin|y1|y0|ytl|top", "xmax|x2|xbr|right", "ymax|y2|ybr|bottom"),
    ),
    ("xyxy", ("x0", "y0", "x1", "y1")),
    ("cxcywh", (_CENTRE_X, _CENTRE_Y, "w", "h")),
    ("cxcywh", (_CENTRE_X, _CENTRE_Y, "w|width", "h|height")),
    ("xywh", ("x|xmin|left", "y|ymin|top", "w", "h")),
    ("xywh", ("x|xmin|left", "y|ymin|top", "w|width", "h|height")),
)
_COORDINATE = "[a-z]{0,6}[xy](min|max|[0-9]+)?|[xy][a-z]{0,6}[0-9]*|w|h|.*(left|top|right|bottom)"
# Annotators' boxes often reach a little over the image's edge.
_OVERHANG = 0.05


class BoxColumns(NamedTuple):
    """The four columns of a box, in the order of their format."""

    columns: tuple[str, ...]
    box_format: str


def find_columns(names: Collection[str]) -> BoxColumns | None:
    """Returns the four columns whose names show that they hold a box, or None.

    Only the last part of a nested name counts, as in `objects/xmin`.
    """
    by_last_part = {name.rpartition("/")[2]: name for name in names}
    for box_format, patterns in _COLUMN_PATTERNS:
        matches = [
            matching(by_last_part, f"(b?box|roi)({pattern})", pattern) for pattern in patterns
        ]
        if all(len(candidates) == 1 for candidates in matches):
            columns = tuple(by_last_part[candidates[0]] for candidates in matches)
            return BoxColumns(columns, box_format)
    return None


def may_be_centre(column: str) -> bool:
    """Tells whether a box's first column is a bare x, which in fractions is often the centre."""
    return re.fullmatch("(b?box)?x", plain(column.rpartition("/")[2])) is not None


def coordinate_columns(names: Collection[str], holds_numbers: Callable[[str], bool]) -> list[str]:
    """Returns the columns that look like coordinates, if there are enough of them for a box."""
    coordinates = list(filter(holds_numbers, matching(names, _COORDINATE)))
    return coordinates if len(coordinates) >= 4 else []


def formats_that_fit(fractions: Sequence[Sequence[float]]) -> list[str]:
    """Returns the formats in which all these boxes lie inside the image, or else every format."""

    def fits(box: Sequence[float], box_format: str) -> bool:
        left, top, right, bottom = fields.corners(box, box_format)
        is_inside = min(left, top) >= -_OVERHANG and max(right, bottom) <= 1 + _OVERHANG
        return is_inside and left <= right and top <= bottom

    fitting = [name for name in FORMATS if all(fits(box, name) for box in fractions)]
    return fitting or list(FORMATS)


def ask_format(cause: str, formats: Collection[str] = tuple(FORMATS)) -> stops.StopError:
    """Returns the stop that offers each of these values of --box_format."""
    ways = (stops.Way(f"If they are {FORMATS[name]}", {"box_format": name}) for name in formats)
    return stops.stop(cause, *ways)


def without_objects(options: SourceOptions) -> stops.Way:
    """Returns a stop's option of going on without boxes, masks or keypoints."""
    kinds = [kind for kind in options.include if kind in ("labels", "captions")]
    return stops.Way("To leave them out", {"include": ",".join(kinds) or "labels"})
