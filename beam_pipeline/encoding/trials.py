"""Estimates the size of the output by encoding a random sample of the images in memory."""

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
from beam_pipeline.selection.size_sampler import SizeBand, SizeSampler


class Trial(NamedTuple):
    """The images that were encoded to represent one band of file sizes."""

    band: SizeBand
    rows: pa.Table
    # The length of each row's record, or 0 if it has none. There is a column for each stored size.
    record_bytes: np.ndarray
    # An image that keeps its size takes bytes in proportion to its file. A resized one does not.
    is_resized: bool

    @property
    def weight(self) -> float:
        """Returns how many images of the input each row stands for."""
        return self.band.images.total() / len(self.rows)

    def source_bytes(self) -> float:
        """Returns the bytes of all files in the band, estimated if the listing gave no sizes."""
        return self.band.source_bytes.total() or self.weight * self._sampled_source_bytes

    def stored_bytes(self, split: str, size: int) -> float:
        """Returns the estimated bytes of the band's records in a split, at this size index."""
        lengths = self.record_bytes[:, size]
        if self.weight == 1:
            # Every image of the band was encoded, so the sum is exact.
            is_in_split = tables.is_in(self.rows["split"], [split])
            return int(lengths[is_in_split].sum())
        source_bytes = self.band.source_bytes[split]
        if not self.is_resized and source_bytes and lengths.any():
            return source_bytes * float(lengths.sum()) / self._sampled_source_bytes
        return self.band.images[split] * float(lengths.mean())

    def variance(self) -> float:
        """Returns the variance of the estimated bytes of the band, over all splits and sizes."""
        lengths = self.record_bytes.sum(axis=1)
        sampled = len(lengths)
        images = self.band.images.total()
        deviation = lengths.std(ddof=1) if sampled > 1 else lengths.mean()
        return float(images * (images - sampled) * deviation**2 / sampled)

    @property
    def _sampled_source_bytes(self) -> int:
        return int(tables.numbers(self.rows["source_bytes"]).sum())


def run_trials(sampler: SizeSampler, spec: EncodeSpec, cores: int) -> list[Trial]:
    """Encodes the sampler's images without writing them, and returns a trial for each band."""
    drawn = sampler.draw()
    size_count = len(spec.options.size_names)
    rows = tables.concat(band_rows for _, band_rows in drawn)
    rows = tables.with_columns(rows, {"split": manifest.splits_of(rows)})
    with contextlib.closing(Encoder(spec, cores)) as encoder:
        rows = encode_rows(encoder, rows)
    lengths = np.zeros((len(rows), size_count), int)
    lengths[manifest.is_written(rows)] = spans.lengths(rows, size_count)

    trials = []
    start = 0
    for band, band_rows in drawn:
        end = start + len(band_rows)
        trial = Trial(
            band=band,
            rows=rows[start:end],
            record_bytes=lengths[start:end],
            is_resized=bool(spec.options.image_size),
        )
        trials.append(trial)
        start = end
    return trials


def total_bytes(trials: list[Trial]) -> tuple[float, float]:
    """Returns the estimated bytes of all records, and the standard error of that estimate."""
    estimates = []
    for trial in trials:
        size_count = trial.record_bytes.shape[1]
        for split in trial.band.images:
            estimates += [trial.stored_bytes(split, size) for size in range(size_count)]
    variance = sum(trial.variance() for trial in trials)
    return sum(estimates), math.sqrt(variance)
