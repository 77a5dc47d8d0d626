"""Computes how a source image is turned upright, cropped, resized and padded for storage."""

import functools
from collections.abc import Callable
from typing import NamedTuple

# The longest side that libjpeg writes.
LONGEST_SIDE = 65_500


class Size(NamedTuple):
    """A width and a height in pixels, which prints as "320x240"."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Rect(NamedTuple):
    """A rectangle, given by the coordinates of its edges."""

    left: float
    top: float
    right: float
    bottom: float


# For each EXIF orientation, the steps that turn the file's pixels upright, in order: whether to
# swap the axes, whether to mirror left to right, and whether to mirror top to bottom.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def oriented_size(size: Size, orientation: int) -> Size:
    """Returns the size with its sides swapped if the EXIF orientation swaps the axes.

    This converts the size of a file's pixels to the upright size, and also back.
    """
    swap, _, _ = ORIENTATIONS[orientation]
    return Size(size.height, size.width) if swap else size


def to_file_axes(rect: Rect, upright: Size, orientation: int) -> Rect:
    """Returns a rectangle of the upright image in the pixels of the image as its file stores it."""
    swap, mirror_x, mirror_y = ORIENTATIONS[orientation]
    left, top, right, bottom = rect
    if mirror_x:
        left = upright.width - rect.right
        right = upright.width - rect.left
    if mirror_y:
        top = upright.height - rect.bottom
        bottom = upright.height - rect.top
    if swap:
        return Rect(top, left, bottom, right)
    return Rect(left, top, right, bottom)


def to_upright(x: float, y: float, orientation: int) -> tuple[float, float]:
    """Returns (x, y) in fractions of the upright image, given fractions of the file's pixels."""
    swap, mirror_x, mirror_y = ORIENTATIONS[orientation]
    if swap:
        x, y = y, x
    if mirror_x:
        x = 1 - x
    if mirror_y:
        y = 1 - y
    return x, y


class Geometry(NamedTuple):
    """The mapping from an upright source image to the stored image.

    The rectangle `crop` is cut out of an image of the size `source`, resized to the size `content`,
    and centred on a canvas of the size `stored`. All four are in pixels.
    """

    source: Size
    crop: Rect
    content: Size
    stored: Size

    @property
    def margin(self) -> tuple[int, int]:
        """Returns the padding to the left of the content and above it, in stored pixels."""
        return (
            (self.stored.width - self.content.width) // 2,
            (self.stored.height - self.content.height) // 2,
        )

    @property
    def scale(self) -> tuple[float, float]:
        """Returns the horizontal and the vertical factor by which the crop is resized."""
        left, top, right, bottom = self.crop
        return self.content.width / (right - left), self.content.height / (bottom - top)

    @property
    def offset(self) -> tuple[float, float]:
        """Returns the x and y offsets for which stored pixel = source pixel * scale + offset."""
        scale_x, scale_y = self.scale
        margin_x, margin_y = self.margin
        return margin_x - self.crop.left * scale_x, margin_y - self.crop.top * scale_y

    @property
    def window(self) -> Rect:
        """Returns the crop in fractions of the source image."""
        left, top, right, bottom = self.crop
        width, height = self.source
        return Rect(left / width, top / height, right / width, bottom / height)

    def to_stored(self) -> Callable[[float, float], tuple[float, float]]:
        """Returns a function that maps a point in the window to the stored image.

        The function takes fractions of the source image, and returns fractions of the stored image.
        """
        left, top, right, bottom = self.window
        margin_x, margin_y = self.margin
        width, height = self.content
        stored_width, stored_height = self.stored
        return lambda x, y: (
            (margin_x + (x - left) / (right - left) * width) / stored_width,
            (margin_y + (y - top) / (bottom - top) * height) / stored_height,
        )


@functools.lru_cache(maxsize=1024)
def fit_geometry(source: Size, target: Size | None, fit: str) -> Geometry:
    """Returns the geometry that fits an upright image to `target`, as `--fit` describes.

    Without a target, the image keeps its size.
    """
    whole = Rect(0, 0, source.width, source.height)
    if target is None:
        return Geometry(source, crop=whole, content=source, stored=source)
    if fit == "stretch":
        return Geometry(source, crop=whole, content=target, stored=target)
    if fit == "crop":
        return Geometry(source, crop=_centre_crop(source, target), content=target, stored=target)

    # The other fits, "pad", "shorter" and "longer", keep the aspect ratio.
    ratios = (target.width / source.width, target.height / source.height)
    scale = max(ratios) if fit == "shorter" else min(ratios)
    content = Size(max(1, round(source.width * scale)), max(1, round(source.height * scale)))
    if max(content) > LONGEST_SIDE:
        # An enlarged thin strip can be longer than JPEG allows, so only its middle is kept.
        content = Size(min(content.width, LONGEST_SIDE), min(content.height, LONGEST_SIDE))
        return Geometry(source, crop=_centre_crop(source, content), content=content, stored=content)
    stored = target if fit == "pad" else content
    return Geometry(source, crop=whole, content=content, stored=stored)


def _centre_crop(source: Size, shape: Size) -> Rect:
    """Returns the largest centred rectangle in `source` that has the aspect ratio of `shape`."""
    width = min(source.width, source.height * shape.width / shape.height)
    height = min(source.height, source.width * shape.height / shape.width)
    left = (source.width - width) / 2
    top = (source.height - height) / 2
    return Rect(left, top, source.width - left, source.height - top)
