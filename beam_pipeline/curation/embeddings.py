"""Holds the `embedding` column of many images in a byte for each number."""

import numpy as np

from beam_pipeline.config.views import CurationOptions
from beam_pipeline.dataset import attached
from beam_pipeline.dataset.attached_list import TEXT, AttachedColumn
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import tables

COLUMN = "embedding"
_LARGEST_CODE = 127
_ROWS_AT_ONCE = 8192


def column_of(stats: Stats) -> AttachedColumn | None:
    """Returns a data set's `embedding` column, if it has one that holds arrays of numbers."""
    column = stats.attached.get(COLUMN)
    if column and column.shape and column.dtype != TEXT and not stats.feature_map:
        return column
    return None


def version_to_search(base: Stats, options: CurationOptions) -> str:
    """Returns the version of the embeddings by which an update drops copies, or "" for none."""
    column = column_of(base)
    if column and column.count and options.duplicates in ("drop_near", "drop_leaks"):
        return column.version
    return ""


class Embeddings:
    """A vector for each of some rows. Only its direction is kept, which is all a cosine needs."""

    def __init__(self, row_count: int, width: int) -> None:
        self._codes = np.zeros((row_count, width), np.int8)
        # One over the length of each row's codes, or 0 if the row has no vector.
        self._scales = np.zeros(row_count, np.float32)
        self._sum = np.zeros(width)
        self._count = 0

    @property
    def width(self) -> int:
        """Returns how many numbers a vector has."""
        return self._codes.shape[1]

    @property
    def is_known(self) -> np.ndarray:
        """Returns which rows have a vector."""
        return self._scales > 0

    def put(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Gives each of these rows its vector. A feature map is averaged over all but its channels.

        A vector that is all zeros or not finite has no direction, and its row stays without one.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            vectors = values.reshape(len(rows), -1, self.width).mean(axis=1, dtype=np.float32)
        peaks = np.abs(vectors).max(axis=1)
        is_usable = np.isfinite(peaks) & (peaks > 0)
        codes = np.rint(vectors[is_usable] / peaks[is_usable, None] * _LARGEST_CODE)
        scales = 1 / np.linalg.norm(codes, axis=1)
        self._codes[rows[is_usable]] = codes
        self._scales[rows[is_usable]] = scales
        self._sum += scales @ codes
        self._count += len(codes)

    def load(self, folder: str, stats: Stats, ids: tables.Column, rows: np.ndarray) -> None:
        """Gives each of `rows` the embedding that a data set has for the id at the same index."""
        values = attached.Values(folder, stats, COLUMN)
        row_by_position = np.full(stats.attached[COLUMN].count, -1)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            positions = values.find(ids[start : start + _ROWS_AT_ONCE])
            found = np.flatnonzero(positions >= 0)
            row_by_position[positions[found]] = rows[start + found]
        for start, chunk in values.chunks():
            chunk_rows = row_by_position[start : start + len(chunk)]
            is_wanted = chunk_rows >= 0
            if is_wanted.any():
                self.put(chunk_rows[is_wanted], chunk[is_wanted])

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        """Returns these rows' vectors, less the mean of all, with a length of 1.

        What all images have in common would otherwise make up most of every cosine.
        """
        vectors = self._codes[rows].astype(np.float32)
        vectors *= self._scales[rows, None]
        vectors -= (self._sum / self._count).astype(np.float32)
        vectors /= np.sqrt(np.einsum("rn,rn->r", vectors, vectors))[:, None] + 1e-6
        return vectors
