"""All that is decided on rows alone: class edits, splits, folds, exclusions and caps."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
from apache_beam.pvalue import PCollection

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.samples import RowBatcher, to_row
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.base import join_base
from beam_pipeline.pipeline.read import read_upstream
from beam_pipeline.pipeline.steps import Outputs, Side
from beam_pipeline.sample import tables
from beam_pipeline.sample.class_edits import ClassEdits
from beam_pipeline.selection import class_edits, exclusion, rules, thresholds, user_samples
from beam_pipeline.selection.base import Base
from beam_pipeline.selection.exclusion import Exclusion
from beam_pipeline.selection.rules import Cap, Partition
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.selection.thresholds import Ranked, Thresholds
from beam_pipeline.sources.scan_result import ScanResult

_SCAN_RESULT = {"scan_result": ScanResult}
# The ids of a user's own samples are compared in this many buckets.
_ID_BUCKETS = 64


class Selected(NamedTuple):
    # Those that are left out have a status, and all others are pending.
    rows: PCollection
    scan_result: list[PCollection]
    ignored: list[PCollection]
    stats: Side
    base: Side | None
    edits: Side | None
    exclusion: Side | None


def select(samples: PCollection, config: Config, may_write: bool) -> Selected:
    pipeline, options = samples.pipeline, config.view(SelectionOptions)
    read, scan_result, ignored = read_upstream(samples)
    rows = read[0] if read else _rows_of_user(samples, scan_result)
    base = edits = excluded = None
    if class_edits.are_asked_for(options):
        edits = steps.computed(pipeline, "ReadEdits", class_edits.read_edits, options)
        sums = _SCAN_RESULT | {"stats": SampleStats}
        counted = steps.for_each(rows, "EditClasses", _edit, edits, tags=["rows"], sums=sums)
        rows = counted["rows"]
        scan_result.append(counted["scan_result"])
    else:
        counted = steps.for_each(rows, "Count", _count, sums={"stats": SampleStats})
    stats = steps.total(SampleStats, counted["stats"])
    if config.base or rules.partitions(options) or rules.caps(options):
        # Each worker would otherwise add them up again.
        stats = steps.computed(pipeline, "SumCounts", copy.copy, stats)
    if config.base:
        rows, base, losses = join_base(rows, stats, config, may_write)
        scan_result += losses
    if options.group_by and (base or rules.partitions(options)):
        dealt = steps.for_each(rows, "DealGroups", _partition_groups, stats, tags=["rows"])["rows"]
        rows = steps.for_each_key(dealt, "Groups", _gather_groups, tags=["rows"])["rows"]
    for rule in rules.partitions(options):
        rows = _apply_rule(rows, rule, stats)
    if options.exclude:
        rows, excluded = _exclude(rows, options, stats, base, scan_result)
    for cap in rules.caps(options):
        rows = _apply_rule(rows, cap, stats)
    return Selected(rows, scan_result, ignored, stats, base, edits, excluded)


def _count(rows: pa.Table) -> Outputs:
    yield "stats", rows


def _rows_of_user(samples: PCollection, scan_result: list[PCollection]) -> PCollection:
    """Returns rows of a user's own samples. The check of their ids joins the `scan_result`."""
    made = steps.for_each_plain(samples, "CheckSamples", _CheckSamples(), tags=["rows", "ids"])
    scan_result += steps.for_each_key(
        made["ids"], "CheckIds", _check_ids, sums=_SCAN_RESULT
    ).values()
    return made["rows"]


class _CheckSamples(steps.Stateful):
    def start(self) -> None:
        self._batcher = RowBatcher()

    def __call__(self, sample: Any, *_: Any) -> Outputs:
        return self._outputs(self._batcher.add(to_row(user_samples.checked(sample))))

    def finish(self) -> Outputs:
        return self._outputs(self._batcher.flush())

    def _outputs(self, ready: list[pa.Table]) -> Outputs:
        for rows in ready:
            yield "rows", rows
            shares = tables.by_hash(rows.select(["id", "source"]), rows["id"], _ID_BUCKETS)
            yield from (("ids", *share) for share in shares)


def _check_ids(_: int, bucket: Iterable[pa.Table]) -> None:
    user_samples.refuse_repeats(bucket)


def _edit(rows: pa.Table, edits: ClassEdits) -> Outputs:
    yield "stats", set(manifest.classes_of(rows).names)
    rows, diagnostics = class_edits.edit(rows, edits)
    yield from (("rows", rows), ("stats", rows), ("scan_result", diagnostics))


def _partition_groups(rows: pa.Table, stats: SampleStats) -> Outputs:
    return (("rows", *share) for share in rules.partition_groups(rows, stats.total))


def _gather_groups(_: int, shares: Iterable[pa.Table]) -> Outputs:
    """From here on, each table has all of its groups' rows."""
    yield "rows", tables.concat(shares)


def _apply_rule(rows: PCollection, rule: Partition | Cap, stats: Side) -> PCollection:
    name = rule.purpose
    ranked = steps.for_each(rows, f"{name}/Rank", _rank, rule, stats, tags=["ranked", "places"])
    found = steps.for_each_key(ranked["places"], f"{name}/Cut", _find, rule, tags=["found"])
    cuts = steps.total(Thresholds, found["found"])
    return steps.for_each(ranked["ranked"], f"{name}/Apply", _assign, rule, cuts, tags=["rows"])[
        "rows"
    ]


def _rank(rows: pa.Table, rule: Partition | Cap, stats: SampleStats) -> Outputs:
    ranked = rule.rank(rows, stats.classes)
    yield "ranked", ranked
    yield from (("places", *share) for share in thresholds.partition(ranked, stats.total))


def _find(_: int, bucket: Iterable[pa.Table], rule: Partition | Cap) -> Outputs:
    yield "found", thresholds.find(bucket, rule.ranks)


def _assign(ranked: Ranked, rule: Partition | Cap, found: Thresholds) -> Outputs:
    yield "rows", rule.apply(ranked, found)


def _exclude(
    rows: PCollection,
    options: SelectionOptions,
    stats: Side,
    base: Side | None,
    scan_result: list[PCollection],
) -> tuple[PCollection, Side]:
    """Returns the rows and the `Exclusion`. The check of its ids joins the `scan_result`."""
    listed = steps.computed(rows.pipeline, "ReadExclusion", _read_exclusion, options, stats, base)
    applied = steps.for_each(
        rows, "Exclude", _apply_exclusion, listed, tags=["rows", "found", "ids"]
    )
    check = (
        _check_exclusion,
        listed,
        steps.each(applied["found"]),
        steps.each(applied["ids"]),
        options,
    )
    scan_result += steps.once(rows.pipeline, "CheckExclusion", *check, sums=_SCAN_RESULT).values()
    return applied["rows"], listed


def _read_exclusion(options: SelectionOptions, stats: SampleStats, base: Base | None) -> Exclusion:
    return exclusion.read_exclusion(options, stats.padded_ids, base)


def _apply_exclusion(rows: pa.Table, listed: Exclusion) -> Outputs:
    yield "ids", rows.select(["id"]).filter(manifest.is_pending(rows))
    yield from zip(("rows", "found"), exclusion.apply(rows, listed), strict=True)


def _check_exclusion(
    listed: Exclusion, found: Iterable[set[str]], ids: Iterable[pa.Table], options: SelectionOptions
) -> Outputs:
    yield "scan_result", exclusion.check_matches(listed, set().union(*found), ids, options)
