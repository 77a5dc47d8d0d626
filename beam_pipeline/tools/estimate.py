"""Encodes a sample of the input, in memory, and scales what it sees up to the whole."""

import contextlib
import itertools
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import EncodeOptions, WriteOptions
from beam_pipeline.dataset import changes
from beam_pipeline.dataset.manifest import REJECTED, WRITTEN, ManifestRow
from beam_pipeline.dataset.stats import Changes, Split
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.pool import usable_cores
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample.schema import Schema
from beam_pipeline.sample.split_names import TRAIN, split_order
from beam_pipeline.selection.size_sampler import Band, SizeSampler
from beam_pipeline.sources.findings import Diagnostics, Findings
from beam_pipeline.writing.identity import Recognised, WantedDataset
from beam_pipeline.writing.shards import Sharding
from beam_pipeline.writing.update import Update

# What a run spends beside encoding: starting and publishing, each image's way through the graph,
# and writing each byte to a part and then to a shard. Fitted to local runs; that of a bucket is a
# guess.
_FIXED_SECONDS, _SECONDS_PER_IMAGE = 2.5, 0.0003
_BYTES_PER_SECOND = {False: 200e6, True: 30e6}


class Trial(NamedTuple):
    """One image of the sample, and how many images of the input it stands for."""

    weight: float
    split: str
    source_bytes: int
    cpu_seconds: float
    row: ManifestRow
    record_bytes: list[int]


class PlannedShards(NamedTuple):
    split: str
    size: str
    shards: int
    bytes: int


@dataclass
class Estimate:
    """What `convert` would write. Counts are exact, but for rejects and duplicates.

    Those show only when every file is read. Bytes, shards and seconds are estimates.
    """

    config: Config
    schema: Schema
    findings: Findings
    splits: dict[str, Split]
    shards: list[PlannedShards]
    images: int
    bytes_in: int
    seconds: float
    cores: int
    trials: list[Trial]
    # As a run would sum them up.
    totals: WriteStats
    warnings: list[str] = field(default_factory=list)
    would_fail: bool = False
    # Against the base, if there is one, and about how many images would be decoded.
    changes: Changes | None = None
    decoded: int | None = None

    def wanted(self, units: list[Recognised]) -> WantedDataset:
        spec = EncodeSpec.of(self.config.view(EncodeOptions), self.schema, self.images)
        return WantedDataset(self.config.view(WriteOptions), spec, units, self.notes.dropped)

    def take_base_into_account(self, update: Update, foreseen: Counter[str]) -> None:
        old, written = update.base.stats, foreseen.pop(WRITTEN, 0)
        self.changes = changes.summed(foreseen, written, self.schema.classes, old)
        keeps_pictures = update.reuse.pictures and old.manifest
        self.decoded = self.changes.added + self.changes.changed if keeps_pictures else written
        encoding = sum(trial.weight * trial.cpu_seconds for trial in self.trials) / self.cores
        self.seconds -= encoding * (1 - self.decoded / self.images)

    @property
    def notes(self) -> Diagnostics:
        return self.findings.diagnostics

    @property
    def bytes_out(self) -> int:
        return sum(shards.bytes for shards in self.shards)

    def rows(self) -> list[tuple[ManifestRow, float]]:
        """Those of the sample's images that would be written, with their weights."""
        return [(t.row, t.weight) for t in self.trials if t.row.is_written]

    def share_like(self, test: Callable[[ManifestRow], object]) -> float:
        """Of the input's images, how many would pass a test, to judge by the sample."""
        return sum(weight for row, weight in self.rows() if test(row)) / self.images

    @property
    def copies_sources(self) -> bool:
        """Whether the sample's JPEGs were all stored as they are."""
        return {row.sums().counts["source/copied"] for row, _ in self.rows()} == {1}


def estimate(
    config: Config, sampler: SizeSampler, schema: Schema, findings: Findings, listing_seconds: float
) -> Estimate:
    stored, cores = config.view(EncodeOptions), min(config.workers or sys.maxsize, usable_cores())
    started = time.monotonic()
    # A large run decodes few records again for its statistics, so the sample must not either.
    tried = _try_bands(sampler, EncodeSpec(stored, schema, sys.maxsize, config.unpacked), cores)
    trials = [trial for _, its_trials in tried for trial in its_trials]
    waited = time.monotonic() - started - sum(trial.cpu_seconds for trial in trials) / cores
    totals = _foreseen(sampler.totals, trials)
    names = sorted(filter(totals.written, {split for split, _ in totals.counts}), key=split_order)
    splits = {name: sampler.totals.split(name, schema.classes) for name in names}
    sharding, shards = Sharding.of(config.view(WriteOptions), stored), []
    for (place, size), name in itertools.product(enumerate(stored.size_names), names):
        total = round(sum(_stored_bytes(*pair, name, place, stored) for pair in tried))
        count = sharding.shard_count(total, splits[name].count)
        shards.append(PlannedShards(name, size, count, total))
    images = sum(band.images.total() for band, _ in tried)
    encoding = sum(trial.weight * trial.cpu_seconds for trial in trials) / cores
    # Reading runs ahead of encoding, so the slower of the two decides.
    reading = waited * images / len(trials) if any(map(storage.is_remote, config.inputs)) else 0
    writing = sum(s.bytes for s in shards) / _BYTES_PER_SECOND[storage.is_remote(config.output)]
    seconds = _FIXED_SECONDS + listing_seconds + images * _SECONDS_PER_IMAGE
    seconds += max(encoding, reading) + writing
    bytes_in = round(sum(_source_bytes(*pair) for pair in tried))
    return Estimate(
        config, schema, findings, splits, shards, images, bytes_in, seconds, cores, trials, totals
    )


def _try_bands(
    sampler: SizeSampler, spec: EncodeSpec, cores: int
) -> list[tuple[Band, list[Trial]]]:
    drawn, tried = sampler.draw(), []
    with contextlib.closing(Encoder(spec, cores)) as encoder:
        results = encoder.encode([sample for _, samples in drawn for sample in samples])
        for band, samples in drawn:
            weight = band.images.total() / len(samples)
            trials = [
                Trial(weight, s.split or TRAIN, s.size, seconds, row, list(map(len, frames)))
                for s, (row, frames, _, seconds, _) in zip(samples, results, strict=False)
            ]
            tried.append((band, trials))
    return tried


def _foreseen(exact: WriteStats, trials: list[Trial]) -> WriteStats:
    """The exact counts of the metadata, and the sample's own scaled up."""
    totals = WriteStats.of(TRAIN, [trial.row for trial in trials])
    scaled: defaultdict[tuple[str, str], float] = defaultdict(float)
    for weight, split, _, _, row, _ in trials:
        counts = (
            row.sums().counts
            if row.is_written
            else {f"{'reject' if row.status == REJECTED else 'drop'}/{row.reason}": 1}
        )
        for key in (key for key in counts if not key.startswith(("object/", "held/"))):
            scaled[split, key] += weight * counts[key]
    totals.counts = exact.counts + Counter({key: round(count) for key, count in scaled.items()})
    # A split whose every image was tried may turn out empty.
    for split in {trial.split for trial in trials} - {t.split for t in trials if t.record_bytes}:
        if exact.written(split) <= sum(trial.split == split for trial in trials):
            del totals.counts[split, "images/written"]
    return totals


def _source_bytes(band: Band, trials: list[Trial]) -> float:
    return band.source_bytes.total() or sum(trial.weight * trial.source_bytes for trial in trials)


def _stored_bytes(
    band: Band, trials: list[Trial], split: str, size: int, options: EncodeOptions
) -> float:
    kept = [trial for trial in trials if trial.record_bytes]
    if len(trials) == band.images.total():  # All were encoded, so nothing needs scaling.
        return sum(trial.record_bytes[size] for trial in kept if trial.split == split)
    stored = sum(trial.record_bytes[size] for trial in kept)
    # An image that keeps its size takes bytes in proportion to its file. A resized one does not.
    if not options.image_size and band.source_bytes[split] and stored:
        return band.source_bytes[split] * stored / sum(trial.source_bytes for trial in trials)
    return band.images[split] * stored / len(trials)
