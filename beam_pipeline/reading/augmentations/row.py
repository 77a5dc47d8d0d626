"""Applies `randaugment`, `color_jitter` and `erase` to one row."""

import math
from dataclasses import dataclass
from random import Random

import numpy as np

from beam_pipeline.config.augmentations import Augmentations, Erase, RandAugment
from beam_pipeline.reading.augmentations import choices, colors, geometry
from beam_pipeline.reading.augmentations.geometry import Row


@dataclass(frozen=True)
class RowAugmenter:
    """A picklable function that augments one decoded row in place.

    It is false if none of its three augmentations is chosen, and need not be called then.
    """

    augmentations: Augmentations

    def __bool__(self) -> bool:
        chosen = self.augmentations
        return bool(chosen.randaugment or chosen.color_jitter or chosen.erase)

    def __call__(self, row: Row, key: int, position: int) -> None:
        """Writes into the row's arrays, which may be views of a batch.

        The row must have a uint8 `image` of [height, width, channels], and `boxes` if it has
        `box_labels`. Those, `masks`, `class_mask` and `keypoints` must be writable. Other fields
        are ignored.
        """
        chosen = self.augmentations
        if chosen.randaugment:
            _randaugment(row, chosen.randaugment, choices.stream("randaugment", key, position))
        if chosen.color_jitter:
            random = choices.stream("color_jitter", key, position)
            colors.recolor(row["image"], choices.color_changes(chosen.color_jitter, random))
        if chosen.erase:
            _erase(row, chosen.erase, choices.stream("erase", key, position))


def _randaugment(row: Row, parameters: RandAugment, random: Random) -> None:
    height, width = row["image"].shape[:2]
    for name, amount in choices.operations(parameters, random, height, width):
        if name in colors.OPERATIONS:
            colors.recolor(row["image"], [(name, amount)])
        elif amount:
            matrix = geometry.source_matrix(name, amount, height, width)
            # A translation is by whole pixels, so it has nothing to interpolate.
            interpolation = "nearest" if name.startswith("translate") else parameters.interpolation
            geometry.warp(row, matrix, interpolation, parameters.fill)


def _erase(row: Row, parameters: Erase, random: Random) -> None:
    image = row["image"]
    window = choices.erased_window(parameters, random, *image.shape[:2])
    if window is None:
        return
    rows, columns = window
    if isinstance(parameters.value, int):
        geometry.erase(row, rows, columns, parameters.value)
        return
    shape = image[rows, columns, :3].shape
    noise = np.frombuffer(random.randbytes(math.prod(shape)), np.uint8)
    geometry.erase(row, rows, columns, noise.reshape(shape))
