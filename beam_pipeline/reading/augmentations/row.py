"""Applies `randaugment`, `color_jitter` and `erase` to one row."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from beam_pipeline.config.augmentations import Augmentations


@dataclass(frozen=True)
class RowAugmenter:
    """A picklable function that augments one decoded row in place.

    It is false if none of its three augmentations is chosen, and need not be called then.
    """

    augmentations: Augmentations

    def __bool__(self) -> bool:
        chosen = self.augmentations
        return bool(chosen.randaugment or chosen.color_jitter or chosen.erase)

    def __call__(self, row: Mapping[str, np.ndarray], key: int, position: int) -> None:
        """Writes into the row's arrays, which may be views of a batch.

        The row must have a uint8 `image` of [height, width, channels], and `boxes` if it has
        `box_labels`. Those, `masks`, `class_mask` and `keypoints` must be writable. Other fields
        are ignored.
        """
        raise NotImplementedError
