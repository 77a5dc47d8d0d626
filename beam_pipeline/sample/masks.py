"""Converts object masks to and from the compact text that `Box.mask` holds.

The text is empty if there is no mask. Otherwise it has one of four forms:

- A JSON list of polygons.
- Polygons as Base64 arrays of uint16, in fifths of a pixel, separated by spaces.
- A JSON object with the `size` (width, height) and the `counts` of COCO's run-length encoding.
- "#" and the id of a segment in the sample's panoptic PNG.
"""

import base64
import struct
from collections.abc import Sequence

import numpy as np
import orjson

from beam_pipeline.sample import Box
from beam_pipeline.sample.geometry import Size

# The rasteriser rounds each coordinate to a fifth of a pixel.
_STEPS_PER_PIXEL = 5
# Coordinates below this limit fit in a uint16 when they are counted in those steps.
_PACKED_COORDINATE_LIMIT = 13_000

# In COCO's compressed counts, each character holds five bits of a number and one flag.
_VALUE_BITS = 0b011111
_SIGN_BIT = 0b010000
_CONTINUES_BIT = 0b100000


def from_polygons(polygons: Sequence[Sequence[float]]) -> str:
    """Returns the mask text for polygons, or "" if there are none.

    Each polygon is a flat list x, y, x, y, ... in the same units as the object's box.
    """
    return orjson.dumps(polygons).decode() if polygons else ""


def from_pixel_polygons(polygons: Sequence[Sequence[float]]) -> str:
    """Returns the mask text for polygons in pixels, in under half the bytes of `from_polygons`.

    Coordinates are rounded to a fifth of a pixel. The mask stays the same, because the rasteriser
    starts with that rounding. If a coordinate is negative or too large, the JSON form is returned.
    """
    packed = []
    for polygon in polygons:
        # For short lists, these calls are several times faster than `np.array`, `min` and `max`.
        points = np.frombuffer(struct.pack(f"{len(polygon)}d", *polygon))
        lowest = points[points.argmin()]
        highest = points[points.argmax()]
        if not (lowest >= 0 and highest < _PACKED_COORDINATE_LIMIT):
            return from_polygons(polygons)
        steps = (points * _STEPS_PER_PIXEL + 0.5).astype("<u2")
        packed.append(base64.b64encode(steps.tobytes()))
    return b" ".join(packed).decode()


def parse_mask(mask: str) -> list | dict:
    """Returns mask text parsed into a list of polygons, or into a dict with `size` and `counts`.

    The text must not be empty, and must not name a panoptic segment.
    """
    if mask[0] in "[{":
        return orjson.loads(mask)
    return [
        np.frombuffer(base64.b64decode(polygon), "<u2") / _STEPS_PER_PIXEL
        for polygon in mask.split()
    ]


def from_runs(size: Size, counts: str | list[int]) -> str:
    """Returns the mask text for COCO's run-length encoding, given as a list or a compressed string.

    Raises ValueError unless the runs cover exactly `size`.
    """
    runs = decode_runs(counts)
    if min(runs, default=0) < 0 or sum(runs) != size.width * size.height:
        raise ValueError(f"its runs do not add up to its size of {size} pixels")
    return orjson.dumps({"size": tuple(size), "counts": counts}).decode()


def decode_runs(counts: str | list[int]) -> list[int]:
    """Returns the run lengths in COCO's `counts`, decoding them if they are a compressed string.

    Raises ValueError for an invalid character. pycocotools is not used for this, because it trusts
    the string and reads past the end of a damaged one.
    """
    if not isinstance(counts, str):
        return counts
    runs: list[int] = []
    value = 0
    shift = 0
    for char in counts:
        code = ord(char) - ord("0")
        if not 0 <= code < 64 or shift > 60:
            raise ValueError(f"its counts have an unexpected {char!r}")
        value |= (code & _VALUE_BITS) << shift
        shift += 5
        if code & _CONTINUES_BIT:
            continue
        if code & _SIGN_BIT:
            value -= 1 << shift
        # From the fourth run on, the number is the difference from the run two positions earlier.
        if len(runs) > 2:
            value += runs[-2]
        runs.append(value)
        value = 0
        shift = 0
    return runs


def bounds(mask: str) -> tuple[float, ...]:
    """Returns the left, top, right and bottom of a mask's bounding box.

    They are all 0 for a run-length mask that covers no pixel.
    """
    shape = parse_mask(mask)
    if isinstance(shape, list):
        points = np.concatenate(shape).reshape(-1, 2)
        return tuple(map(float, (*points.min(axis=0), *points.max(axis=0))))

    # Runs alternate between background and object, and go down one column after another.
    runs = np.array(decode_runs(shape["counts"]), np.int64)
    height = shape["size"][1]
    lengths = runs[1::2]
    ends = np.cumsum(runs)[1::2]
    if not lengths.any():
        return 0.0, 0.0, 0.0, 0.0
    first_pixels = (ends - lengths)[lengths > 0]
    last_pixels = (ends - 1)[lengths > 0]
    first_columns = first_pixels // height
    last_columns = last_pixels // height
    if (first_columns != last_columns).any():
        # A run that continues in the next column touches both the bottom and the top.
        top = 0
        bottom = height
    else:
        top = (first_pixels % height).min()
        bottom = (last_pixels % height).max() + 1
    return tuple(map(float, (first_columns[0], top, last_columns[-1] + 1, bottom)))


def from_segment(number: int) -> str:
    """Returns the mask text for the pixels whose colour encodes this id in the panoptic PNG."""
    return f"#{number}"


def segment_of(mask: str) -> int | None:
    """Returns the panoptic segment id in mask text, or None if the text has another form."""
    return int(mask[1:]) if mask.startswith("#") else None


def is_panoptic(objects: Sequence[Box]) -> bool:
    """Returns whether any object's mask is a segment of a panoptic PNG."""
    return "#" in [box.mask[0] for box in objects if box.mask]
