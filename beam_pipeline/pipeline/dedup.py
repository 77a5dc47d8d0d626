"""What reading the files shows: the lists of rejects and duplicates, and the records to skip."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton, PCollection, TaggedOutput

from beam_pipeline.curation import duplicates, quality
from beam_pipeline.curation.duplicates import DuplicateStats
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.units import EncodedUnit
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.encode import Conversion
from beam_pipeline.pipeline.lists import stage_list
from beam_pipeline.sample import Reject
from beam_pipeline.sample.batches import Batch

_UNITS_PER_REJECT_LIST = 200
_UNITS_TO_DEAL_AT_ONCE = 20


@beam.ptransform_fn
def Deduplicate(encoded: PCollection, mode: str, conversion: AsSingleton) -> Any:
    """Gives the `parts` to cut, the staged lists of `rejects` and `copies`, and one summary each
    as `totals` and `duplicates`.
    """
    reject_lists = (
        encoded
        | "Rejects" >> beam.FlatMap(_rejects)
        | "GatherRejects" >> beam.GroupByKey()
        | "ListRejects" >> steps.map_pairs(_stage_rejects, conversion)
    )
    compare = steps.flat_map_pairs(_compare, mode, conversion).with_outputs(
        "skips", "totals", main="lists"
    )
    hashes = (
        encoded
        | "Hashes" >> beam.Map(lambda unit: unit.hashes)
        | "Batch" >> beam.BatchElements(_UNITS_TO_DEAL_AT_ONCE, _UNITS_TO_DEAL_AT_ONCE)
    )
    compared = (
        hashes
        | "Deal" >> beam.FlatMap(_deal, conversion)
        | "GatherHashes" >> beam.GroupByKey()
        | "Compare" >> compare
    )
    kept = encoded | "Totals" >> beam.Map(lambda r: (r.part.key, (r.part, r.totals)))
    skips = compared.skips
    if mode in duplicates.NEAR_MODES:
        near = (
            hashes
            | "DealPrints" >> beam.FlatMap(_deal_prints, conversion)
            | "GatherPrints" >> beam.GroupByKey()
            | "ComparePrints" >> steps.flat_map_pairs(_compare_prints, mode)
        )
        skips = (skips, near) | "Skips" >> beam.Flatten()
    if mode != "report":
        joined = (kept, skips) | "JoinSkips" >> beam.CoGroupByKey()
        kept = joined | "Skip" >> steps.map_pairs(_skip, conversion)
    return {
        "parts": kept | "Parts" >> beam.MapTuple(lambda key, both: both[0]),
        "totals": kept
        | beam.MapTuple(lambda key, both: both[1])
        | "SumTotals" >> steps.merged(WriteStats),
        "duplicates": compared.totals | "Duplicates" >> steps.merged(DuplicateStats),
        "rejects": reject_lists,
        "copies": compared.lists,
    }


def _rejects(encoded: EncodedUnit) -> Iterator[Any]:
    if encoded.rejects:
        yield encoded.part.key[1] // _UNITS_PER_REJECT_LIST, encoded.rejects


def _stage_rejects(
    number: int, batches: Iterable[list[Reject]], conversion: Conversion
) -> StagedFile:
    rejects = sorted(itertools.chain.from_iterable(batches))
    return stage_list(layout.REJECTED, number, (reject._asdict() for reject in rejects), conversion)


def _deal(hashes: list[Batch], conversion: Conversion) -> list[tuple[int, Batch]]:
    return duplicates.deal(hashes, conversion.context.images)


def _compare(
    number: int, hashes: Iterable[Batch], mode: str, conversion: Conversion
) -> Iterator[Any]:
    groups = duplicates.find_groups(hashes)
    if not groups:
        return
    summed = DuplicateStats()

    def rows() -> Iterator[dict[str, Any]]:
        """One group at a time: all at once, they would be a run's peak of memory."""
        for group in groups:
            summed.add(described := duplicates.describe(group, mode))
            yield described.model_dump()

    yield stage_list(layout.DUPLICATES, number, rows(), conversion)
    yield TaggedOutput("totals", summed)
    for skip in _skips(groups, mode, quality.DUPLICATE, "is the same file as"):
        yield TaggedOutput("skips", skip)


def _deal_prints(hashes: list[Batch], conversion: Conversion) -> Iterator[Any]:
    return duplicates.deal_prints(hashes, conversion.context.images)


def _compare_prints(key: Any, bucket: Iterable[Batch], mode: str) -> Iterator[Any]:
    groups = duplicates.find_near_groups(key, bucket)
    return _skips(groups, mode, quality.NEAR_DUPLICATE, "looks like")


def _skips(groups: list[Any], mode: str, reason: str, verb: str) -> Iterator[Any]:
    for group in groups:
        why = quality.LEAK if mode == "drop_leaks" else reason, f"it {verb} {group[0].id}"
        yield from ((each.unit, (each.record, why)) for each in duplicates.extras(group, mode))


def _skip(key: Any, joined: Any, conversion: Conversion) -> Any:
    # Of several reasons, the same one counts on every runner.
    (part, totals), dropped = next(iter(joined[0])), dict(sorted(joined[1], reverse=True))
    if not dropped:
        return key, (part, totals)
    with conversion.transaction.watching_for_conflict():
        part, footer = part.without(dropped)
    return key, (part, WriteStats.of(key[0], footer.rows()))
