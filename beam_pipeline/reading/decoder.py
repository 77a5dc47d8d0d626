"""Decodes an image to a static size, and moves its boxes, masks and keypoints with it."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.reading.arrays import Array, Arrays, Example
from beam_pipeline.reading.fields import FILLERS
from beam_pipeline.sample.geometry import Size

# A random crop keeps at least this share of each side.
_LEAST_CROP = 0.75
_LUMA = [0.2989, 0.587, 0.114]


class Placement(NamedTuple):
    """A window of the stored image, and where it lands. Each is (y, x), and five are pixels."""

    stored: Array
    corner: Array
    window: Array
    scaled: Array
    margin: Array
    scale: Array
    shift: Array


def cut(image: Array, where: Placement) -> Array:
    start, end = where.corner, where.corner + where.window
    return image[start[0] : end[0], start[1] : end[1]]


@dataclass(frozen=True)
class ImageDecoder(abc.ABC):
    """The geometry. A subclass for each library does the work on pixels."""

    xp: ClassVar[Arrays]
    stats: Stats
    stored: Size | None
    # None leaves each image at its own.
    size: Size | None
    channels: int
    fit: str
    random_crop: bool
    max_objects: int

    @abc.abstractmethod
    def decode(self, encoded: Array) -> Array: ...

    @abc.abstractmethod
    def decode_window(self, encoded: Array, draws: Array) -> tuple[Array, Placement]: ...

    @abc.abstractmethod
    def resize(self, image: Array, where: Placement) -> Array: ...

    @abc.abstractmethod
    def with_sides(self, image: Array) -> Array:
        """Makes its shape static."""

    @abc.abstractmethod
    def masks(self, encoded: Array, where: Placement | None, sides: Any, filler: int) -> Array: ...

    @property
    def sides(self) -> list[int]:
        assert self.size
        return [self.size.height, self.size.width]

    def __call__(self, example: Example, draws: Array) -> Example:
        """`draws` are three numbers from 0 to 1."""
        xp, example = self.xp, dict(example)
        if self.stored == self.size and not self.random_crop:
            image, where = self.decode(example["image"]), None
        else:
            image, where = self.decode_window(example["image"], draws)
            image = self.framed(self.resize(image, where), where, 0)
            example |= self._moved(example, where)
        image = self.with_sides(image)
        example["image"], sides = self._with_channels(image), list(image.shape[:2])
        if "masks" in example:
            masks = self.masks(example["masks"], where, sides, 0)
            example["masks"] = xp.fill_up(masks, self.max_objects)
        if "class_mask" in example:
            masks = self.masks(example["class_mask"], where, sides, FILLERS["class_mask"])
            example["class_mask"] = xp.fill_up(masks, 1, FILLERS["class_mask"])[0]
        return example

    def place(self, stored: Array, draws: Array) -> Placement:
        xp = self.xp
        target, window, position = xp.floats(self.sides), xp.floats(stored), xp.floats([0.5, 0.5])
        if self.fit == "crop":
            window = target * xp.reduce_min(window / target)
        if self.random_crop:
            window, position = window * (_LEAST_CROP + (1 - _LEAST_CROP) * draws[:1]), draws[1:]
        window = xp.minimum(self._pixels(window), stored)
        room, sides = stored - window, xp.cast(self.sides, "int32")
        corner = xp.minimum(room, xp.cast(position * (xp.floats(room) + 0.99), "int32"))
        scaled = sides
        if self.fit == "pad":
            scaled = self._pixels(xp.floats(window) * xp.reduce_min(target / xp.floats(window)))
        margin, scale = (sides - scaled) // 2, xp.floats(scaled) / xp.floats(window)
        shift = xp.floats(margin) - xp.floats(corner) * scale
        return Placement(stored, corner, window, scaled, margin, scale, shift)

    def _pixels(self, values: Array) -> Array:
        return self.xp.maximum(1, self.xp.cast(self.xp.round(values), "int32"))

    def framed(self, image: Array, where: Placement, filler: int) -> Array:
        if self.fit != "pad":
            return image
        widths = self.xp.stack([where.margin, self.sides - where.scaled - where.margin], axis=1)
        return self.xp.pad(image, self.xp.concat([widths, [[0, 0]]], axis=0), filler)

    def _moved(self, example: Example, where: Placement) -> Example:
        xp, moved = self.xp, {}
        target = xp.floats(self.sides)
        # In shares of the image, as boxes and keypoints are.
        scale, shift = xp.floats(where.stored) * where.scale / target, where.shift / target
        if "boxes" in example:
            low, high = (
                xp.floats(at) / target for at in (where.margin, where.margin + where.scaled)
            )
            corners = xp.reshape(example["boxes"], [-1, 2, 2]) * scale + shift
            corners = xp.clip_by_value(corners, low, high)
            seen = xp.reduce_all(corners[:, 1] > corners[:, 0], axis=1)
            moved["boxes"] = xp.where(seen[:, None], xp.reshape(corners, [-1, 4]), 0.0)
            if "box_labels" in example:
                moved["box_labels"] = xp.where(seen, example["box_labels"], FILLERS["box_labels"])
        if "keypoints" in example:
            points = example["keypoints"][..., :2] * scale + shift
            visibility = example["keypoints"][..., 2:]
            inside = xp.reduce_all(xp.abs(points - 0.5) <= 0.5 + 1e-6, axis=-1, keepdims=True)
            points = xp.concat([points, visibility], axis=-1)
            moved["keypoints"] = xp.where(inside & (visibility > 0), points, 0.0)
        if "area" in example:
            moved["area"] = example["area"] * xp.reduce_prod(where.scale)
        if "scale" in example:
            moved["scale"] = example["scale"] * where.scale[::-1]
        if "offset" in example:
            moved["offset"] = example["offset"] * where.scale[::-1] + where.shift[::-1]
        return moved

    def _with_channels(self, image: Array) -> Array:
        xp, held = self.xp, image.shape[-1]
        if held == self.channels:
            return image
        if held == 1:
            image = xp.concat([image] * 3, axis=-1)
        elif held == 4:
            # On white, as the converter flattens by default.
            alpha = xp.floats(image[..., 3:]) / 255
            image = xp.cast(xp.floats(image[..., :3]) * alpha + 255 * (1 - alpha) + 0.5, "uint8")
        if self.channels == 4:
            return xp.pad(image, [[0, 0], [0, 0], [0, 1]], 255)
        if self.channels == 1:
            grey = sum(xp.floats(image[..., n : n + 1]) * share for n, share in enumerate(_LUMA))
            return xp.cast(grey + 0.5, "uint8")
        return image
