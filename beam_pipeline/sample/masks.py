"""Masks: as compact text while Beam carries them, and as pixels for one moment in rendering."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import orjson
from PIL import Image

from beam_pipeline.sample import RejectedError, geometry
from beam_pipeline.sample.frames import Frame
from beam_pipeline.sample.geometry import Geometry, Size

# The rasteriser takes 80 bytes for each pixel of outline.
_LONGEST_OUTLINE = 2_000_000


def from_polygons(polygons: Sequence[Sequence[float]]) -> str:
    """Each polygon is x, y, x, y, ... in the units of the object's box."""
    return orjson.dumps(polygons).decode() if polygons else ""


def from_pixel_polygons(polygons: Sequence[Sequence[float]]) -> str:
    """The same mask as `from_polygons` gives, in under half the bytes.

    The rasteriser starts by rounding each value to a fifth of a pixel, so nothing finer is kept.
    """
    if not polygons or not all(min(each) >= 0 and max(each) < 13_000 for each in polygons):
        return from_polygons(polygons)
    fifths = ((np.array(each, float) * 5 + 0.5).astype("<u2").tobytes() for each in polygons)
    return b" ".join(map(base64.b64encode, fifths)).decode()


def _shape(mask: str) -> list | dict:
    if mask[0] in "[{":
        return orjson.loads(mask)
    return [np.frombuffer(base64.b64decode(each), "<u2") / 5 for each in mask.split()]


def from_runs(size: Size, counts: str | list[int]) -> str:
    """COCO's run-length encoding, in either form. Raises ValueError unless it covers the size."""
    runs = _runs(counts)
    if min(runs, default=0) < 0 or sum(runs) != size.width * size.height:
        raise ValueError(f"its runs do not add up to its size of {size} pixels")
    return orjson.dumps({"size": tuple(size), "counts": counts}).decode()


def _runs(counts: str | list[int]) -> list[int]:
    """pycocotools trusts these strings, and reads past the end of a damaged one."""
    if not isinstance(counts, str):
        return counts
    runs: list[int] = []
    value = shift = 0
    for char in counts:
        code = ord(char) - ord("0")
        if not 0 <= code < 64 or shift > 60:
            raise ValueError(f"{char!r} cannot stand there in its counts")
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            signed = value - (1 << shift) if code & 16 else value
            runs.append(signed + runs[-2] if len(runs) > 2 else signed)
            value = shift = 0
    return runs


def draw(mask: str, frame: Frame, relative: bool) -> np.ndarray:
    """0 and 1 over the whole image, in the frame's orientation."""
    shape = _shape(mask)
    if isinstance(shape, list):
        shape = _outlined(shape, frame.size, relative)
    return _unpacked(shape)


def bounds(mask: str) -> tuple[float, ...]:
    shape = _shape(mask)
    if isinstance(shape, list):
        points = np.concatenate(shape).reshape(-1, 2)
        return tuple(map(float, (*points.min(axis=0), *points.max(axis=0))))
    return tuple(map(float, Image.fromarray(_unpacked(shape)).getbbox() or (0, 0, 0, 0)))


def _unpacked(shape: dict) -> np.ndarray:
    runs = _runs(shape["counts"])
    values = (np.arange(len(runs)) % 2).astype(np.uint8)
    return np.repeat(values, runs).reshape(shape["size"]).T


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


def place(mask: np.ndarray, orientation: int, where: Geometry, fill: int = 0) -> np.ndarray:
    """Gives each stored pixel the value under its centre. The mask may have any resolution."""
    swap, mirror_x, mirror_y = geometry.ORIENTATIONS[orientation]
    upright = (mask.T if swap else mask)[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
    crop, source, content = where.crop, where.source, where.content
    rows = _nearest(crop.top, crop.bottom, source.height, content.height, upright.shape[0])
    columns = _nearest(crop.left, crop.right, source.width, content.width, upright.shape[1])
    canvas = np.full((where.stored.height, where.stored.width), fill, np.uint8)
    left, top = where.margin
    canvas[top : top + content.height, left : left + content.width] = upright[rows][:, columns]
    return canvas


def _nearest(start: float, end: float, side: int, count: int, resolution: int) -> np.ndarray:
    centres = start + (np.arange(count) + 0.5) * (end - start) / count
    return np.minimum((centres * resolution / side).astype(int), resolution - 1)


def as_png(mask: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(mask).save(buffer, "PNG")
    return buffer.getvalue()
