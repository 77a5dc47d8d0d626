"""A mask as pixels: drawn, placed as the stored image is, and saved."""

import io

import numpy as np
from PIL import Image

from beam_pipeline.sample import RejectedError, geometry, masks
from beam_pipeline.sample.frames import Frame
from beam_pipeline.sample.geometry import Geometry, Size

# The rasteriser takes 80 bytes for each pixel of outline.
_LONGEST_OUTLINE = 2_000_000
_MOST_UNPACKED = 16_000_000


class _Runs:
    """Stands in for a mask that is too large to unpack, and looks up only the pixels asked for."""

    def __init__(self, runs: list[int], size: Size) -> None:
        self._ends, self.shape = np.cumsum(runs), (size.height, size.width)

    def take(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        places = columns * self.shape[0] + rows[:, None]
        return np.searchsorted(self._ends, places, "right") % 2


def draw(mask: str, frame: Frame, relative: bool) -> np.ndarray | _Runs:
    """0 and 1 over the whole image, in the frame's orientation."""
    shape = masks.shape_of(mask)
    if isinstance(shape, list):
        shape = _outlined(shape, frame.size, relative)
    runs, size = masks.runs_of(shape["counts"]), Size(*shape["size"])
    if size.width * size.height > _MOST_UNPACKED:
        return _Runs(runs, size)
    return np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs).reshape(size).T


def _outlined(polygons: list[list[float]], size: Size, relative: bool) -> dict:
    from pycocotools import mask as coco

    sides = np.array(size, float)
    # The rasteriser walks each edge to its end, however far outside the image that is.
    points = [
        np.clip(np.reshape(polygon, (-1, 2)) * (sides if relative else 1), -sides, 2 * sides)
        for polygon in polygons
    ]
    if sum(np.abs(np.diff(each, axis=0)).sum() for each in points) > _LONGEST_OUTLINE:
        raise RejectedError("bad_mask", f"an outline is over {_LONGEST_OUTLINE:,} pixels long")
    parts = coco.frPyObjects([each.ravel().tolist() for each in points], size.height, size.width)
    return {"size": size, "counts": coco.merge(parts)["counts"].decode()}


def place(mask: np.ndarray | _Runs, orientation: int, where: Geometry, fill: int = 0) -> np.ndarray:
    """Gives each stored pixel the value under its centre. The mask may have any resolution."""
    swap, mirror_x, mirror_y = geometry.ORIENTATIONS[orientation]
    height, width = mask.shape[::-1] if swap else mask.shape
    crop, source, content = where.crop, where.source, where.content
    rows = _nearest(crop.top, crop.bottom, source.height, content.height, height)
    columns = _nearest(crop.left, crop.right, source.width, content.width, width)
    axes = height - 1 - rows if mirror_y else rows, width - 1 - columns if mirror_x else columns
    down, across = axes[::-1] if swap else axes
    taken = mask.take(down, across) if isinstance(mask, _Runs) else mask[down][:, across]
    canvas = np.full((where.stored.height, where.stored.width), fill, np.uint8)
    left, top = where.margin
    canvas[top : top + content.height, left : left + content.width] = taken.T if swap else taken
    return canvas


def _nearest(start: float, end: float, side: int, count: int, resolution: int) -> np.ndarray:
    centres = start + (np.arange(count) + 0.5) * (end - start) / count
    return np.minimum((centres * resolution / side).astype(int), resolution - 1)


def as_png(mask: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(mask).save(buffer, "PNG")
    return buffer.getvalue()
