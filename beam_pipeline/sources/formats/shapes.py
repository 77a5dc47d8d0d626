"""What labelling tools draw, as the boxes and masks that a record holds."""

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
# In multiples of the image's longer side.
_FARTHEST_POINT = 4
# The annotator meant these to be no objects.
_NO_OBJECTS = ("ignored", "empty")
# x, y, x, y, ...
Outline = Sequence[float]


def rectangle(left: float, top: float, right: float, bottom: float) -> Outline:
    return left, top, right, top, right, bottom, left, bottom


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> Outline:
    angles = np.linspace(0, 2 * math.pi, _POINTS_OF_AN_ELLIPSE, endpoint=False)
    points = np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1)
    return points.ravel().tolist()


def turned(outline: Outline, degrees: float, pivot: Sequence[float] | None = None) -> Outline:
    """Clockwise as it is seen, about its centre unless a pivot is given."""
    if not degrees:
        return outline
    points = np.reshape(outline, (-1, 2))
    centre, angle = points.mean(axis=0) if pivot is None else pivot, math.radians(degrees)
    rotation = [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
    return ((points - centre) @ rotation + centre).ravel().tolist()


def union(parts: list[str]) -> str:
    """Returns the mask that covers these masks of one image, be they polygons or painted."""
    decoded = [masks.shape_of(part) for part in parts]
    polygons = [polygon for each in decoded if isinstance(each, list) for polygon in each]
    painted = [each for each in decoded if isinstance(each, dict)]
    if not painted:
        return masks.from_polygons(polygons)

    from pycocotools import mask as coco

    size = Size(*painted[0]["size"])
    runs = [{"size": [size.height, size.width], "counts": each["counts"]} for each in painted]
    encoded = coco.frPyObjects(runs, size.height, size.width)
    for polygon in polygons:
        # pycocotools allocates memory for the whole length of an outline.
        if np.abs(polygon).max() > _FARTHEST_POINT * max(size):
            raise ParseError("a polygon lies far outside its image")
        encoded += coco.frPyObjects([polygon], size.height, size.width)
    return masks.from_runs(size, coco.merge(encoded)["counts"].decode())


@dataclass
class Drawing:
    """Makes boxes, and counts what it changes or leaves out. Each method gives one box or none."""

    options: SourceOptions
    _repairs: Counter[str] = field(default_factory=Counter)
    _objects_left_out: int = 0

    def outlined(self, label: str, *outlines: Outline, relative: bool = False) -> list[Box]:
        """One object, of one or several parts."""
        if any(len(each) % 2 for each in outlines):
            raise ParseError("a polygon has an odd number of values")
        if not self.options.wants_objects:
            return []
        kept = [list(each) for each in outlines if len(each) >= 6]
        self._repairs["polygon_left_out"] += len(outlines) - len(kept)
        if not kept:
            self._objects_left_out += 1
            return []
        mask = masks.from_polygons(kept) if "masks" in self.options.include else ""
        box = fields.bounds([value for each in kept for value in each])
        return [Box(label, box, relative, mask=mask)]

    def painted(self, label: str, patch: np.ndarray, left: int, top: int, image: Size) -> list[Box]:
        """`patch` is true inside the object, and has its corner at that pixel of the image."""
        if image.width * image.height > self.options.max_pixels:
            raise ParseError(f"its image of {image} is over --max_pixels", "Raise that.")
        if not self.options.wants_objects:
            return []
        inside = patch[max(0, -top) : max(0, image.height - top)]
        inside = inside[:, max(0, -left) : max(0, image.width - left)]
        columns, rows = np.diff(np.pad(inside.T, ((0, 0), (1, 1)))).nonzero()
        edges = (columns + max(0, left)) * image.height + rows + max(0, top)
        runs = np.diff(edges, prepend=0, append=image.width * image.height).tolist()
        mask = masks.from_runs(image, runs)
        return [Box(label, masks.bounds(mask), mask=mask * ("masks" in self.options.include))]

    def left_out(self, kind: str) -> list[Box]:
        """For a shape with no area, such as a line, or one that is not read."""
        known = kind.isalpha() and kind.isascii() and len(kind) < 20
        self._repairs[f"shape_left_out_{kind if known else 'other'}"] += self.options.wants_objects
        if self.options.wants_objects and kind not in _NO_OBJECTS:
            self._objects_left_out += 1
        return []

    def note(self, repair: str, count: int = 1) -> None:
        self._repairs[repair] += count

    def scan_result(self) -> list[Diagnostics]:
        if not +self._repairs:
            return []
        found = Diagnostics(repairs=+self._repairs)
        found.tally(self.options.input, SHAPE_LEFT_OUT, count=self._objects_left_out)
        return [found]
