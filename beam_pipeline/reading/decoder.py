"""Decodes an image to a static size, and moves its boxes, masks and keypoints with it.

TensorFlow traces this code too, so an `if` may test options and shapes, but never array values.
"""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.reading.arrays import Array, Arrays, Example
from beam_pipeline.reading.fields import FILLERS
from beam_pipeline.sample.geometry import Size

# A random crop keeps at least this share of each side.
_SMALLEST_CROP = 0.75
# The weights of red, green and blue in a grey value.
_LUMA = [0.2989, 0.587, 0.114]
# A keypoint on the image's edge still counts as inside, despite rounding errors.
_EDGE_TOLERANCE = 1e-6


class Placement(NamedTuple):
    """A window of the stored image, and where that window lands in the output image.

    Each field is a (y, x) pair. All but `scale` and `shift` are whole numbers of pixels.
    """

    # The size of the stored image.
    stored: Array
    # The window's top left corner in the stored image.
    corner: Array
    # The window's size in the stored image.
    window: Array
    # The window's size after resizing.
    scaled: Array
    # The padding above and to the left of the resized window.
    margin: Array
    # A point of the stored image lands at `point * scale + shift`.
    scale: Array
    shift: Array


def crop_window(image: Array, placement: Placement) -> Array:
    """Returns the placement's window of a stored image."""
    start = placement.corner
    end = placement.corner + placement.window
    return image[start[0] : end[0], start[1] : end[1]]


@dataclass(frozen=True)
class ImageDecoder(abc.ABC):
    """A function that decodes an example's image and masks, and fits them to the output size.

    This class does the geometry. A subclass for each array library does the work on pixels.
    """

    xp: ClassVar[Arrays]
    stats: Stats
    # The size of all stored images, or None if they differ.
    stored: Size | None
    # The output size. None leaves each image at its stored size.
    size: Size | None
    channels: int
    fit: str
    random_crop: bool
    max_objects: int

    @abc.abstractmethod
    def decode(self, encoded: Array) -> Array:
        """Decodes a whole image to uint8 [height, width, stored channels]."""

    @abc.abstractmethod
    def decode_window(self, encoded: Array, draws: Array) -> tuple[Array, Placement]:
        """Returns the pixels of the window that `place` chooses, and that placement."""

    @abc.abstractmethod
    def resize(self, image: Array, placement: Placement) -> Array:
        """Returns a decoded window resized to the placement's `scaled` size."""

    @abc.abstractmethod
    def finalize_image(self, image: Array) -> Array:
        """Returns the image in its final form, which for TensorFlow means with a static shape."""

    @abc.abstractmethod
    def masks(self, encoded: Array, placement: Placement | None, sides: Any, filler: int) -> Array:
        """Decodes PNG masks to uint8 [count, *sides].

        With a placement, each mask is cropped and resized like the image, and padded with `filler`.
        """

    @property
    def sides(self) -> list[int]:
        """Returns the output size as [height, width]."""
        assert self.size
        return [self.size.height, self.size.width]

    def __call__(self, example: Example, draws: Array) -> Example:
        """Returns a decoded copy of a parsed example.

        `draws` holds three random numbers from 0 to 1, which only a random crop uses.
        """
        xp = self.xp
        example = dict(example)
        if self.stored == self.size and not self.random_crop:
            image = self.decode(example["image"])
            placement = None
        else:
            image, placement = self.decode_window(example["image"], draws)
            image = self.resize(image, placement)
            image = self.add_margins(image, placement, 0)
            example |= self._moved_annotations(example, placement)
        image = self.finalize_image(image)
        example["image"] = self._convert_channels(image)
        sides = list(image.shape[:2])
        if "masks" in example:
            masks = self.masks(example["masks"], placement, sides, 0)
            example["masks"] = xp.pad_first_axis(masks, self.max_objects)
        if "class_mask" in example:
            no_class = FILLERS["class_mask"]
            masks = self.masks(example["class_mask"], placement, sides, no_class)
            # An image without a class mask gets one in which no pixel has a class.
            example["class_mask"] = xp.pad_first_axis(masks, 1, no_class)[0]
        return example

    def place(self, stored: Array, draws: Array) -> Placement:
        """Returns which window to keep of an image of size `stored`, and where that window lands.

        For a random crop, the three `draws` choose the window's size, its y and its x. Otherwise
        the window is centred.
        """
        xp = self.xp
        target = xp.floats(self.sides)
        window = xp.floats(stored)
        position = xp.floats([0.5, 0.5])
        if self.fit == "crop":
            # This is the largest window that has the target's aspect ratio.
            window = target * xp.reduce_min(window / target)
        if self.random_crop:
            window = window * (_SMALLEST_CROP + (1 - _SMALLEST_CROP) * draws[:1])
            position = draws[1:]
        window = xp.minimum(self._whole_pixels(window), stored)

        slack = stored - window
        # The cast rounds down, so adding almost 1 lets the window reach the far edge too.
        corner = xp.cast(position * (xp.floats(slack) + 0.99), "int32")
        corner = xp.minimum(slack, corner)

        sides = xp.cast(self.sides, "int32")
        scaled = sides
        if self.fit == "pad":
            factor = xp.reduce_min(target / xp.floats(window))
            scaled = self._whole_pixels(xp.floats(window) * factor)
        margin = (sides - scaled) // 2
        scale = xp.floats(scaled) / xp.floats(window)
        shift = xp.floats(margin) - xp.floats(corner) * scale
        return Placement(
            stored=stored,
            corner=corner,
            window=window,
            scaled=scaled,
            margin=margin,
            scale=scale,
            shift=shift,
        )

    def _whole_pixels(self, lengths: Array) -> Array:
        """Returns the lengths rounded to int32 values of at least 1."""
        return self.xp.maximum(1, self.xp.cast(self.xp.round(lengths), "int32"))

    def add_margins(self, image: Array, placement: Placement, filler: int) -> Array:
        """Returns a resized window padded with `filler` up to the output size.

        If the fit is not "pad", the window is returned unchanged.
        """
        if self.fit != "pad":
            return image
        xp = self.xp
        before = placement.margin
        after = self.sides - placement.scaled - placement.margin
        widths = xp.stack([before, after], axis=1)
        # The channel axis gets no padding.
        widths = xp.concat([widths, [[0, 0]]], axis=0)
        return xp.pad(image, widths, filler)

    def _moved_annotations(self, example: Example, placement: Placement) -> Example:
        """Returns the fields that depend on the placement, in the output image's coordinates.

        Boxes and keypoints that the window loses become zeros, like padding.
        """
        xp = self.xp
        moved = {}
        target = xp.floats(self.sides)
        # Boxes and keypoints are fractions of the image's size, so these two are as well.
        scale = xp.floats(placement.stored) * placement.scale / target
        shift = placement.shift / target
        if "boxes" in example:
            top_left = xp.floats(placement.margin) / target
            bottom_right = xp.floats(placement.margin + placement.scaled) / target
            corners = xp.reshape(example["boxes"], [-1, 2, 2]) * scale + shift
            corners = xp.clip_by_value(corners, top_left, bottom_right)
            is_visible = xp.reduce_all(corners[:, 1] > corners[:, 0], axis=1)
            moved["boxes"] = xp.where(is_visible[:, None], xp.reshape(corners, [-1, 4]), 0.0)
            if "box_labels" in example:
                no_label = FILLERS["box_labels"]
                moved["box_labels"] = xp.where(is_visible, example["box_labels"], no_label)
        if "keypoints" in example:
            points = example["keypoints"][..., :2] * scale + shift
            visibility = example["keypoints"][..., 2:]
            from_centre = xp.abs(points - 0.5)
            is_inside = xp.reduce_all(from_centre <= 0.5 + _EDGE_TOLERANCE, axis=-1, keepdims=True)
            points = xp.concat([points, visibility], axis=-1)
            moved["keypoints"] = xp.where(is_inside & (visibility > 0), points, 0.0)
        if "area" in example:
            moved["area"] = example["area"] * xp.reduce_prod(placement.scale)
        # These two fields are (x, y) pairs, so the placement's pairs are reversed.
        if "scale" in example:
            moved["scale"] = example["scale"] * placement.scale[::-1]
        if "offset" in example:
            moved["offset"] = example["offset"] * placement.scale[::-1] + placement.shift[::-1]
        return moved

    def _convert_channels(self, image: Array) -> Array:
        """Returns the image converted to the requested number of channels, by way of RGB."""
        xp = self.xp
        stored_channels = image.shape[-1]
        if stored_channels == self.channels:
            return image
        if stored_channels == 1:
            image = xp.concat([image] * 3, axis=-1)
        elif stored_channels == 4:
            # The background is white, as it is by default in a conversion.
            alpha = xp.floats(image[..., 3:]) / 255
            image = xp.cast(xp.floats(image[..., :3]) * alpha + 255 * (1 - alpha) + 0.5, "uint8")
        if self.channels == 4:
            return xp.pad(image, [[0, 0], [0, 0], [0, 1]], 255)
        if self.channels == 1:
            grey = sum(
                xp.floats(image[..., channel : channel + 1]) * weight
                for channel, weight in enumerate(_LUMA)
            )
            return xp.cast(grey + 0.5, "uint8")
        return image
