"""What reading the files shows: the lists of rejects and duplicates, and the records to skip."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton, PCollection, TaggedOutput

from beam_pipeline.curation import duplicates
from beam_pipeline.curation.duplicates import DuplicateStats
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.parts import Part
from beam_pipeline.encoding.units import EncodedUnit
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.encode import Conversion
from beam_pipeline.pipeline.lists import stage_list
from beam_pipeline.sample import Reject
from beam_pipeline.sample.batches import Batch

_UNITS_PER_REJECT_LIST = 200
_UNITS_TO_DEAL_AT_ONCE = 20


@beam.ptransform_fn
def Deduplicate(encoded: PCollection, drop: bool, conversion: AsSingleton) -> Any:
    """Gives the `parts` to cut, the staged lists of `rejects` and `copies`, and one summary each
    as `totals` and `duplicates`.
    """
    reject_lists = (
        encoded
        | "Rejects" >> beam.FlatMap(_rejects)
        | "GatherRejects" >> beam.GroupByKey()
        | "ListRejects" >> steps.map_pairs(_stage_rejects, conversion)
    )
    compare = steps.flat_map_pairs(_compare, drop, conversion).with_outputs(
        "skips", "totals", main="lists"
    )
    compared = (
        encoded
        | "Hashes" >> beam.Map(lambda unit: unit.hashes)
        | "Batch" >> beam.BatchElements(_UNITS_TO_DEAL_AT_ONCE, _UNITS_TO_DEAL_AT_ONCE)
        | "Deal" >> beam.FlatMap(_deal, conversion)
        | "GatherHashes" >> beam.GroupByKey()
        | "Compare" >> compare
    )
    kept = encoded | "Totals" >> beam.Map(lambda r: (r.part.key, (r.part, r.totals)))
    if drop:
        joined = (kept, compared.skips) | "JoinSkips" >> beam.CoGroupByKey()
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
    number: int, hashes: Iterable[Batch], drop: bool, conversion: Conversion
) -> Iterator[Any]:
    groups = duplicates.find_groups(hashes)
    if not groups:
        return
    summed = DuplicateStats()

    def rows() -> Iterator[dict[str, Any]]:
        """One group at a time: all at once, they would be a run's peak of memory."""
        for group in groups:
            summed.add(described := duplicates.describe(group, drop))
            yield described.model_dump()

    yield stage_list(layout.DUPLICATES, number, rows(), conversion)
    yield TaggedOutput("totals", summed)
    for kept, *extras in groups if drop else ():
        for extra in extras:
            why = "duplicate", f"it is the same file as {kept.id}"
            yield TaggedOutput("skips", (extra.unit, (extra.record, why)))


def _skip(key: Any, joined: Any, conversion: Conversion) -> Any:
    (part, totals), dropped = next(iter(joined[0])), dict(joined[1])
    if not dropped:
        return key, (part, totals)
    with conversion.transaction.watching_for_conflict():
        footer = part.read_footer()
    totals = WriteStats.of(key[0], footer.without(dropped).rows())
    return key, (Part.of(part.path, key, footer, dropped), totals)
