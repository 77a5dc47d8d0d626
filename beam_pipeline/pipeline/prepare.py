"""Adds the steps between selection and encoding.

`decide` works out which data set the run should write. `order` shuffles the rows into work units,
and compares them with the data set that the output may already hold.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
from apache_beam.pvalue import PCollection

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import EncodeOptions, SelectionOptions, WriteOptions
from beam_pipeline.dataset import manifest_files
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.select import Selected
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs, SideInput
from beam_pipeline.sample import tables
from beam_pipeline.selection import units
from beam_pipeline.selection.units import UnitKey
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.writing import commit, identity
from beam_pipeline.writing.decision import Decision, Measures, make_decision
from beam_pipeline.writing.identity import Candidate, WantedDataset


class Decided(NamedTuple):
    """The run's decision, and what the run found in its output at that time."""

    decision: Decision
    # The output's data set, if only its rows can show whether it is the wanted one.
    candidate: Candidate | None
    # Whether this run has just finished publishing what a killed run had claimed.
    has_resumed: bool


class Ordered(NamedTuple):
    """The outputs of `order`."""

    # The `WorkUnit`s, each with the key `ANYWHERE`.
    units: PCollection
    # A list of the `UnitSummary` of every unit.
    summaries: SideInput
    # The sum of `identity.count_matching_rows` over all buckets.
    matching_rows: SideInput


class _Target(NamedTuple):
    """The part of `Decided` that the steps of `order` need on every worker."""

    wanted: WantedDataset
    candidate: Candidate | None


def decide(selected: Selected, config: Config, may_write: bool) -> steps.Results:
    """Adds the steps that measure the selected rows and make the run's `Decision`.

    The result has one `Decided` under the tag `decided`. Its other tags are for `order`. Only with
    `may_write` does the run log what it found, raise stops, and finish a killed run's commit.
    """
    new_measures = functools.partial(Measures.seeded, config.seed)
    measured = steps.for_each(selected.rows, "Measure", _measure, sums={"measures": new_measures})
    views = (config.view(SelectionOptions), config.view(EncodeOptions), config.view(WriteOptions))
    return steps.once(
        selected.rows.pipeline,
        "Decide",
        _decide,
        may_write,
        # These are the arguments of `make_decision`.
        views,
        selected.stats,
        steps.total(ScanResult, *selected.scan_results),
        steps.total(new_measures, measured["measures"]),
        selected.base,
        selected.edits,
        selected.exclusion,
        tags=["decided", "target", "pieces"],
    )


def _measure(rows: pa.Table) -> Outputs:
    """Yields the rows under `measures`, whose sum is a `Measures`."""
    yield "measures", rows


def _decide(may_write: bool, *decision_arguments: Any) -> Outputs:
    """Makes the run's decision, and yields it under `decided` and its `_Target` under `target`.

    If the output holds a candidate, it yields the pieces of that manifest under `pieces`. With
    `may_write`, it first logs what it found, raises any stop, and finishes a killed run's commit.
    """
    decision = make_decision(*decision_arguments)
    wanted = decision.wanted
    has_resumed = False
    if may_write:
        decision.announce()
        decision.ask()
        with commit.refusal_leaves_no_work(wanted.options.unpacked):
            has_resumed = commit.try_to_finish(wanted.options.output)
    candidate = wanted.candidate()
    yield "decided", Decided(decision, candidate, has_resumed)
    yield "target", _Target(wanted, candidate)
    if candidate:
        for piece in manifest_files.independent_pieces(candidate.stats):
            yield "pieces", ANYWHERE, piece


def order(rows: PCollection, decisions: steps.Results, seed: int) -> Ordered:
    """Adds the steps that shuffle rows into work units by id hash, and returns their outputs.

    `decisions` is the result of `decide`. If that found a candidate in the output, the steps also
    count the rows that the candidate already has.
    """
    target = steps.only_value(decisions["target"])
    partitioned = steps.for_each(
        rows, "PartitionBlocks", _partition_blocks, target, seed, tags=["blocks"]
    )
    new = steps.for_each_key(
        partitioned["blocks"],
        "MakeUnits",
        _make_units,
        target,
        tags=["units", "summaries", "to_compare"],
    )
    old = steps.for_each_shuffled(
        decisions["pieces"], "ReadOutput", _read_output, target, tags=["to_compare"]
    )
    compared = steps.for_each_key(
        [new["to_compare"], old["to_compare"]], "Compare", _compare, target, tags=["matching"]
    )
    return Ordered(
        units=new["units"],
        summaries=steps.all_items(new["summaries"]),
        matching_rows=SideInput([compared["matching"]], sum),
    )


def _partition_blocks(rows: pa.Table, target: _Target, seed: int) -> Outputs:
    """Yields the rows under `blocks`, keyed by block, a range of consecutive work units."""
    wanted = target.wanted
    for block, block_rows in units.partition(rows, wanted.counts, seed, wanted.options.append):
        yield "blocks", block, block_rows


def _make_units(block: UnitKey, block_tables: Iterable[pa.Table], target: _Target) -> Outputs:
    """Cuts one block into work units, and yields the units, their summaries and rows to compare.

    Each `WorkUnit` goes under `units`, and one list of their summaries under `summaries`. If the
    output holds a candidate, the rows also go under `to_compare`, keyed by bucket, unless the block
    is one of left-out rows.
    """
    work_units = list(units.make_units(block, block_tables, target.wanted.counts))
    for unit in work_units:
        yield "units", ANYWHERE, unit
    yield "summaries", [unit.summary for unit in work_units]
    if target.candidate and not work_units[0].summary.is_left_out:
        rows = tables.concat(unit.rows for unit in work_units)
        yield from _partition_to_compare(rows, target.wanted)


def _read_output(piece: list[str], target: _Target) -> Outputs:
    """Yields one piece of the candidate's rows under `to_compare`, keyed by bucket."""
    assert target.candidate
    for rows in identity.read_candidate_rows(target.candidate, piece):
        yield from _partition_to_compare(rows, target.wanted)


def _partition_to_compare(rows: pa.Table, wanted: WantedDataset) -> Outputs:
    """Yields the rows under `to_compare`, keyed by a bucket that depends on their ids."""
    for bucket, bucket_rows in identity.partition(rows, wanted.counts.images):
        yield "to_compare", bucket, bucket_rows


def _compare(_: int, bucket: Iterable[pa.Table], target: _Target) -> Outputs:
    """Yields under `matching` the number of selected rows, or 0 if the candidate lacks one."""
    yield "matching", identity.count_matching_rows(bucket, target.wanted)
