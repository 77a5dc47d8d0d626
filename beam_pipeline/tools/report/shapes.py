"""Turns a record's boxes and keypoints into SVG shapes to lay over its thumbnail."""

import colorsys
from collections.abc import Iterator
from typing import NamedTuple

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.record import Record
from beam_pipeline.tools.text import shortened

# At most this many of each are drawn on one image. A tag is a small bar with a class name.
MOST_OBJECTS = 100
_MOST_TAGS = 6
_MOST_KEYPOINTS = 200
_LONGEST_TAG_TEXT = 24

# These lengths are in SVG units.
_LONGER_SIDE = 300
_TAG_HEIGHT = 14
_LETTER_WIDTH = 6.2
_TAG_PADDING = 6

# The hue of label 0, and the step to the next label's hue, as fractions of the colour wheel.
_FIRST_HUE = 0.52
_GOLDEN_ANGLE = 0.381966
_SATURATION = 0.62

# Lines join these pairs of keypoints, which have COCO's names. Other keypoints are only dots.
_LIMBS = [
    ("left_eye", "left_ear"),
    ("left_shoulder", "left_elbow"),
    ("left_elbow", "left_wrist"),
    ("left_shoulder", "left_hip"),
    ("left_hip", "left_knee"),
    ("left_knee", "left_ankle"),
    ("right_eye", "right_ear"),
    ("right_shoulder", "right_elbow"),
    ("right_elbow", "right_wrist"),
    ("right_shoulder", "right_hip"),
    ("right_hip", "right_knee"),
    ("right_knee", "right_ankle"),
    ("left_eye", "right_eye"),
    ("left_shoulder", "right_shoulder"),
    ("left_hip", "right_hip"),
]


class DrawnBox(NamedTuple):
    """A rectangle in SVG units, which is either an object's box or a tag."""

    x: float
    y: float
    width: float
    height: float
    name: str
    colour: str
    is_crowd: bool = False

    def overlaps(self, other: "DrawnBox") -> bool:
        """Returns whether the two rectangles share any area."""
        overlaps_in_x = -self.width < self.x - other.x < other.width
        overlaps_in_y = -self.height < self.y - other.y < other.height
        return overlaps_in_x and overlaps_in_y


class Shapes(NamedTuple):
    """Everything that is drawn over one thumbnail, apart from masks."""

    # The image's size in SVG units.
    width: float
    height: float
    boxes: list[DrawnBox]
    boxes_left_out: int
    tags: list[DrawnBox]
    # These two are SVG path data.
    keypoints: str
    limbs: str


def colour_of(label: int) -> tuple[int, ...]:
    """Returns a label's colour as red, green and blue, light enough for black text.

    Hues advance by the golden angle, so that neighbouring labels look clearly different.
    """
    hue = (_FIRST_HUE + label * _GOLDEN_ANGLE) % 1
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, _SATURATION, 1))


def shapes_of(
    record: Record, size: tuple[int, int], keypoint_names: list[str], focus: str | None
) -> Shapes:
    """Returns the shapes for a record whose thumbnail has this width and height.

    If not all boxes can be drawn or tagged, those of the class `focus` come first. Among the rest,
    single objects come before crowds, and large boxes before small ones.
    """
    width, height = (round(_LONGER_SIDE * side / max(size), 1) for side in size)
    boxes = sorted(
        _boxes(record, width, height),
        key=lambda box: (box.name != focus, box.is_crowd, -box.width * box.height),
    )
    drawn = boxes[:MOST_OBJECTS]
    points = list(_keypoints(record, width, height))
    return Shapes(
        width=width,
        height=height,
        boxes=drawn,
        boxes_left_out=len(boxes) - len(drawn),
        tags=_tags(drawn, width),
        # A line of length 0 with round ends shows as a dot.
        keypoints="".join(f"M{point}h0" for point in points if point),
        limbs="".join(_limbs(points, keypoint_names)),
    )


def _boxes(record: Record, width: float, height: float) -> Iterator[DrawnBox]:
    """Yields each of a record's boxes, scaled to an image that is drawn at `width` by `height`."""
    edges = map(record.values, keys.BOX_CORNERS)
    labels = record.values(keys.OBJECT_LABEL)
    names = record.texts(keys.OBJECT_TEXT)
    crowd_flags = record.values(keys.OBJECT_IS_CROWD) or [0] * len(labels)
    objects = zip(*edges, labels, names, crowd_flags, strict=False)
    for left, top, right, bottom, label, name, is_crowd in objects:
        yield DrawnBox(
            x=round(left * width, 1),
            y=round(top * height, 1),
            width=round((right - left) * width, 1),
            height=round((bottom - top) * height, 1),
            name=name,
            colour=f"#{bytes(colour_of(label)).hex()}",
            is_crowd=bool(is_crowd),
        )


def _tags(boxes: list[DrawnBox], image_width: float) -> list[DrawnBox]:
    """Returns one tag for each class, where there is room. Its other boxes share the colour."""
    tags: dict[str, DrawnBox] = {}
    for box in boxes:
        text = shortened(box.name, _LONGEST_TAG_TEXT)
        tag_width = round(len(text) * _LETTER_WIDTH + _TAG_PADDING, 1)
        tag = DrawnBox(
            x=round(max(0, min(box.x, image_width - tag_width)), 1),
            y=round(max(0, box.y - _TAG_HEIGHT), 1),
            width=tag_width,
            height=_TAG_HEIGHT,
            name=text,
            colour=box.colour,
        )
        if len(tags) < _MOST_TAGS and not any(map(tag.overlaps, tags.values())):
            tags.setdefault(box.name, tag)
    return list(tags.values())


def _keypoints(record: Record, width: float, height: float) -> Iterator[str]:
    """Yields "x y" for each keypoint, object by object, or "" for one that is not drawn."""
    columns = map(record.values, keys.KEYPOINTS)
    drawn = 0
    for x, y, visibility in zip(*columns, strict=False):
        if visibility and drawn < _MOST_KEYPOINTS:
            drawn += 1
            yield f"{x * width:.0f} {y * height:.0f}"
        else:
            yield ""


def _limbs(points: list[str], names: list[str]) -> Iterator[str]:
    """Yields SVG path data for each limb whose two keypoints are both drawn."""
    if not names:
        return
    for start in range(0, len(points), len(names)):
        joints = dict(zip(names, points[start : start + len(names)], strict=False))
        for first, second in _LIMBS:
            if joints.get(first) and joints.get(second):
                yield f"M{joints[first]}L{joints[second]}"
