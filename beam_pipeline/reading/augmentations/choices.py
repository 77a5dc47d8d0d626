"""Makes the random choices of the augmentations, with the distributions of torchvision's."""

import math
from random import Random

from beam_pipeline.config.augmentations import MAX_MAGNITUDE, ColorJitter, Erase, RandAugment

# A stream's number is its index here, so new names go at the end.
_STREAMS = ("randaugment", "color_jitter", "erase", "mixing")
# For each change of color_jitter, the amount that changes nothing.
_NEUTRAL_AMOUNTS = {"brightness": 1, "contrast": 1, "saturation": 1, "hue": 0}
# What randaugment's operations do at the highest magnitude.
_MAX_SLOPE = 0.3
_MAX_SHIFT = 150 / 331
_MAX_DEGREES = 30
_MAX_FACTOR_CHANGE = 0.9
_MAX_LOST_BITS = 4
_ERASE_ATTEMPTS = 10


def stream(name: str, key: int, position: int) -> Random:
    """Returns the random numbers for one augmentation of the row at a position of an order.

    Python's generator is cheaper than numpy's to seed, and to ask for single numbers.
    """
    return Random(int(key) << 128 | int(position) << 64 | _STREAMS.index(name))


def color_changes(parameters: ColorJitter, random: Random) -> list[tuple[str, float]]:
    """Returns the names and the amounts of color_jitter's changes, in the order to apply them."""
    if random.random() >= parameters.p:
        return []
    changes = []
    for name, neutral in _NEUTRAL_AMOUNTS.items():
        amount = random.uniform(*getattr(parameters, name))
        if amount != neutral:
            changes.append((name, amount))
    random.shuffle(changes)
    return changes


def operations(
    parameters: RandAugment, random: Random, height: int, width: int
) -> list[tuple[str, float]]:
    """Returns the names and the amounts of randaugment's operations, in the order to apply them."""
    chosen = []
    for name in random.choices(parameters.ops, k=parameters.num_ops):
        magnitude = random.gauss(parameters.magnitude, parameters.magnitude_std)
        strength = min(max(magnitude / MAX_MAGNITUDE, 0), 1)
        signed_strength = random.choice((strength, -strength))
        chosen.append((name, _amount(name, signed_strength, height, width)))
    return chosen


def _amount(name: str, strength: float, height: int, width: int) -> float:
    """Returns an operation's amount for a strength from -1 to 1. Some ignore the sign."""
    if name in ("shear_x", "shear_y"):
        return _MAX_SLOPE * strength
    if name == "translate_x":
        return int(_MAX_SHIFT * width * strength)
    if name == "translate_y":
        return int(_MAX_SHIFT * height * strength)
    if name == "rotate":
        return _MAX_DEGREES * strength
    if name in ("brightness", "saturation", "contrast", "sharpness"):
        return 1 + _MAX_FACTOR_CHANGE * strength
    if name == "posterize":
        return round(8 - _MAX_LOST_BITS * abs(strength))
    if name == "solarize":
        # The rounding keeps a whole threshold whole.
        return round(255 * (1 - abs(strength)), 6)
    return 0


def erased_window(
    parameters: Erase, random: Random, height: int, width: int
) -> tuple[slice, slice] | None:
    """Returns the rows and the columns to erase, or None to leave the image as it is."""
    if random.random() >= parameters.p:
        return None
    for _ in range(_ERASE_ATTEMPTS):
        area = height * width * random.uniform(*parameters.scale)
        ratio = math.exp(random.uniform(*map(math.log, parameters.ratio)))
        rows = round(math.sqrt(area * ratio))
        columns = round(math.sqrt(area / ratio))
        if 0 < rows < height and 0 < columns < width:
            top = random.randint(0, height - rows)
            left = random.randint(0, width - columns)
            return slice(top, top + rows), slice(left, left + columns)
    return None


def cutmix_window(share: float, random: Random, height: int, width: int) -> tuple[slice, slice]:
    """Returns a rectangle with a share of the area around a random pixel, cut off at the edges."""
    half_side = math.sqrt(share) / 2
    half_height = int(half_side * height)
    half_width = int(half_side * width)
    y = random.randrange(height)
    x = random.randrange(width)
    rows = slice(max(0, y - half_height), min(height, y + half_height))
    columns = slice(max(0, x - half_width), min(width, x + half_width))
    return rows, columns
