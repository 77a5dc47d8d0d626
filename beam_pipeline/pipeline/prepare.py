"""From selected rows to a decision, to work units, and to what the output has of those already."""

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
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs, Side
from beam_pipeline.sample import tables
from beam_pipeline.selection import rules, units
from beam_pipeline.selection.units import UnitKey
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.writing import commit, decision, identity
from beam_pipeline.writing.decision import Decision, Measures
from beam_pipeline.writing.identity import Candidate, WantedDataset


class Decided(NamedTuple):
    decision: Decision
    candidate: Candidate | None
    # Whether this run has just published what a killed one had claimed.
    has_resumed: bool


class Ordered(NamedTuple):
    units: PCollection
    # These stand for a list of all `UnitSummary`s, and for the sum of `identity.count_same`.
    summaries: Side
    same: Side


def decide(selected: Selected, config: Config, may_write: bool) -> dict[str, PCollection]:
    """Returns one `Decided`, and what `order` needs of it. Only a run that may write can stop."""
    empty = functools.partial(Measures.seeded, config.seed)
    has_old_groups = bool(config.base and config.group_by)
    sums: dict[str, Any] = {"measures": empty, "scan_result": ScanResult}
    measured = steps.for_each(selected.rows, "Measure", _measure, has_old_groups, sums=sums)
    known = (
        (config.view(SelectionOptions), config.view(EncodeOptions), config.view(WriteOptions)),
        selected.stats,
        steps.total(ScanResult, *selected.scan_result, measured["scan_result"]),
        steps.total(empty, measured["measures"]),
        selected.base,
        selected.edits,
        selected.exclusion,
    )
    tags = ["decided", "wanted", "pieces"]
    return steps.once(selected.rows.pipeline, "Decide", _decide, may_write, *known, tags=tags)


def _measure(rows: pa.Table, has_old_groups: bool) -> Outputs:
    yield "measures", rows
    if has_old_groups:
        yield "scan_result", rules.divided_groups(rows)


def _decide(may_write: bool, *known: Any) -> Outputs:
    made, has_resumed = decision.decide(*known), False
    wanted = made.wanted
    if may_write:
        made.announce()
        made.ask()
        with commit.refusal_leaves_no_work(wanted.options.unpacked):
            has_resumed = commit.try_to_finish(wanted.options.output)
    candidate = wanted.candidate()
    yield "decided", Decided(made, candidate, has_resumed)
    yield "wanted", (wanted, candidate)
    if candidate:
        pieces = manifest_files.independent_pieces(candidate.stats)
        yield from (("pieces", ANYWHERE, piece) for piece in pieces)


def order(rows: PCollection, decided: dict[str, PCollection], seed: int) -> Ordered:
    """Shuffles the rows by a hash of their ids, and compares them with those of any candidate."""
    wanted = steps.one(decided["wanted"])
    blocks = steps.for_each(rows, "DealBlocks", _partition, wanted, seed, tags=["blocks"])["blocks"]
    tags = ["units", "summaries", "to_compare"]
    made = steps.for_each_key(blocks, "MakeUnits", _make_units, wanted, tags=tags)
    old = steps.spread(decided["pieces"], "ReadOutput", _read_output, wanted, tags=["to_compare"])
    buckets = [made["to_compare"], old["to_compare"]]
    same = steps.for_each_key(buckets, "Compare", _compare, wanted, tags=["same"])["same"]
    return Ordered(made["units"], Side([made["summaries"]], steps.chained), Side([same], sum))


_Wanted = tuple[WantedDataset, Candidate | None]


def _partition(rows: pa.Table, both: _Wanted, seed: int) -> Outputs:
    wanted, _ = both
    blocks = units.partition(rows, wanted.counts, seed, wanted.options.append)
    return (("blocks", *block) for block in blocks)


def _make_units(block: UnitKey, shares: Iterable[pa.Table], both: _Wanted) -> Outputs:
    wanted, candidate = both
    made = list(units.make_units(block, shares, wanted.counts))
    yield from (("units", ANYWHERE, unit) for unit in made)
    yield "summaries", [unit.summary for unit in made]
    if candidate and not made[0].summary.is_left_out:
        rows = tables.concat(unit.rows for unit in made)
        yield from (
            ("to_compare", *share) for share in identity.partition(rows, wanted.counts.images)
        )


def _read_output(piece: list[str], both: _Wanted) -> Outputs:
    wanted, candidate = both
    assert candidate
    for rows in identity.rows_of(candidate, piece):
        yield from (
            ("to_compare", *share) for share in identity.partition(rows, wanted.counts.images)
        )


def _compare(_: int, bucket: Iterable[pa.Table], both: _Wanted) -> Outputs:
    yield "same", identity.count_same(bucket, both[0])
