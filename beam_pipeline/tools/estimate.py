"""Estimates what `convert` would write and how long it would take.

The estimate combines exact counts from the metadata with a trial encoding of a sample of images.
"""

import dataclasses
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

# These are the costs of a run besides encoding. They were fitted to local runs, except for the
# speed of a bucket, which is a guess.
# Starting and publishing.
_FIXED_SECONDS = 2.0
# One image's way through the Beam graph.
_SECONDS_PER_IMAGE = 0.0003
# Writing each byte to a part and then to a shard.
_LOCAL_BYTES_PER_SECOND = 200e6
_BUCKET_BYTES_PER_SECOND = 30e6

# The manifest columns that are kept for each sampled image.
_TRIAL_COLUMNS = [
    "status",
    "reason",
    "split",
    "stat_counts",
    "cpu_seconds",
    "source_format",
    "source_width",
    "source_height",
]

Row = dict[str, Any]
# The row of each sampled image, with its weight: the number of input images that it stands for.
WeightedRows = list[tuple[Row, float]]


class PlannedShards(NamedTuple):
    """The estimated number of shards, and their total bytes, for one split at one stored size."""

    split: str
    size: str
    shards: int
    bytes: int


@dataclass
class Estimate:
    """A prediction of what `convert` would write, which `plan` returns.

    Counts are exact, except that rejects and duplicates show only when every file is read. Bytes,
    shards and seconds are estimates.

    Attributes:
        config: The options of the conversion.
        schema: The classes and the other properties that all records would share.
        scan_result: What the scan of the input found, besides the images.
        splits: The image and class counts of each split, by its name.
        shards: The shard count and the bytes of each split at each stored size.
        images: The number of images that would be encoded.
        bytes_in: The total size of their source files.
        seconds: How long the run would take on this machine.
        cores: The number of cores that `seconds` assumes.
        tried: The row of each image that was encoded as a trial, with the number of images that
            it stands for.
        totals: The statistics that a run would add up.
        warnings: What the run would warn about or refuse, and advice on the options.
        would_fail: Whether the run would fail, stop or refuse the output folder.
        changes: The changes against the base data set, or None if there is no base.
        decoded: About how many images an update would decode, or None if there is no base.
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
    tried: WeightedRows
    totals: WriteStats
    warnings: list[str] = field(default_factory=list)
    would_fail: bool = False
    changes: Changes | None = None
    decoded: int | None = None

    def take_base_into_account(self, update: Update, change_counts: Counter[str]) -> None:
        """Sets `changes` and `decoded`, and subtracts the encoding time of reused images.

        This removes the count of written images from `change_counts`.
        """
        base_stats = update.base.stats
        written = change_counts.pop(WRITTEN, 0)
        self.changes = changes.summarize(change_counts, written, self.schema.classes, base_stats)
        if update.reuse.images and base_stats.manifest:
            self.decoded = self.changes.added + self.changes.changed
        else:
            self.decoded = written
        encoding_seconds = _cpu_seconds(self.tried) / self.cores
        reused_share = 1 - self.decoded / self.images
        self.seconds -= encoding_seconds * reused_share

    @property
    def diagnostics(self) -> Diagnostics:
        """Returns what the scan of the input dropped, repaired and ignored."""
        return self.scan_result.diagnostics

    @property
    def bytes_out(self) -> int:
        """Returns the estimated size of all shards, in bytes."""
        return sum(shards.bytes for shards in self.shards)

    @property
    def is_sampled(self) -> bool:
        """Returns whether only some of the images were encoded as a trial."""
        return len(self.tried) < self.images

    def written_rows(self) -> WeightedRows:
        """Returns the rows and weights of the sampled images that would be written."""
        return [(row, weight) for row, weight in self.tried if row["status"] == WRITTEN]

    def share_where(self, test: Callable[[Row], object]) -> float:
        """Returns the estimated share of all images that would be written and pass `test`.

        `test` is called with an image's row.
        """
        return sum(weight for row, weight in self.written_rows() if test(row)) / self.images

    @property
    def copies_sources(self) -> bool:
        """Returns whether all written images of the sample were stored without re-encoding."""
        copied = {dict(row["stat_counts"])["source/copied"] for row, _ in self.written_rows()}
        return copied == {1}


def estimate(
    config: Config, decision: Decision, forecast: Forecast, listing_seconds: float
) -> Estimate:
    """Encodes a sample of the images, and returns the results scaled up to the whole input.

    `listing_seconds` is how long the scan of the input took, which a real run would repeat.
    """
    wanted = decision.wanted
    image_count = wanted.counts.images
    schema = wanted.spec.schema
    cores = min(config.workers or sys.maxsize, usable_cores())

    started = time.monotonic()
    # A large run decodes few records again for its statistics, so the sample must not either.
    spec = dataclasses.replace(wanted.spec, audit_every=sys.maxsize)
    trials = run_trials(decision.measures.sampler, spec, cores)
    tried: WeightedRows = []
    for trial in trials:
        tried += [(row, trial.weight) for row in tables.dicts(trial.rows.select(_TRIAL_COLUMNS))]
    trial_seconds = time.monotonic() - started
    waiting_seconds = trial_seconds - sum(row["cpu_seconds"] or 0 for row, _ in tried) / cores

    totals = _predicted_totals(forecast.totals, trials, tried)
    all_splits = {split for split, _ in totals.counts}
    split_names = sorted(filter(totals.written, all_splits), key=split_order)
    splits = {name: forecast.totals.split(name, schema.classes) for name in split_names}
    shards = _planned_shards(decision, trials, splits)

    reading_seconds = 0.0
    if any(map(storage.is_remote, config.inputs)):
        reading_seconds = waiting_seconds * image_count / len(tried)
    encoding_seconds = _cpu_seconds(tried) / cores
    seconds = _FIXED_SECONDS + listing_seconds + image_count * _SECONDS_PER_IMAGE
    # Reading runs ahead of encoding, so the slower of the two decides.
    seconds += max(encoding_seconds, reading_seconds)
    seconds += _writing_seconds(shards, config.output)

    plan = Estimate(
        config=config,
        schema=schema,
        scan_result=decision.scan_result,
        splits=splits,
        shards=shards,
        images=image_count,
        bytes_in=round(sum(trial.source_bytes() for trial in trials)),
        seconds=seconds,
        cores=cores,
        tried=tried,
        totals=totals,
    )
    if decision.update:
        plan.take_base_into_account(decision.update, forecast.changes)
    return plan


def _planned_shards(
    decision: Decision, trials: list[Trial], splits: dict[str, Split]
) -> list[PlannedShards]:
    """Returns the predicted number of shards and of bytes for each stored size and split."""
    record_options = decision.wanted.spec.options
    sharding = Sharding.of(decision.wanted.options, record_options)
    shards = []
    for size_index, size in enumerate(record_options.size_names):
        for name, split in splits.items():
            total_bytes = round(sum(trial.stored_bytes(name, size_index) for trial in trials))
            shard_count = sharding.shard_count(total_bytes, split.count)
            shards.append(
                PlannedShards(split=name, size=size, shards=shard_count, bytes=total_bytes)
            )
    return shards


def _writing_seconds(shards: list[PlannedShards], output: str) -> float:
    total_bytes = sum(planned.bytes for planned in shards)
    if storage.is_remote(output):
        return total_bytes / _BUCKET_BYTES_PER_SECOND
    return total_bytes / _LOCAL_BYTES_PER_SECOND


def _cpu_seconds(tried: WeightedRows) -> float:
    """Returns the estimated CPU seconds to encode the whole input."""
    return sum(weight * (row["cpu_seconds"] or 0) for row, weight in tried)


def _predicted_totals(exact: WriteStats, trials: list[Trial], tried: WeightedRows) -> WriteStats:
    """Returns the sample's counts, scaled up by its weights, plus the metadata's exact counts."""
    totals = WriteStats.of(TRAIN, tables.concat(trial.rows for trial in trials))
    scaled: defaultdict[tuple[str, str], float] = defaultdict(float)
    for row, weight in tried:
        if row["status"] == WRITTEN:
            counts = row["stat_counts"]
        elif row["status"] == REJECTED:
            counts = [(f"reject/{row['reason']}", 1)]
        else:
            counts = [(f"drop/{row['reason']}", 1)]
        for key, count in counts:
            if not key.startswith(("object/", "held/")):
                scaled[row["split"], key] += weight * count
    totals.counts = exact.counts + Counter({key: round(count) for key, count in scaled.items()})

    # A split is empty if all of its images were tried and none of them would be written.
    tried_by_split = Counter(row["split"] for row, _ in tried)
    splits_with_records = {row["split"] for row, _ in tried if row["status"] == WRITTEN}
    for split in tried_by_split.keys() - splits_with_records:
        if exact.written(split) <= tried_by_split[split]:
            del totals.counts[split, "images/written"]
    return totals
