"""Finds groups of images that are re-saved or resized copies, without comparing all pairs.

An image's perceptual hash has 256 bits, which form 16 *bands* of 16 bits. Two close hashes very
likely agree exactly in at least one band (Norouzi et al., arXiv 1307.2982). So for each band, the
images are sorted by that band and the bits after it, and each image is compared only with the few
that follow it. That bounds the work however many images share a band's value. Matches are
transitive, so a large set of copies still becomes one group.
"""

import base64
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from beam_pipeline.dataset.image_metrics import GREY

BANDS = 16
BITS = 256
# The hashes of two copies differ in at most this many bits.
_MAX_DISTANCE = 40
# How many of the following images, in sorted order, each image is compared with.
_WINDOW = 48
# Pairs are compared in batches of this size, to bound memory.
_PAIRS_AT_ONCE = 50_000
# A quick first test compares only a 64-bit quarter of the hashes, and allows this many differences.
_MAX_DISTANCE_IN_A_WORD = 18

# The colour of a cell may differ between copies by a base tolerance plus a multiple of the mean
# difference, up to a maximum. All are in levels from 0 to 255. Saving an image again changes all
# cells a little, whereas recolouring an object changes a few cells a lot.
_BASE_COLOUR_TOLERANCE = 8
_TOLERANCE_PER_MEAN_CHANGE = 3
_MAX_COLOUR_TOLERANCE = 24

# The shape of an image's colour grid.
_CHANNELS = 3
_CELLS = 64


class PerceptualHashes(NamedTuple):
    """The perceptual hashes and colour grids of many images, with one row for each image."""

    # uint16, with the shape (images, 16 bands).
    hashes: np.ndarray
    # uint8, with the shape (images, 3 channels, 64 cells).
    colours: np.ndarray

    @classmethod
    def parse(cls, hashes: Sequence[str], colours: Sequence[str]) -> Self:
        """Builds the arrays from the manifest's hexadecimal `phash` and Base64 `colours` values."""
        bands = np.frombuffer(bytes.fromhex("".join(hashes)), "<u2").reshape(-1, BANDS)
        levels = np.frombuffer(base64.b64decode("".join(colours)), np.uint8)
        return cls(bands, levels.reshape(-1, _CHANNELS, _CELLS))

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the Hamming distance between the hashes of each pair of row indices."""
        differing_bits = (self.hashes[first] ^ self.hashes[second]).view(np.uint64)
        return _count_bits(differing_bits).sum(axis=1)

    def are_alike(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns whether each pair of row indices has both close hashes and close colours."""
        alike = self.distances(first, second) <= _MAX_DISTANCE

        # Colours are compared only for the pairs whose hashes are close.
        first_colours = self.colours[first[alike]].astype(np.float32)
        second_colours = self.colours[second[alike]].astype(np.float32)
        difference = first_colours - second_colours
        change = np.abs(difference)
        # If either image is grey, only the brightness can be compared.
        has_grey = _is_grey(first_colours) | _is_grey(second_colours)
        change[has_grey] = np.abs(GREY @ difference[has_grey])[:, None]

        tolerance = _BASE_COLOUR_TOLERANCE + _TOLERANCE_PER_MEAN_CHANGE * change.mean(axis=(1, 2))
        alike[alike] = change.max(axis=(1, 2)) <= np.minimum(tolerance, _MAX_COLOUR_TOLERANCE)
        return alike


def _is_grey(colours: np.ndarray) -> np.ndarray:
    """Returns for each image whether its three channels are equal in every cell."""
    return np.ptp(colours, axis=1).max(axis=1) == 0


def _count_bits(words: np.ndarray) -> np.ndarray:
    """Returns the number of set bits in each uint64, since numpy 1 lacks `np.bitwise_count`."""
    every_other_bit = np.uint64(0x5555555555555555)
    every_other_pair = np.uint64(0x3333333333333333)
    every_other_nibble = np.uint64(0x0F0F0F0F0F0F0F0F)
    one_in_each_byte = np.uint64(0x0101010101010101)
    # Count the bits within each pair of bits, then within each nibble, then within each byte.
    words = words - ((words >> np.uint64(1)) & every_other_bit)
    words = (words & every_other_pair) + ((words >> np.uint64(2)) & every_other_pair)
    words = (words + (words >> np.uint64(4))) & every_other_nibble
    # The multiplication adds up all bytes in the highest byte.
    return ((words * one_in_each_byte) >> np.uint64(56)).astype(np.uint16)


def find_groups(
    perceptual_hashes: PerceptualHashes, usable: np.ndarray, bands: Iterable[int] = range(BANDS)
) -> np.ndarray:
    """Returns for each image the lowest row index in its group of near-duplicates.

    An image that has no copy, or for which the mask `usable` is False, gets its own index. Only
    pairs that agree in one of `bands` are compared.
    """
    groups = np.arange(len(usable))
    usable_rows = np.flatnonzero(usable)
    for band in bands:
        _join_matches_in_band(groups, perceptual_hashes, usable_rows, band)
    return groups


def _join_matches_in_band(
    groups: np.ndarray, perceptual_hashes: PerceptualHashes, usable_rows: np.ndarray, band: int
) -> None:
    """Merges, in place, the groups of images that agree in this band and are alike."""
    sort_keys = _word(perceptual_hashes.hashes, usable_rows, band)
    order = np.argsort(sort_keys, kind="stable")
    rows = usable_rows[order]
    band_values = (sort_keys[order] >> np.uint64(48)).astype(np.uint16)
    # The quick test uses bands from the opposite side of the hash, which played no part in sorting.
    test_words = _word(perceptual_hashes.hashes, rows, band + BANDS // 2)

    # These are positions in the sorted order. Each is compared with the one `step` further on, and
    # is dropped for good once that one has another value in the band.
    positions = np.arange(len(rows))
    for step in range(1, _WINDOW + 1):
        positions = positions[positions + step < len(rows)]
        positions = positions[band_values[positions] == band_values[positions + step]]
        if not len(positions):
            break
        word_distances = _count_bits(test_words[positions] ^ test_words[positions + step])
        candidates = positions[word_distances <= _MAX_DISTANCE_IN_A_WORD]
        for start in range(0, len(candidates), _PAIRS_AT_ONCE):
            batch = candidates[start : start + _PAIRS_AT_ONCE]
            pairs = np.stack([rows[batch], rows[batch + step]])
            pairs = pairs[:, groups[pairs[0]] != groups[pairs[1]]]
            join(groups, pairs[:, perceptual_hashes.are_alike(*pairs)])


def _word(hashes: np.ndarray, rows: np.ndarray, band: int) -> np.ndarray:
    """Returns four consecutive bands of each row as one uint64, with `band` in the highest bits."""
    lowest_first = [hashes[rows, (band + offset) % BANDS] for offset in (3, 2, 1, 0)]
    return np.stack(lowest_first, axis=1).view("<u8")[:, 0]


def join(groups: np.ndarray, pairs: np.ndarray) -> None:
    """Merges, in place, the groups of the two images in each pair.

    `groups` holds for each image the lowest row index in its group, which is the group's root.
    `pairs` holds row indices, and has the shape (2, number of pairs).
    """
    while True:
        roots = groups[pairs]
        roots = roots[:, roots[0] != roots[1]]
        if not roots.size:
            return
        # Point the higher root of each pair at the lower root.
        np.minimum.at(groups, roots.max(axis=0), roots.min(axis=0))
        # Follow the pointers until every image points straight at a root again.
        grandparents = groups[groups]
        while (grandparents != groups).any():
            groups[:] = grandparents
            grandparents = groups[groups]
