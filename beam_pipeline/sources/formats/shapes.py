"""Turns the shapes that labelling tools draw into the boxes and masks that a record holds."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box, masks
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.scan_result import SHAPE_LEFT_OUT, Diagnostics

_POINTS_OF_AN_ELLIPSE = 64
# The limit on a rasterized polygon's coordinates, in multiples of the image's longer side.
_MAX_POINT_DISTANCE = 4
# Shapes of these kinds were not meant to be objects, so leaving them out is not a loss.
_NOT_OBJECTS = ("ignored", "empty")
# A longer name for a kind of shape is reported as "other".
_MAX_KIND_LENGTH = 19
# A polygon needs three points, each with an x and a y.
MIN_POLYGON_VALUES = 6

# The corners of a polygon, as the flat sequence x, y, x, y, and so on.
Outline = Sequence[float]


def rectangle(left: float, top: float, right: float, bottom: float) -> Outline:
    """Returns the outline of an upright rectangle, clockwise from its top left corner."""
    return left, top, right, top, right, bottom, left, bottom


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> Outline:
    """Returns a polygon that approximates an upright ellipse with its centre at x and y."""
    angles = np.linspace(0, 2 * math.pi, _POINTS_OF_AN_ELLIPSE, endpoint=False)
    points = np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1)
    return points.ravel().tolist()


def rotated(outline: Outline, degrees: float, pivot: Sequence[float] | None = None) -> Outline:
    """Returns an outline rotated clockwise on screen, about `pivot` or else about its centre."""
    if not degrees:
        return outline
    points = np.reshape(outline, (-1, 2))
    centre = points.mean(axis=0) if pivot is None else pivot
    angle = math.radians(degrees)
    rotation = [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
    return ((points - centre) @ rotation + centre).ravel().tolist()


def union(parts: list[str]) -> str:
    """Returns one mask that covers all of these masks of one image.

    If all parts are polygons, so is the result. If any part is painted, which means that it is
    stored as run lengths, the polygons are rasterized and the result is painted too.
    """
    polygons = []
    painted = []
    for part in parts:
        shape = masks.parse_mask(part)
        if isinstance(shape, list):
            polygons += shape
        elif isinstance(shape, dict):
            painted.append(shape)
    if not painted:
        return masks.from_polygons(polygons)

    from pycocotools import mask as coco

    size = Size(*painted[0]["size"])
    runs = [{"size": [size.height, size.width], "counts": shape["counts"]} for shape in painted]
    encoded = coco.frPyObjects(runs, size.height, size.width)
    for polygon in polygons:
        # pycocotools allocates memory for the whole length of an outline.
        if np.abs(polygon).max() > _MAX_POINT_DISTANCE * max(size):
            raise ParseError("a polygon lies far outside its image")
        encoded += coco.frPyObjects([polygon], size.height, size.width)
    return masks.from_runs(size, coco.merge(encoded)["counts"].decode())


@dataclass
class Drawing:
    """A converter from one file's shapes to boxes, which counts what it changes or leaves out.

    `outlined`, `painted` and `left_out` each return a list of one box or none, to be added to the
    image's objects. The list is empty if the user did not ask for objects. A reader that may leave
    out shapes must yield the result of `diagnostics` at its end.
    """

    options: SourceOptions
    _repairs: Counter[str] = field(default_factory=Counter)
    _objects_left_out: int = 0

    def outlined(self, label: str, *outlines: Outline, relative: bool = False) -> list[Box]:
        """Returns a list with the one box around an object's polygons, or an empty list.

        Polygons with fewer than three points are counted and left out. The list is empty if no
        polygon remains, or if the user did not ask for objects. If masks are wanted, the box has
        the polygons as its mask. `relative` says whether the coordinates are fractions of the
        image's size, rather than pixels. Raises ParseError if a polygon has an odd number of
        values.
        """
        if any(len(outline) % 2 for outline in outlines):
            raise ParseError("a polygon has an odd number of values")
        if not self.options.wants_objects:
            return []
        polygons = [list(outline) for outline in outlines if len(outline) >= MIN_POLYGON_VALUES]
        self._repairs["polygon_left_out"] += len(outlines) - len(polygons)
        if not polygons:
            self._objects_left_out += 1
            return []
        mask = masks.from_polygons(polygons) if "masks" in self.options.include else ""
        box = fields.bounds([value for polygon in polygons for value in polygon])
        return [Box(label, box, relative, mask=mask)]

    def painted(self, label: str, patch: np.ndarray, left: int, top: int, image: Size) -> list[Box]:
        """Returns a list with the one box around an object's pixels, or an empty list.

        The list is empty if the user did not ask for objects. If masks are wanted, the box has the
        pixels as its mask. Raises ParseError if the image is over --max_pixels.

        `patch` is true inside the object. Its top left corner lies at `left` and `top` in an image
        of the size `image`. Any part of the patch outside the image is cut off.
        """
        if image.width * image.height > self.options.max_pixels:
            raise ParseError(f"its image of {image} is over --max_pixels", "Raise --max_pixels.")
        if not self.options.wants_objects:
            return []
        visible_rows = slice(max(0, -top), max(0, image.height - top))
        visible_columns = slice(max(0, -left), max(0, image.width - left))
        visible = patch[visible_rows, visible_columns]

        # Run lengths go down each column of the whole image. They end wherever the value changes.
        padded_columns = np.pad(visible.T, ((0, 0), (1, 1)))
        columns, rows = np.diff(padded_columns).nonzero()
        run_ends = (columns + max(0, left)) * image.height + rows + max(0, top)
        runs = np.diff(run_ends, prepend=0, append=image.width * image.height).tolist()

        mask = masks.from_runs(image, runs)
        stored_mask = mask if "masks" in self.options.include else ""
        return [Box(label, masks.bounds(mask), mask=stored_mask)]

    def left_out(self, kind: str) -> list[Box]:
        """Counts a shape that has no area, such as a line, or is not supported, and returns []."""
        if not self.options.wants_objects:
            return []
        # The kind comes from the user's file and ends up in a key of stats.json.
        is_plain_word = kind.isalpha() and kind.isascii() and len(kind) <= _MAX_KIND_LENGTH
        reported_kind = kind if is_plain_word else "other"
        self._repairs[f"shape_left_out_{reported_kind}"] += 1
        if kind not in _NOT_OBJECTS:
            self._objects_left_out += 1
        return []

    def count_repair(self, repair: str, count: int = 1) -> None:
        """Counts a change that the reader itself made to the annotations."""
        self._repairs[repair] += count

    def diagnostics(self) -> list[Diagnostics]:
        """Returns a list of one `Diagnostics` with all counts, or [] if nothing was counted."""
        # The unary plus drops the counts that are zero.
        repairs = +self._repairs
        if not repairs:
            return []
        diagnostics = Diagnostics(repairs=repairs)
        diagnostics.tally(self.options.input, SHAPE_LEFT_OUT, count=self._objects_left_out)
        return [diagnostics]
