"""Finds the images that are re-saved, resized, mirrored or turned copies of each other.

An image's perceptual hash has a bit for each of 16 x 16 frequencies. Mirroring the image flips the
bits of the odd frequencies along one axis, and a quarter turn also transposes the bits. So the hash
is kept as four *words* of 8 x 8 bits, one for each combination of odd and even. A mirror then
leaves each word as it is, or flips all of it. Each image is searched for twice: as it is, and
transposed.

Not all pairs are compared. Two close hashes very likely agree exactly in at least one *band* of 16
bits (Norouzi et al., arXiv 1307.2982). So for each band, the images are sorted by that band and the
bits after it, and each image is compared only with the few that follow it. That bounds the work
however many images share a band's value. Matches are transitive, so a large set of copies is still
found whole.
"""

import base64
import itertools
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import image_metrics, manifest
from beam_pipeline.dataset.image_metrics import GREY
from beam_pipeline.sample import tables
from beam_pipeline.selection import components

BITS = 256
# The manifest's columns that `PerceptualHashes.of` reads.
COLUMNS = (*manifest.HASH_COLUMNS, "labels", "object_labels")

_WORDS = 4
_WORD_BITS = 64
_BAND_BITS = 16
# The bands are the first two quarters of each word. They hold the lower frequencies, which change
# the least.
BANDS = 2 * _WORDS

# The hashes of two copies differ in at most this many bits.
_MAX_DISTANCE = 40
# How many of the following images, in sorted order, each image is compared with.
_WINDOW = 48
# The sorted entries are compared in blocks of this size.
_ENTRIES_AT_ONCE = 60_000
# A quick first test compares only one word of the hashes, and allows this many differences.
_MAX_DISTANCE_IN_A_WORD = 18

# The colour of a cell may differ between copies by a base tolerance plus a multiple of the mean
# difference, up to a maximum. All are in levels from 0 to 255. Saving an image again changes all
# cells a little, whereas recolouring an object changes a few cells a lot.
_BASE_COLOUR_TOLERANCE = 8
_TOLERANCE_PER_MEAN_CHANGE = 3
_MAX_COLOUR_TOLERANCE = 24

# The shape of an image's colour grid.
_CHANNELS = 3
_CELLS_PER_SIDE = 8
_CELLS = _CELLS_PER_SIDE**2
COLOURS_SHAPE = (_CHANNELS, _CELLS)
# These stand in for null values. They are zeros, in hexadecimal and in Base64.
_NO_HASH = "0" * 64
_NO_COLOURS = "A" * 256


class _Orientation(NamedTuple):
    """One of the eight ways to mirror or turn an image. The image is transposed first."""

    is_transposed: bool
    is_upside_down: bool
    is_mirrored: bool

    @property
    def flipped_words(self) -> list[bool]:
        """Returns for each word whether all its bits flip."""
        # A word's vertical and horizontal frequencies are odd and odd, odd and even, and so on.
        vertical = self.is_upside_down
        horizontal = self.is_mirrored
        return [vertical != horizontal, vertical, horizontal, False]

    @property
    def cells(self) -> np.ndarray:
        """Returns for each cell of the colour grid the index of the cell that moves there."""
        grid = np.arange(_CELLS).reshape(_CELLS_PER_SIDE, _CELLS_PER_SIDE)
        if self.is_transposed:
            grid = grid.T
        if self.is_upside_down:
            grid = grid[::-1]
        if self.is_mirrored:
            grid = grid[:, ::-1]
        return grid.ravel()


# The first orientation leaves the image as it is.
_ORIENTATIONS = list(itertools.starmap(_Orientation, itertools.product((False, True), repeat=3)))
_IS_TRANSPOSED = np.array([orientation.is_transposed for orientation in _ORIENTATIONS], int)
_FLIPPED_WORDS = np.array([orientation.flipped_words for orientation in _ORIENTATIONS])
_MOVED_CELLS = np.array([orientation.cells for orientation in _ORIENTATIONS])


class PerceptualHashes(NamedTuple):
    """What the search knows of many images, with one row for each image."""

    # uint64, with the shape (images, 2, 4 words): the hash as it is, and transposed.
    words: np.ndarray
    # uint8, with the shape (images, 3 channels, 64 cells).
    colours: np.ndarray
    # A hash of the image's set of classes, or 0 if it has none.
    classes: np.ndarray
    # False if the image has no hash, or if it is blank, which makes its hash noise.
    is_usable: np.ndarray

    @classmethod
    def of(cls, rows: pa.Table) -> Self:
        """Returns the arrays for manifest rows that have the `COLUMNS`."""
        hashes = bytes.fromhex("".join(tables.values(rows["phash"].fill_null(_NO_HASH))))
        colours = base64.b64decode("".join(tables.values(rows["colours"].fill_null(_NO_COLOURS))))
        darkest = tables.numbers(rows["darkest"])
        lightest = tables.numbers(rows["lightest"])
        return cls(
            words=_to_words(hashes),
            colours=np.frombuffer(colours, np.uint8).reshape(-1, *COLOURS_SHAPE),
            classes=class_hashes(rows),
            is_usable=tables.is_known(rows["phash"]) & ~image_metrics.is_blank(darkest, lightest),
        )

    @classmethod
    def of_tables(cls, pieces: Iterable[pa.Table]) -> Self:
        """Returns the arrays for the rows of many tables, and never holds any of them twice."""
        empty = cls.of(manifest.new_rows(0, {}))
        buffers = [bytearray() for _ in empty]
        for rows in pieces:
            for buffer, array in zip(buffers, cls.of(rows), strict=True):
                buffer += array.tobytes()
        arrays = []
        for buffer, model in zip(buffers, empty, strict=True):
            arrays.append(np.frombuffer(buffer, model.dtype).reshape(-1, *model.shape[1:]))
        return cls(*arrays)

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the Hamming distance of each pair of rows, in a column per orientation."""
        in_words = _count_bits(self.words[first, :1] ^ self.words[second])[:, _IS_TRANSPOSED]
        return np.where(_FLIPPED_WORDS, _WORD_BITS - in_words, in_words).sum(axis=2)

    def are_alike(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns whether each pair of row indices has close hashes and colours, however turned."""
        is_close = self.distances(first, second) <= _MAX_DISTANCE
        # A left arrow is no copy of a right arrow, and only their classes can tell.
        is_close[classes_differ(self.classes[first], self.classes[second]), 1:] = False

        # Colours are compared only where the hashes are close.
        pairs, orientations = np.nonzero(is_close)
        turned_colours = self.colours[second[pairs]]
        turned = np.flatnonzero(orientations)
        cells = _MOVED_CELLS[orientations[turned], None]
        turned_colours[turned] = np.take_along_axis(turned_colours[turned], cells, axis=2)
        alike = np.zeros(len(first), bool)
        alike[pairs[_colours_agree(self.colours[first[pairs]], turned_colours)]] = True
        return alike

    def band_values(self, band: int) -> np.ndarray:
        """Returns a band of each hash, plain and transposed, in a form that no mirror changes."""
        return _sort_keys(self.words, band) >> np.uint64(_WORD_BITS - _BAND_BITS)


def _to_words(hashes: bytes) -> np.ndarray:
    """Returns the `words` of consecutive hashes, whose bits are in the order of the frequencies."""
    # The axes are: image, vertical frequency, its parity, horizontal frequency, its parity.
    bits = np.unpackbits(np.frombuffer(hashes, np.uint8)).reshape(-1, 8, 2, 8, 2)
    both = np.stack([bits.transpose(0, 2, 4, 1, 3), bits.transpose(0, 4, 2, 3, 1)], axis=1)
    return np.packbits(both).view(">u8").astype(np.uint64).reshape(-1, 2, _WORDS)


def classes_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns for each pair of `class_hashes` whether both images have classes, but other ones."""
    return (first != 0) & (second != 0) & (first != second)


def class_hashes(rows: pa.Table) -> np.ndarray:
    """Returns a hash of each row's set of classes, or 0 if it has none."""
    classes = manifest.classes_of(rows)
    hash_by_code = 1 + tables.quick_hashes(tables.array(classes.names, pa.string()))
    sums = np.zeros(len(rows), np.int64)
    np.add.at(sums, classes.rows, hash_by_code[classes.codes])
    return sums


def _colours_agree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns for each pair of colour grids whether they are close in every cell."""
    difference = first.astype(np.float32) - second
    change = np.abs(difference)
    # If either image is grey, only the brightness can be compared.
    has_grey = _is_grey(first) | _is_grey(second)
    change[has_grey] = np.abs(GREY @ difference[has_grey])[:, None]
    tolerance = _BASE_COLOUR_TOLERANCE + _TOLERANCE_PER_MEAN_CHANGE * change.mean(axis=(1, 2))
    return change.max(axis=(1, 2)) <= np.minimum(tolerance, _MAX_COLOUR_TOLERANCE)


def _is_grey(colours: np.ndarray) -> np.ndarray:
    """Returns for each image whether its three channels are equal in every cell."""
    return (colours[:, 1:] == colours[:, :1]).all(axis=(1, 2))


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
    return ((words * one_in_each_byte) >> np.uint64(56)).astype(np.int16)


def find_copies(
    hashes: PerceptualHashes, order: np.ndarray | None = None, bands: Iterable[int] = range(BANDS)
) -> np.ndarray:
    """Returns for each image the lowest row index among its near-duplicates and itself.

    `order` lists the rows to search, in an order that does not depend on how they arrived. Only
    pairs that agree in one of `bands` are compared.
    """
    roots = np.arange(len(hashes.words))
    rows = roots if order is None else order
    rows = rows[hashes.is_usable[rows]]
    for band in bands:
        _join_matches_in_band(roots, hashes, rows, band)
    return roots


def _sort_keys(words: np.ndarray, band: int) -> np.ndarray:
    """Returns the word that holds a band, rotated so that the band is in the highest bits.

    A word whose highest bit is set is flipped, so that it gives the same key as its mirror image.
    """
    quarter, word = divmod(band, _WORDS)
    shift = quarter * _BAND_BITS
    keys = words[..., word] << np.uint64(shift)
    if shift:
        keys |= words[..., word] >> np.uint64(_WORD_BITS - shift)
    return np.minimum(keys, ~keys, out=keys)


def _join_matches_in_band(
    roots: np.ndarray, hashes: PerceptualHashes, rows: np.ndarray, band: int
) -> None:
    """Merges, in place, the components of the images that agree in this band and are alike."""
    # Each image has two entries: as it is, and transposed.
    keys = _sort_keys(hashes.words, band)[rows].ravel()
    order = np.argsort(keys, kind="stable")
    # The quick test uses another word, which plays no part in sorting.
    test_word = (band + _WORDS // 2) % _WORDS
    # Blocks stay in the processor's cache. They overlap, so that no neighbour is missed.
    for start in range(0, len(order), _ENTRIES_AT_ONCE):
        entries = order[start : start + _ENTRIES_AT_ONCE + _WINDOW]
        entry_rows = rows[entries // 2]
        test_words = hashes.words[entry_rows, entries % 2, test_word]
        _join_neighbours(roots, hashes, entry_rows, keys[entries], test_words)


def _join_neighbours(
    roots: np.ndarray,
    hashes: PerceptualHashes,
    rows: np.ndarray,
    keys: np.ndarray,
    test_words: np.ndarray,
) -> None:
    """Compares each of some sorted entries with those that follow it, and joins the alike."""
    # Of many copies with the same bits, one is enough. The others would only fill the window.
    repeats = np.flatnonzero((keys[1:] == keys[:-1]) & (test_words[1:] == test_words[:-1]))
    _join_if_alike(roots, hashes, rows[repeats], rows[repeats + 1])
    is_needed = np.ones(len(rows), bool)
    is_needed[repeats] = roots[rows[repeats]] != roots[rows[repeats + 1]]
    band_values = (keys[is_needed] >> np.uint64(_WORD_BITS - _BAND_BITS)).astype(np.uint16)
    rows = rows[is_needed]
    test_words = test_words[is_needed]

    for step in range(1, _WINDOW + 1):
        positions = np.flatnonzero(band_values[:-step] == band_values[step:])
        if not len(positions):
            break
        distances = _count_bits((test_words[:-step] ^ test_words[step:])[positions])
        is_close = np.minimum(distances, _WORD_BITS - distances) <= _MAX_DISTANCE_IN_A_WORD
        candidates = positions[is_close]
        _join_if_alike(roots, hashes, rows[candidates], rows[candidates + step])


def _join_if_alike(
    roots: np.ndarray, hashes: PerceptualHashes, first: np.ndarray, second: np.ndarray
) -> None:
    """Merges, in place, the components of those pairs of rows that are alike."""
    pairs = np.stack([first, second])[:, roots[first] != roots[second]]
    if pairs.size:
        components.join(roots, pairs[:, hashes.are_alike(*pairs)])
