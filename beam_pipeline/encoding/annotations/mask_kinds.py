"""Tells black and white masks from masks of class ids.

In a mask of class ids, 255 marks pixels to ignore. In a black and white mask it is the object.
One mask cannot show which is meant, since a mask of ids may hold nothing but 0 and 255. So each
mask gets a kind, and the kinds of many masks decide.
"""

import numpy as np
from PIL import Image

# The section of `WriteStats` that counts the kinds.
SECTION = "mask_kind"
# The mask holds only 0.
BLANK = "blank"
# The mask holds 255, and otherwise only 0.
WHITE = "white"
# The mask is black and white, with shades of grey along its edges.
SOFT = "soft"
# The mask holds class ids, and no 255.
IDS = "ids"
# The mask holds class ids, and also 255.
IDS_AND_255 = "ids_and_255"

# In a black and white mask, this value and all above it belong to the object.
LOWEST_WHITE = 128
# The --mask_values that a set of black and white masks gets and records.
BINARY = {"1-127": 0, "128-255": 1}
# Greys form areas if more than this share of them equal their right and lower neighbours.
_FLAT_SHARE_OF_AREAS = 0.4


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
    """Returns whether the values from 1 to 254 fill areas, as class ids do.

    Anti-aliasing and JPEG noise change from each pixel to the next.
    """
    is_grey = (values > 0) & (values < 255)
    pixel = values[:-1, :-1]
    below = values[1:, :-1]
    right = values[:-1, 1:]
    is_flat_grey = (pixel == below) & (pixel == right) & is_grey[:-1, :-1]
    return bool(np.count_nonzero(is_flat_grey) > _FLAT_SHARE_OF_AREAS * np.count_nonzero(is_grey))
