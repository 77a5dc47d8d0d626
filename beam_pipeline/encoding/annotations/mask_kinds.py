"""Tells black and white masks from masks of class ids.

In a mask of class ids, 255 marks pixels to ignore. In a black and white mask it is the object.
One mask cannot show which is meant, since a mask of ids may hold nothing but 0 and 255. So each
mask gets a kind, and the kinds of many masks decide.
"""

import numpy as np
from PIL import Image

# The section of `WriteStats` that counts the kinds.
SECTION = "mask_kind"
# A mask holds only 0; only 0 and 255; or those, with shades of grey along its edges.
BLANK, WHITE, SOFT = "blank", "white", "soft"
# A mask holds class ids, without or with 255.
IDS, IDS_AND_255 = "ids", "ids_and_255"

LOWEST_WHITE = 128
# The --mask_values that a set of black and white masks gets and records.
BINARY = {"1-127": 0, "128-255": 1}


def kind_of(values: np.ndarray) -> str:
    """Returns the kind of a mask of 8-bit values."""
    histogram = Image.fromarray(values).histogram()
    greys = [value for value in range(1, 255) if histogram[value]]
    if not greys:
        return WHITE if histogram[255] else BLANK
    if len(greys) > 2 and greys[-1] >= LOWEST_WHITE and not _has_grey_areas(values):
        return SOFT
    return IDS_AND_255 if histogram[255] else IDS


def _has_grey_areas(values: np.ndarray) -> bool:
    """A class fills areas with one value. Anti-aliasing and JPEG noise change at every pixel."""
    is_grey = (values > 0) & (values < 255)
    corner = values[:-1, :-1]
    is_flat = (corner == values[1:, :-1]) & (corner == values[:-1, 1:])
    return bool(np.count_nonzero(is_flat & is_grey[:-1, :-1]) > 0.4 * np.count_nonzero(is_grey))
