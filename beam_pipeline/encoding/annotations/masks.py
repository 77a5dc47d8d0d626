"""Rasterises object masks, and crops, resizes and pads any mask to match its stored image."""

import io

import numpy as np
from PIL import Image

from beam_pipeline.sample import RejectedError, masks
from beam_pipeline.sample.frames import Frame
from beam_pipeline.sample.geometry import ORIENTATIONS, Geometry, Size

# The rasteriser takes 80 bytes for each pixel of outline.
_MAX_OUTLINE_LENGTH = 2_000_000
# A mask of more pixels than this stays run-length encoded.
_MAX_UNPACKED_PIXELS = 16_000_000


class _RunLengthMask:
    """A mask that is too large to unpack, and that looks up only the pixels that are asked for.

    As in COCO, the runs go down the columns, and alternate between 0 and 1.
    """

    def __init__(self, runs: list[int], size: Size) -> None:
        self._run_ends = np.cumsum(runs)
        self.shape = (size.height, size.width)

    def take(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns the values where the given rows cross the given columns."""
        offsets = columns * self.shape[0] + rows[:, None]
        return np.searchsorted(self._run_ends, offsets, "right") % 2


def draw(mask: str, frame: Frame, relative: bool) -> np.ndarray | _RunLengthMask:
    """Returns an object's mask as 0 and 1 over the whole image, in the frame's orientation.

    `relative` says whether polygons are in fractions of the frame, rather than in pixels.
    """
    shape = masks.parse_mask(mask)
    if isinstance(shape, list):
        shape = _polygons_to_run_lengths(shape, frame.size, relative)
    runs = masks.decode_runs(shape["counts"])
    size = Size(*shape["size"])
    if size.width * size.height > _MAX_UNPACKED_PIXELS:
        return _RunLengthMask(runs, size)
    run_values = (np.arange(len(runs)) % 2).astype(np.uint8)
    return np.repeat(run_values, runs).reshape(size).T


def _polygons_to_run_lengths(polygons: list[list[float]], size: Size, relative: bool) -> dict:
    """Returns the union of the polygons as one mask in COCO's compressed run-length format.

    With `relative`, the coordinates are fractions of `size`. Raises RejectedError if the outlines
    are too long to draw.
    """
    from pycocotools import mask as coco

    sides = np.array(size, float)
    scale = sides if relative else 1
    # The rasteriser walks each edge to its end, however far outside the image that is.
    outlines = [
        np.clip(np.reshape(polygon, (-1, 2)) * scale, -sides, 2 * sides) for polygon in polygons
    ]
    length = sum(np.abs(np.diff(outline, axis=0)).sum() for outline in outlines)
    if length > _MAX_OUTLINE_LENGTH:
        raise RejectedError("bad_mask", f"an outline is over {_MAX_OUTLINE_LENGTH:,} pixels long")
    coordinates = [outline.ravel().tolist() for outline in outlines]
    parts = coco.frPyObjects(coordinates, size.height, size.width)
    return {"size": size, "counts": coco.merge(parts)["counts"].decode()}


def fit_to_image(
    mask: np.ndarray | _RunLengthMask, orientation: int, geometry: Geometry, fill: int = 0
) -> np.ndarray:
    """Returns the mask turned upright, cropped, resized and padded, as its stored image is.

    Each stored pixel gets the value under its centre, and the padding gets `fill`. The mask may
    have any resolution.
    """
    swap, mirror_x, mirror_y = ORIENTATIONS[orientation]
    height, width = mask.shape[::-1] if swap else mask.shape
    crop = geometry.crop
    content = geometry.content
    rows = _nearest_indices(crop.top, crop.bottom, geometry.source.height, content.height, height)
    columns = _nearest_indices(crop.left, crop.right, geometry.source.width, content.width, width)
    if mirror_y:
        rows = height - 1 - rows
    if mirror_x:
        columns = width - 1 - columns
    if swap:
        rows, columns = columns, rows
    values = (
        mask.take(rows, columns) if isinstance(mask, _RunLengthMask) else mask[rows][:, columns]
    )
    if swap:
        values = values.T
    canvas = np.full((geometry.stored.height, geometry.stored.width), fill, np.uint8)
    left, top = geometry.margin
    canvas[top : top + content.height, left : left + content.width] = values
    return canvas


def _nearest_indices(
    start: float, end: float, image_side: int, count: int, mask_side: int
) -> np.ndarray:
    """Returns the mask's index under each of `count` pixels that span the crop, along one axis."""
    centres = start + (np.arange(count) + 0.5) * (end - start) / count
    return np.minimum((centres * mask_side / image_side).astype(int), mask_side - 1)


def as_png(mask: np.ndarray) -> bytes:
    """Encodes a mask as an 8-bit grey PNG."""
    buffer = io.BytesIO()
    Image.fromarray(mask).save(buffer, "PNG")
    return buffer.getvalue()
