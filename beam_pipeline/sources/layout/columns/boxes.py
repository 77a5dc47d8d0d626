"""Tells the format of a box from its columns' names, or stops to ask for it."""

import re
from collections.abc import Callable, Collection, Sequence

from beam_pipeline import stops
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout.columns import matching, plain

# Boxes are fractions of the image if no number is larger.
LARGEST_FRACTION = 1.5
FORMATS = {
    "xywh": "the top left corner and the size, as in COCO",
    "cxcywh": "the centre and the size, as in YOLO",
    "xyxy": "two corners, as in Pascal VOC",
    "yxyx": "two corners with y first, as in TensorFlow",
}
_CENTRE = "c{0}|{0}c|{0}cent(er|re)|cent(er|re){0}"
# The first that fits wins, so `w` and `h` leave `width` and `height` to the image.
_NAMES = (
    (
        "xyxy",
        "xmin|x1|x0|xtl|left",
        "ymin|y1|y0|ytl|top",
        "xmax|x2|xbr|right",
        "ymax|y2|ybr|bottom",
    ),
    ("xyxy", "x0", "y0", "x1", "y1"),
    ("cxcywh", _CENTRE.format("x"), _CENTRE.format("y"), "w", "h"),
    ("cxcywh", _CENTRE.format("x"), _CENTRE.format("y"), "w|width", "h|height"),
    ("xywh", "x|xmin|left", "y|ymin|top", "w", "h"),
    ("xywh", "x|xmin|left", "y|ymin|top", "w|width", "h|height"),
)
_COORDINATE = "[a-z]{0,6}[xy](min|max|[0-9]+)?|[xy][a-z]{0,6}[0-9]*|w|h|.*(left|top|right|bottom)"
# Annotators' boxes often reach a little over the image's edge.
_OVERHANG = 0.05


def find_columns(names: Collection[str]) -> tuple[tuple[str, ...], str] | None:
    """Returns the four columns of a box, in the order of their format, and that format.

    The last part of a nested name counts, as in `objects/xmin`.
    """
    by_last_part = {name.rpartition("/")[2]: name for name in names}
    for box_format, *patterns in _NAMES:
        four = [matching(by_last_part, f"(b?box)({each})", each) for each in patterns]
        if all(len(each) == 1 for each in four):
            return tuple(by_last_part[each[0]] for each in four), box_format
    return None


def may_be_centre(column: str) -> bool:
    """Tells whether a box's first column is a bare x. In fractions, that is often the centre."""
    return re.fullmatch("(b?box)?x", plain(column.rpartition("/")[2])) is not None


def coordinate_columns(names: Collection[str], holds_numbers: Callable[[str], bool]) -> list[str]:
    """Returns the columns that look like coordinates, if there are enough of them for a box."""
    found = list(filter(holds_numbers, matching(names, _COORDINATE)))
    return found if len(found) >= 4 else []


def formats_that_fit(fractions: Sequence[Sequence[float]]) -> list[str]:
    """Returns the formats in which all these boxes lie inside the image. If none does, all."""

    def fits(box: Sequence[float], box_format: str) -> bool:
        left, top, right, bottom = fields.corners(box, box_format)
        is_inside = min(left, top) >= -_OVERHANG and max(right, bottom) <= 1 + _OVERHANG
        return is_inside and left <= right and top <= bottom

    fitting = [name for name in FORMATS if all(fits(box, name) for box in fractions)]
    return fitting or list(FORMATS)


def ask_format(seen: str, formats: Collection[str] = tuple(FORMATS)) -> stops.StopError:
    """Returns the stop that offers each of these values of --box_format."""
    ways = (stops.Way(f"If they are {FORMATS[name]}", {"box_format": name}) for name in formats)
    return stops.stop(seen, *ways)


def without_objects(options: SourceOptions) -> stops.Way:
    """Returns the way on that reads no boxes, masks or keypoints."""
    kinds = [kind for kind in options.include if kind in ("labels", "captions")]
    return stops.Way("To leave them out", {"include": ",".join(kinds) or "labels"})
