"""What reading the files shows: the lists of rejects and duplicates, and the records to skip."""

import itertools
from collections import Counter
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


@beam.ptransform_fn
def Deduplicate(encoded: PCollection, drop: bool, conversion: AsSingleton) -> Any:
    """Gives the `parts` to cut, staged `lists`, and one `totals` and one `duplicates` summary."""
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
        | "Hashes" >> beam.FlatMap(_hashes, conversion)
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
        "lists": (reject_lists, compared.lists) | "Lists" >> beam.Flatten(),
    }


def _rejects(encoded: EncodedUnit) -> Iterator[Any]:
    if encoded.rejects:
        yield encoded.part.key[1] // _UNITS_PER_REJECT_LIST, encoded.rejects


def _stage_rejects(
    number: int, batches: Iterable[list[Reject]], conversion: Conversion
) -> StagedFile:
    rejects = sorted(itertools.chain.from_iterable(batches))
    return stage_list(layout.REJECTED, number, (reject._asdict() for reject in rejects), conversion)


def _hashes(encoded: EncodedUnit, conversion: Conversion) -> list[tuple[int, Batch]]:
    return duplicates.deal(encoded.hashes, conversion.context.images)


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
    for extra in (seen for group in groups for seen in group[1:]) if drop else ():
        yield TaggedOutput("skips", (extra.unit, extra.record))


def _skip(key: Any, joined: Any, conversion: Conversion) -> Any:
    (part, totals), skipped = next(iter(joined[0])), frozenset(joined[1])
    if not skipped:
        return key, (part, totals)
    with conversion.transaction.watching_for_conflict():
        footer = part.read_footer()
    kept = [row for index, row in enumerate(footer.rows) if index not in skipped]
    totals = WriteStats.of(key[0], kept, footer.rejects)
    totals.counts += Counter({(key[0], "drop/duplicate"): len(skipped)})
    return key, (Part.of(part.path, key, footer, skipped), totals)
