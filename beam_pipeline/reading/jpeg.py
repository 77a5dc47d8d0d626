"""Decodes no more of a JPEG than a window of it needs."""

import math

import numpy as np
import simplejpeg

# These markers start a frame's header: baseline, extended and progressive.
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN = 0xDA
# The height follows the marker, the segment's length and the precision.
_HEIGHT_OFFSET = 5
# Subsampled colour is interpolated, so a row depends on this many decoded rows below it.
_CONTEXT_ROWS = 2
# A reduced decode leaves at least this factor to the resizer, whose filter is the better one.
_LEAST_RESIZE = 2
# The decoder is told a size and not a factor. Below this width, two factors could give one size.
_LEAST_REDUCED_WIDTH = 32


def reduction(window: list[int], scaled: list[int]) -> int:
    """Returns by which factor to reduce while decoding a window that is resized to `scaled`."""
    shrink = min(window[0] / scaled[0], window[1] / scaled[1])
    for factor in (8, 4, 2):
        if shrink >= factor * _LEAST_RESIZE and window[1] >= factor * _LEAST_REDUCED_WIDTH:
            return factor
    return 1


def decode_top(
    encoded: bytes, stored: list[int], rows: int, colorspace: str, factor: int
) -> np.ndarray:
    """Decodes at least the first `rows` rows of an image of size `stored`, reduced by `factor`.

    The decoder cannot be asked to stop early, so it gets a copy whose header states a smaller
    height. Those rows are exactly what a whole decode gives.
    """
    height, width = stored
    data: bytes | bytearray = encoded
    needed = rows + _CONTEXT_ROWS * factor
    offset = _height_offset(encoded) if needed < height else None
    if offset:
        height = needed
        data = bytearray(encoded)
        data[offset : offset + 2] = height.to_bytes(2, "big")
    return simplejpeg.decode_jpeg(
        data,
        colorspace,
        min_height=math.ceil(height / factor),
        min_width=math.ceil(width / factor),
        # The data that is left over would be an error.
        strict=not offset,
    )


def _height_offset(encoded: bytes) -> int | None:
    """Returns where a valid JPEG states its height, or None if its segments are unusual."""
    offset = 2
    while encoded[offset] == 0xFF:
        marker = encoded[offset + 1]
        if marker in _FRAME_MARKERS:
            return offset + _HEIGHT_OFFSET
        # Fill bytes and the markers that have no length would mislead the walk.
        if not (marker == 0xC4 or _START_OF_SCAN < marker < 0xFF):
            return None
        offset += 2 + (encoded[offset + 2] << 8) + encoded[offset + 3]
    return None
