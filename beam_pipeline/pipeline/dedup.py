"""What reading the files shows: the lists of rejects and duplicates, and the records to skip."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton, TaggedOutput

from beam_pipeline.curation import duplicates
from beam_pipeline.curation.duplicates import DuplicateStats
from beam_pipeline.dataset import layout
from beam_pipeline.encoding.encoder import EncodeContext, EncodedUnit
from beam_pipeline.encoding.parts import Part
from beam_pipeline.encoding.write_stats import WriteStats
from beam_pipeline.pipeline import steps
from beam_pipeline.sample import Reject
from beam_pipeline.writing.transaction import StagedFile

_UNITS_PER_REJECT_LIST = 200


class Deduplicate(beam.PTransform):
    """Gives the `parts` to cut, staged `lists`, and one `tally` and one `duplicates` summary."""

    def __init__(self, drop: bool, job: beam.PCollection) -> None:
        super().__init__()
        self._drop = drop
        self._job = job

    def expand(self, rendered: beam.PCollection) -> Any:
        job = AsSingleton(self._job)
        reject_lists = (
            rendered
            | "Rejects" >> beam.FlatMap(_rejects)
            | "GatherRejects" >> beam.GroupByKey()
            | "ListRejects" >> steps.map_pairs(_stage_rejects, job)
        )
        compare = steps.flat_map_pairs(_compare, job).with_outputs("skips", "tally", main="lists")
        compared = (
            rendered
            | "Sightings" >> beam.FlatMap(lambda each: each.sightings)
            | "GatherSightings" >> beam.GroupByKey()
            | "Compare" >> compare
        )
        kept = rendered | "Totals" >> beam.Map(lambda r: (r.part.key, (r.part, r.tally)))
        if self._drop:
            joined = (kept, compared.skips) | "JoinSkips" >> beam.CoGroupByKey()
            kept = joined | "Skip" >> steps.map_pairs(_skip, job)
        return {
            "parts": kept | "Parts" >> beam.MapTuple(lambda key, both: both[0]),
            "tally": kept
            | beam.MapTuple(lambda key, both: both[1])
            | "Tally" >> steps.merged(WriteStats),
            "duplicates": compared.tally | "Duplicates" >> steps.merged(DuplicateStats),
            "lists": (reject_lists, compared.lists) | "Lists" >> beam.Flatten(),
        }


def _stage_list(
    folder: str, number: int, rows: Iterable[dict[str, Any]], job: EncodeContext
) -> StagedFile:
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return job.run.stage(layout.list_path(folder, number), text.encode(errors="backslashreplace"))


def _rejects(rendered: EncodedUnit) -> Iterator[Any]:
    if rendered.rejects:
        yield rendered.part.key[1] // _UNITS_PER_REJECT_LIST, rendered.rejects


def _stage_rejects(number: int, batches: Iterable[list[Reject]], job: EncodeContext) -> StagedFile:
    rejects = sorted(itertools.chain.from_iterable(batches))
    return _stage_list(layout.REJECTED, number, (reject._asdict() for reject in rejects), job)


def _compare(number: int, batches: Iterable[bytes], job: EncodeContext) -> Iterator[Any]:
    groups = duplicates.find_groups(batches)
    if not groups:
        return
    drop = job.recipe.config.duplicates == "drop"
    described = [duplicates.describe(group, drop) for group in groups]
    yield _stage_list(layout.DUPLICATES, number, (group.model_dump() for group in described), job)
    yield TaggedOutput("tally", DuplicateStats.of(described))
    for extra in (seen for group in groups for seen in group[1:]) if drop else ():
        yield TaggedOutput("skips", (extra.unit, extra.record))


def _skip(key: Any, joined: Any, job: EncodeContext) -> Any:
    (part, tally), skipped = next(iter(joined[0])), frozenset(joined[1])
    if not skipped:
        return key, (part, tally)
    with job.run.watching_for_rival():
        footer = part.read_footer()
    kept = [facts for index, facts in enumerate(footer.records) if index not in skipped]
    tally = WriteStats.of(key[0], kept, footer.rejects)
    tally.counts += Counter({(key[0], "drop/duplicate"): len(skipped)})
    return key, (Part.of(part.path, key, footer, skipped), tally)
