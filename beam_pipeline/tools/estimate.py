"""What `convert` would write and how long it would take, from exact counts and a few trials."""

import dataclasses
import itertools
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.dataset import changes
from beam_pipeline.dataset.manifest import REJECTED, WRITTEN
from beam_pipeline.dataset.stats import Changes, Split
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.pool import usable_cores
from beam_pipeline.encoding.trials import Trial, run_trials
from beam_pipeline.sample import tables
from beam_pipeline.sample.schema import Schema
from beam_pipeline.sample.split_names import TRAIN, split_order
from beam_pipeline.selection.forecast import Forecast
from beam_pipeline.sources.scan_result import Diagnostics, ScanResult
from beam_pipeline.writing.decision import Decision
from beam_pipeline.writing.shards import Sharding
from beam_pipeline.writing.update import Update

# What a run spends beside encoding: starting and publishing, each image's way through the graph,
# and writing each byte to a part and then to a shard. Fitted to local runs; that of a bucket is a
# guess.
_FIXED_SECONDS, _SECONDS_PER_IMAGE = 2.5, 0.0003
_BYTES_PER_SECOND = {False: 200e6, True: 30e6}


_SHOWN = ["status", "reason", "split", "stat_counts", "cpu_seconds"]
_SHOWN += ["source_format", "source_width", "source_height"]

Row = dict[str, Any]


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
    scan_result: ScanResult
    splits: dict[str, Split]
    shards: list[PlannedShards]
    images: int
    bytes_in: int
    seconds: float
    cores: int
    # These are the images that were encoded, each with the number that it stands for.
    tried: list[tuple[Row, float]]
    # As a run would sum them up.
    totals: WriteStats
    warnings: list[str] = field(default_factory=list)
    would_fail: bool = False
    # Against the base, if there is one, and about how many images would be decoded.
    changes: Changes | None = None
    decoded: int | None = None

    def take_base_into_account(self, update: Update, foreseen: Counter[str]) -> None:
        old, written = update.base.stats, foreseen.pop(WRITTEN, 0)
        self.changes = changes.summed(foreseen, written, self.schema.classes, old)
        keeps_pictures = update.reuse.images and old.manifest
        self.decoded = self.changes.added + self.changes.changed if keeps_pictures else written
        encoding = _cpu_seconds(self.tried) / self.cores
        self.seconds -= encoding * (1 - self.decoded / self.images)

    @property
    def notes(self) -> Diagnostics:
        return self.scan_result.diagnostics

    @property
    def bytes_out(self) -> int:
        return sum(shards.bytes for shards in self.shards)

    def rows(self) -> list[tuple[Row, float]]:
        """Those of the sample's images that would be written, with their weights."""
        return [(row, weight) for row, weight in self.tried if row["status"] == WRITTEN]

    def share_like(self, test: Callable[[Row], object]) -> float:
        """Of the input's images, how many would pass a test, to judge by the sample."""
        return sum(weight for row, weight in self.rows() if test(row)) / self.images

    @property
    def copies_sources(self) -> bool:
        """Whether the sample's JPEGs were all stored as they are."""
        return {dict(row["stat_counts"])["source/copied"] for row, _ in self.rows()} == {1}


def estimate(
    config: Config, decision: Decision, forecast: Forecast, listing_seconds: float
) -> Estimate:
    wanted, cores = decision.wanted, min(config.workers or sys.maxsize, usable_cores())
    stored, schema, images = wanted.spec.options, wanted.spec.schema, wanted.counts.images
    started = time.monotonic()
    # A large run decodes few records again for its statistics, so the sample must not either.
    spec = dataclasses.replace(wanted.spec, audit_every=sys.maxsize)
    trials = run_trials(decision.measures.sampler, spec, cores)
    tried = [
        (row, trial.weight) for trial in trials for row in tables.dicts(trial.rows.select(_SHOWN))
    ]
    waited = time.monotonic() - started - sum(row["cpu_seconds"] or 0 for row, _ in tried) / cores
    totals = _foreseen(forecast.totals, trials, tried)
    names = sorted(filter(totals.written, {split for split, _ in totals.counts}), key=split_order)
    splits = {name: forecast.totals.split(name, schema.classes) for name in names}
    sharding, shards = Sharding.of(wanted.options, stored), []
    for (place, size), name in itertools.product(enumerate(stored.size_names), names):
        total = round(sum(trial.stored_bytes(name, place) for trial in trials))
        count = sharding.shard_count(total, splits[name].count)
        shards.append(PlannedShards(name, size, count, total))
    # Reading runs ahead of encoding, so the slower of the two decides.
    reading = waited * images / len(tried) if any(map(storage.is_remote, config.inputs)) else 0
    writing = sum(s.bytes for s in shards) / _BYTES_PER_SECOND[storage.is_remote(config.output)]
    seconds = _FIXED_SECONDS + listing_seconds + images * _SECONDS_PER_IMAGE
    made = Estimate(
        config=config,
        schema=schema,
        scan_result=decision.scan_result,
        splits=splits,
        shards=shards,
        images=images,
        bytes_in=round(sum(trial.source_bytes() for trial in trials)),
        seconds=seconds + max(_cpu_seconds(tried) / cores, reading) + writing,
        cores=cores,
        tried=tried,
        totals=totals,
    )
    if decision.update:
        made.take_base_into_account(decision.update, forecast.changes)
    return made


def _cpu_seconds(tried: list[tuple[Row, float]]) -> float:
    return sum(weight * (row["cpu_seconds"] or 0) for row, weight in tried)


def _foreseen(exact: WriteStats, trials: list[Trial], tried: list[tuple[Row, float]]) -> WriteStats:
    """The exact counts of the metadata, and the sample's own scaled up."""
    totals = WriteStats.of(TRAIN, tables.concat(trial.rows for trial in trials))
    scaled: defaultdict[tuple[str, str], float] = defaultdict(float)
    for row, weight in tried:
        counts = row["stat_counts"]
        if row["status"] != WRITTEN:
            counts = [(f"{'reject' if row['status'] == REJECTED else 'drop'}/{row['reason']}", 1)]
        for key, count in counts:
            if not key.startswith(("object/", "held/")):
                scaled[row["split"], key] += weight * count
    totals.counts = exact.counts + Counter({key: round(count) for key, count in scaled.items()})
    # A split whose every image was tried may turn out empty.
    by_split = Counter(row["split"] for row, _ in tried)
    for split in by_split.keys() - {row["split"] for row, _ in tried if row["status"] == WRITTEN}:
        if exact.written(split) <= by_split[split]:
            del totals.counts[split, "images/written"]
    return totals
