"""Mixes pairs of rows with `mixup` and `cutmix`."""

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

import numpy as np

from beam_pipeline.config.augmentations import Augmentations, CutMix
from beam_pipeline.reading.augmentations import choices

# mixup's share is a whole number of these parts, so that pixels blend in 16-bit integers.
_PARTS = 256


@dataclass(frozen=True)
class Mixer:
    """A picklable function that mixes rows 0 and 1, rows 2 and 3, and so on, in place."""

    augmentations: Augmentations
    class_count: int
    multi_label: bool

    def shares(self, labels: np.ndarray) -> np.ndarray:
        """Returns the `label` of one row, or of several, as float32 shares of each class.

        An image without a label gets zeros.
        """
        if self.multi_label:
            return np.asarray(labels, np.float32)
        is_class = np.asarray(labels)[..., None] == np.arange(self.class_count)
        return is_class.astype(np.float32)

    def __call__(self, rows: Mapping[str, np.ndarray], key: int, positions: np.ndarray) -> None:
        """Mixes the first `len(positions)` rows of `image` or `features`, `label` and `class_mask`.

        `label` must already be what `shares` gives, and `image` uint8 [rows, height, width,
        channels]. Other fields are ignored. A last row without a partner stays as it is.
        """
        options = [
            option for option in (self.augmentations.mixup, self.augmentations.cutmix) if option
        ]
        labels = rows.get("label")
        for first in range(0, len(positions) - 1, 2):
            pair = slice(first, first + 2)
            random = choices.stream("mixing", key, positions[first])
            parameters = random.choice(options)
            if random.random() >= parameters.p:
                continue
            # The shares of an image that is partly of an unknown class would be wrong.
            if labels is not None and not self.multi_label and labels[pair].sum() < 2:
                continue
            share = random.betavariate(parameters.alpha, parameters.alpha)
            if isinstance(parameters, CutMix):
                planes = [rows[name][pair] for name in ("image", "class_mask") if name in rows]
                share = _cutmix(planes, share, random)
            else:
                share = round(share * _PARTS) / _PARTS
                _blend(rows["image" if "image" in rows else "features"][pair], share)
            if labels is not None:
                _blend(labels[pair], share)


def _blend(pair: np.ndarray, share: float) -> None:
    """Replaces a share of each of two rows by the other row. For uint8, the share is in 256ths."""
    if share == 0:
        return
    first = pair[:1]
    second = pair[1:]
    if pair.dtype != np.uint8:
        mixed = pair.astype(np.float32) * (1 - share)
        mixed += pair[::-1].astype(np.float32) * share
        pair[...] = mixed
        return
    # What one row gains the other loses. The sums wrap around, but their results fit in a byte.
    change = np.subtract(second, first, dtype=np.uint16)
    change *= round(share * _PARTS)
    change += _PARTS // 2
    change >>= 8
    low_bytes = change.astype(np.uint8)
    first += low_bytes
    second -= low_bytes


def _cutmix(pairs: list[np.ndarray], share: float, random: Random) -> float:
    """Swaps one random rectangle within each pair of planes, and returns its true share."""
    height, width = pairs[0].shape[1:3]
    rows, columns = choices.cutmix_window(share, random, height, width)
    for first, second in pairs:
        patch = first[rows, columns].copy()
        first[rows, columns] = second[rows, columns]
        second[rows, columns] = patch
    return (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width)
