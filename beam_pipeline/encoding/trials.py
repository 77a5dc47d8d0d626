"""Encodes a sample of the images, in memory, and scales what it sees up to the whole."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import manifest, spans
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.reuse import encode_rows
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import tables
from beam_pipeline.selection.size_sampler import Band, SizeSampler


class Trial(NamedTuple):
    """The images that were tried for one band."""

    band: Band
    rows: pa.Table
    # This has the length of each row's record, or 0, with a column for each size.
    record_bytes: np.ndarray
    # An image that keeps its size takes bytes in proportion to its file. A resized one does not.
    is_resized: bool

    @property
    def weight(self) -> float:
        """Returns how many images of the input each row stands for."""
        return self.band.images.total() / len(self.rows)

    def source_bytes(self) -> float:
        return self.band.source_bytes.total() or self.weight * self._bytes_tried

    def stored_bytes(self, split: str, size: int) -> float:
        """Estimates the bytes of the band's records in one split, at the size of this number."""
        lengths, band = self.record_bytes[:, size], self.band
        if self.weight == 1:
            return int(lengths[tables.is_in(self.rows["split"], [split])].sum())
        if not self.is_resized and band.source_bytes[split] and lengths.any():
            return band.source_bytes[split] * float(lengths.sum()) / self._bytes_tried
        return band.images[split] * float(lengths.mean())

    def variance(self) -> float:
        """Returns that of the estimate for all of the band's records."""
        lengths, images = self.record_bytes.sum(axis=1), self.band.images.total()
        spread = lengths.std(ddof=1) if len(lengths) > 1 else lengths.mean()
        return float(images * (images - len(lengths)) * spread**2 / len(lengths))

    @property
    def _bytes_tried(self) -> int:
        return int(tables.numbers(self.rows["source_bytes"]).sum())


def run_trials(sampler: SizeSampler, spec: EncodeSpec, cores: int) -> list[Trial]:
    drawn, sizes = sampler.draw(), len(spec.options.size_names)
    rows = tables.concat(rows for _, rows in drawn)
    rows = tables.with_columns(rows, {"split": manifest.splits_of(rows)})
    with contextlib.closing(Encoder(spec, cores)) as encoder:
        rows = encode_rows(encoder, rows)
    lengths = np.zeros((len(rows), sizes), int)
    lengths[manifest.is_written(rows)] = spans.lengths(rows, sizes)
    trials, start = [], 0
    for band, its_rows in drawn:
        own = slice(start, start + len(its_rows))
        trials.append(Trial(band, rows[own], lengths[own], bool(spec.options.image_size)))
        start = own.stop
    return trials


def total_bytes(trials: list[Trial]) -> tuple[float, float]:
    """Returns the estimated bytes of all records, and the standard error of that."""
    total = sum(
        trial.stored_bytes(split, size)
        for trial in trials
        for split in trial.band.images
        for size in range(trial.record_bytes.shape[1])
    )
    return total, math.sqrt(sum(trial.variance() for trial in trials))
