"""Adds the steps that need only rows: class edits, splits, folds, exclusions and caps.

The `selection` package does the work. A step is added only if an option asks for it.
"""

import copy
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
from apache_beam.pvalue import PCollection

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SelectionOptions, SourceOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.samples import RowBatcher, to_row
from beam_pipeline.errors import DataError
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.base import join_base
from beam_pipeline.pipeline.read import read_upstream
from beam_pipeline.pipeline.steps import Outputs, SideInput
from beam_pipeline.sample import Sample, tables
from beam_pipeline.sample.class_edits import ClassEdits
from beam_pipeline.selection import class_edits, exclusion, rules, thresholds, user_samples
from beam_pipeline.selection.base import Base
from beam_pipeline.selection.exclusion import Exclusion
from beam_pipeline.selection.groups import GroupPartition
from beam_pipeline.selection.rules import Cap, Partition
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.selection.thresholds import Ranked, Thresholds
from beam_pipeline.sources.containers.spill_file import SpillFile
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.sources.user_samples import accept_sample, with_group

_SCAN_RESULT_SUM = {"scan_result": ScanResult}
# The ids of a user's own samples are checked for repeats in this many buckets.
_ID_BUCKETS = 64
# The key of the one bucket in which all groups are divided.
_ALL_GROUPS = -1


class Selected(NamedTuple):
    """The outputs of `select`."""

    # Tables of all rows. A row that is left out has a status, and every other row is pending.
    rows: PCollection
    # Partial sums of the `ScanResult`.
    scan_results: list[PCollection]
    # Lists of ignored files.
    ignored: list[PCollection]
    # The `SampleStats` of the input.
    stats: SideInput
    # The `Base`, the `ClassEdits` and the `Exclusion`. Each is None if no option asks for it.
    base: SideInput | None
    edits: SideInput | None
    exclusion: SideInput | None


def select(samples: PCollection, config: Config, may_write: bool) -> Selected:
    """Adds the steps that assign rows to splits and mark the rows that are left out.

    `samples` is the output of `ReadRows` or `ReadSamples`, or any collection of `Sample`s. With
    `may_write`, an update in place first finishes a commit that a killed run left in the base.

    The result holds the rows, and the scan results and side inputs that later steps need.
    """
    pipeline = samples.pipeline
    options = config.view(SelectionOptions)
    read = read_upstream(samples)
    scan_results = read.scan_results
    if read.rows:
        rows = read.rows[0]
    else:
        rows, id_check = _add_user_samples(samples, config.view(SourceOptions))
        scan_results.append(id_check)

    edits = None
    if class_edits.are_asked_for(options):
        edits = steps.computed(pipeline, "ReadEdits", class_edits.read_edits, options)
        sums = _SCAN_RESULT_SUM | {"stats": SampleStats}
        counted = steps.for_each(rows, "EditClasses", _edit, edits, tags=["rows"], sums=sums)
        rows = counted["rows"]
        scan_results.append(counted["scan_result"])
    else:
        counted = steps.for_each(rows, "Count", _count, sums={"stats": SampleStats})
    stats = steps.total(SampleStats, counted["stats"])
    if config.base or rules.partitions(options) or rules.caps(options):
        # Merge the partial sums once here. Otherwise every worker would merge them again.
        stats = steps.computed(pipeline, "SumCounts", copy.copy, stats)

    base = None
    if config.base:
        rows, base, losses = join_base(rows, stats, config, may_write)
        scan_results += losses
    for rule in rules.partitions(options):
        rows, divided_groups = _add_rule(rows, rule, stats, options)
        scan_results.append(divided_groups)

    excluded = None
    if options.exclude:
        excluded = steps.computed(pipeline, "ReadExclusion", _read_exclusion, options, stats, base)
        rows, exclusion_check = _add_exclusion(rows, excluded, options)
        scan_results.append(exclusion_check)
    for cap in rules.caps(options):
        rows, _ = _add_rule(rows, cap, stats, options)

    return Selected(
        rows=rows,
        scan_results=scan_results,
        ignored=read.ignored,
        stats=stats,
        base=base,
        edits=edits,
        exclusion=excluded,
    )


def _add_user_samples(
    samples: PCollection, options: SourceOptions
) -> tuple[PCollection, PCollection]:
    """Adds the steps that check a user's own samples and turn them into tables of rows.

    Returns the rows, and an empty collection of scan results from the check for repeated ids. A
    step that reads the scan results therefore waits for that check.
    """
    check = _CheckSamples(options)
    checked = steps.for_each_plain(samples, "CheckSamples", check, tags=["rows", "ids"])
    id_check = steps.for_each_key(checked["ids"], "CheckIds", _check_ids, sums=_SCAN_RESULT_SUM)
    return checked["rows"], id_check["scan_result"]


class _CheckSamples(steps.Stateful):
    """A step function that checks samples, and yields tables of their `rows` and their `ids`."""

    def __init__(self, options: SourceOptions) -> None:
        self._options = options

    def start(self) -> None:
        self._batcher = RowBatcher()
        # Nothing tells one bundle from another, so each spills to files of a random name.
        self._spill_file = SpillFile(self._options, uuid.uuid4().hex)

    def __call__(self, sample: Any, *_: Any) -> Outputs:
        if not isinstance(sample, Sample):
            raise DataError(f"WriteDataset was given {sample!r}.\nGive it only Sample objects.")
        sample = with_group(accept_sample(sample, self._spill_file), self._options.group_by)
        return self._outputs(self._batcher.add(to_row(sample)))

    def finish(self) -> Outputs:
        """Yields the `rows` and `ids` of the samples that are still in the batcher."""
        self._spill_file.close()
        return self._outputs(self._batcher.flush())

    def _outputs(self, full_tables: list[pa.Table]) -> Outputs:
        """Yields each table under `rows`, and its ids and sources under `ids`, keyed by bucket."""
        for rows in full_tables:
            yield "rows", rows
            ids = rows.select(["id", "source"])
            for bucket, bucket_ids in tables.partition_by_hash(ids, rows["id"], _ID_BUCKETS):
                yield "ids", bucket, bucket_ids


def _check_ids(_: int, bucket: Iterable[pa.Table]) -> None:
    user_samples.refuse_repeats(bucket)


def _count(rows: pa.Table) -> Outputs:
    """Yields the rows under `stats`, whose sum is a `SampleStats`."""
    yield "stats", rows


def _edit(rows: pa.Table, edits: ClassEdits) -> Outputs:
    """Renames and drops classes, and yields the edited table under `rows`.

    Under `stats`, it yields the classes' old names and the edited rows, to be counted. It yields
    the diagnostics of the edits under `scan_result`.
    """
    # `SampleStats` takes a set as the names that the classes had before the edits.
    yield "stats", set(manifest.classes_of(rows).names)
    rows, diagnostics = class_edits.edit(rows, edits)
    yield "rows", rows
    yield "stats", rows
    yield "scan_result", diagnostics


def _add_rule(
    rows: PCollection, rule: Partition | Cap, stats: SideInput, options: SelectionOptions
) -> tuple[PCollection, PCollection]:
    """Adds the three steps that apply a rule for splits, folds or a cap.

    Rank gives each row a sort key. Cut shuffles only those keys, and finds the thresholds between
    which the wanted numbers of rows lie. Apply compares each row's key with the thresholds.

    Returns the rows, and the scan results that count the groups which the base has divided.
    """
    name = rule.purpose
    is_first = [rule] == rules.partitions(options)[:1]
    ranked = steps.for_each(
        rows, f"{name}/Rank", _rank, rule, stats, is_first, tags=["ranked", "sort_keys"]
    )
    cut = steps.for_each_key(
        ranked["sort_keys"],
        f"{name}/Cut",
        _find_thresholds,
        rule,
        options,
        tags=["thresholds"],
        sums=_SCAN_RESULT_SUM,
    )
    all_thresholds = steps.total(Thresholds, cut["thresholds"])
    applied = steps.for_each(
        ranked["ranked"], f"{name}/Apply", _apply_rule, all_thresholds, tags=["rows"]
    )
    return applied["rows"], cut["scan_result"]


def _rank(rows: pa.Table, rule: Partition | Cap, stats: SampleStats, is_first: bool) -> Outputs:
    """Yields the rule with the ranked rows under `ranked`, and the ranks under `sort_keys`.

    The sort keys are keyed by a bucket that holds whole strata, or that holds all groups.
    """
    if is_first:
        rows = rules.note_stated_splits(rows)
    if stats.grouped and isinstance(rule, Partition):
        group_rule = GroupPartition(rule)
        ranked = group_rule.rank(rows)
        yield "ranked", (group_rule, ranked)
        yield "sort_keys", _ALL_GROUPS, ranked.ranks
        return
    ranked = rule.rank(rows, stats.classes)
    yield "ranked", (rule, ranked)
    for bucket, sort_keys in thresholds.partition(ranked, stats.total):
        yield "sort_keys", bucket, sort_keys


def _find_thresholds(
    key: int, bucket: Iterable[pa.Table], rule: Partition | Cap, options: SelectionOptions
) -> Outputs:
    """Yields under `thresholds` the sort keys at which the rule cuts one bucket's strata.

    For groups, it also yields the count of the divided ones under `scan_result`.
    """
    if key == _ALL_GROUPS and isinstance(rule, Partition):
        chosen, diagnostics = GroupPartition(rule).choose(bucket, options.input, options.accept)
        yield "thresholds", chosen
        yield "scan_result", diagnostics
    else:
        yield "thresholds", thresholds.find(bucket, rule.ranks)


def _apply_rule(
    rule_and_rows: tuple[Partition | GroupPartition | Cap, Ranked], all_thresholds: Thresholds
) -> Outputs:
    """Yields the rows under `rows`, with the split, fold or cap that the thresholds give them."""
    rule, ranked = rule_and_rows
    yield "rows", rule.apply(ranked, all_thresholds)


def _add_exclusion(
    rows: PCollection, excluded: SideInput, options: SelectionOptions
) -> tuple[PCollection, PCollection]:
    """Adds the steps that drop the rows that --exclude lists.

    Returns the rows, and the scan result of the check for listed ids that match no image.
    """
    applied = steps.for_each(
        rows, "Exclude", _apply_exclusion, excluded, tags=["rows", "matched", "ids"]
    )
    checked = steps.once(
        rows.pipeline,
        "CheckExclusion",
        _check_exclusion,
        excluded,
        steps.all_values(applied["matched"]),
        steps.all_values(applied["ids"]),
        options,
        sums=_SCAN_RESULT_SUM,
    )
    return applied["rows"], checked["scan_result"]


def _read_exclusion(options: SelectionOptions, stats: SampleStats, base: Base | None) -> Exclusion:
    return exclusion.read_exclusion(options, stats.padded_ids, base)


def _apply_exclusion(rows: pa.Table, excluded: Exclusion) -> Outputs:
    """Yields the table under `rows`, with the images that --exclude lists marked as dropped.

    For `_check_exclusion`, it yields the ids of all rows that were pending under `ids`, and the set
    of excluded ids that matched an image under `matched`.
    """
    yield "ids", rows.select(["id"]).filter(manifest.is_pending(rows))
    rows, matched = exclusion.apply(rows, excluded)
    yield "rows", rows
    yield "matched", matched


def _check_exclusion(
    excluded: Exclusion,
    matched: Iterable[set[str]],
    ids: Iterable[pa.Table],
    options: SelectionOptions,
) -> Outputs:
    """Yields diagnostics under `scan_result`, which warn of any listed ids that match no image.

    If no id of a new list matches, it raises the `unmatched_ids` stop instead.
    """
    all_matched = set().union(*matched)
    yield "scan_result", exclusion.check_matches(excluded, all_matched, ids, options)
