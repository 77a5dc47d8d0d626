"""Masks as compact text, which is how a sample carries them."""

import base64
from collections.abc import Sequence

import numpy as np
import orjson

from beam_pipeline.sample import Box
from beam_pipeline.sample.geometry import Size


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


def shape_of(mask: str) -> list | dict:
    if mask[0] in "[{":
        return orjson.loads(mask)
    return [np.frombuffer(base64.b64decode(each), "<u2") / 5 for each in mask.split()]


def from_runs(size: Size, counts: str | list[int]) -> str:
    """COCO's run-length encoding, in either form. Raises ValueError unless it covers the size."""
    runs = runs_of(counts)
    if min(runs, default=0) < 0 or sum(runs) != size.width * size.height:
        raise ValueError(f"its runs do not add up to its size of {size} pixels")
    return orjson.dumps({"size": tuple(size), "counts": counts}).decode()


def runs_of(counts: str | list[int]) -> list[int]:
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


def bounds(mask: str) -> tuple[float, ...]:
    shape = shape_of(mask)
    if isinstance(shape, list):
        points = np.concatenate(shape).reshape(-1, 2)
        return tuple(map(float, (*points.min(axis=0), *points.max(axis=0))))
    runs, height = np.array(runs_of(shape["counts"]), np.int64), shape["size"][1]
    lengths, last = runs[1::2], np.cumsum(runs)[1::2] - 1
    if not lengths.any():
        return 0.0, 0.0, 0.0, 0.0
    # The runs go down the columns. One that goes on in the next touches the top and the bottom.
    first, last = (last - lengths + 1)[lengths > 0], last[lengths > 0]
    wraps = (first // height != last // height).any()
    top, bottom = (0, height) if wraps else ((first % height).min(), (last % height).max() + 1)
    return tuple(map(float, (first[0] // height, top, last[-1] // height + 1, bottom)))


def from_segment(number: int) -> str:
    """The pixels that have this id in the colours of the sample's panoptic PNG."""
    return f"#{number}"


def segment_of(mask: str) -> int | None:
    return int(mask[1:]) if mask.startswith("#") else None


def is_panoptic(objects: Sequence[Box]) -> bool:
    return any(each.mask.startswith("#") for each in objects)
