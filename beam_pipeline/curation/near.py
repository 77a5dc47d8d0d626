"""Finds groups of pictures that were saved or resized from one another, without trying all pairs.

Close hashes very likely agree in one of their 16 bands (Norouzi et al., arXiv 1307.2982). Sorted by
a band and the bits after it, each picture is compared with the few that follow it. That bounds the
work however crowded a band is, and a crowd still becomes one group, link by link.
"""

import base64
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from beam_pipeline.dataset.image_metrics import GREY

BANDS, BITS = 16, 256
MOST_BITS = 40
_WINDOW, _PAIRS_AT_ONCE = 48, 50_000
# For a first look at a quarter of the hash.
_MOST_BITS_IN_A_WORD = 18
# In levels of one cell's colour. Saving moves all cells a little, and recolouring a few.
_COLOUR_LEEWAY, _PER_MEAN_CHANGE, _MOST_COLOUR_CHANGE = 8, 3, 24
_CHANNELS, _CELLS = 3, 64


class PerceptualHashes(NamedTuple):
    """A row for each picture: the 16 bands of its hash, and its 3 x 64 colours."""

    hashes: np.ndarray
    colours: np.ndarray

    @classmethod
    def parse(cls, hashes: Sequence[str], colours: Sequence[str]) -> Self:
        return cls(
            np.frombuffer(bytes.fromhex("".join(hashes)), "<u2").reshape(-1, BANDS),
            np.frombuffer(base64.b64decode("".join(colours)), np.uint8).reshape(
                -1, _CHANNELS, _CELLS
            ),
        )

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return _bits((self.hashes[first] ^ self.hashes[second]).view(np.uint64)).sum(axis=1)

    def are_alike(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        alike = self.distances(first, second) <= MOST_BITS
        ours, theirs = (self.colours[each[alike]].astype(np.float32) for each in (first, second))
        change = np.abs(ours - theirs)
        # A grey picture has only its brightness to compare.
        is_grey = (np.ptp(ours, axis=1).max(axis=1) == 0) | (
            np.ptp(theirs, axis=1).max(axis=1) == 0
        )
        change[is_grey] = np.abs(GREY @ (ours - theirs)[is_grey])[:, None]
        leeway = _COLOUR_LEEWAY + _PER_MEAN_CHANGE * change.mean(axis=(1, 2))
        alike[alike] = change.max(axis=(1, 2)) <= np.minimum(leeway, _MOST_COLOUR_CHANGE)
        return alike


def _bits(words: np.ndarray) -> np.ndarray:
    """`np.bitwise_count`, which numpy 1 lacks."""
    one, two, four, top = map(np.uint64, (1, 2, 4, 56))
    fives, threes, nibbles, ones = (
        np.uint64(0x0101010101010101 * n) for n in (0x55, 0x33, 0x0F, 1)
    )
    words = words - (words >> one & fives)
    words = (words & threes) + (words >> two & threes)
    return ((words + (words >> four) & nibbles) * ones >> top).astype(np.uint16)


def find_groups(
    perceptual_hashes: PerceptualHashes, usable: np.ndarray, bands: Iterable[int] = range(BANDS)
) -> np.ndarray:
    """For each picture, the first of its group. Only those that are `usable` join one."""
    groups, members = np.arange(len(usable)), np.flatnonzero(usable)
    for band in bands:
        keys = _word(perceptual_hashes.hashes, members, band)
        order = np.argsort(keys, kind="stable")
        rows, values = members[order], (keys[order] >> np.uint64(48)).astype(np.uint16)
        words, places = (
            _word(perceptual_hashes.hashes, rows, band + BANDS // 2),
            np.arange(len(rows)),
        )
        for step in range(1, _WINDOW + 1):
            places = places[places + step < len(rows)]
            if not len(places := places[values[places] == values[places + step]]):
                break
            close = places[_bits(words[places] ^ words[places + step]) <= _MOST_BITS_IN_A_WORD]
            for start in range(0, len(close), _PAIRS_AT_ONCE):
                some = close[start : start + _PAIRS_AT_ONCE]
                pairs = np.stack([rows[some], rows[some + step]])
                pairs = pairs[:, groups[pairs[0]] != groups[pairs[1]]]
                join(groups, pairs[:, perceptual_hashes.are_alike(*pairs)])
    return groups


def _word(hashes: np.ndarray, rows: np.ndarray, band: int) -> np.ndarray:
    """Four bands from that one on, as one number."""
    return np.stack([hashes[rows, (band + n) % BANDS] for n in (3, 2, 1, 0)], axis=1).view("<u8")[
        :, 0
    ]


def join(groups: np.ndarray, pairs: np.ndarray) -> None:
    """Makes one group of the groups of each column of `pairs`."""
    while (roots := (firsts := groups[pairs])[:, firsts[0] != firsts[1]]).size:
        np.minimum.at(groups, roots.max(axis=0), roots.min(axis=0))
        while ((above := groups[groups]) != groups).any():
            groups[:] = above
