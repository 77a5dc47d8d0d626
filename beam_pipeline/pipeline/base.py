"""Joins the samples with the rows of a base. `selection.lineage` has the steps."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsSingleton, PCollection, TaggedOutput

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import FetchOptions, WriteOptions
from beam_pipeline.encoding.fetch import image_hashes
from beam_pipeline.sample.batches import Batch
from beam_pipeline.selection import lineage, removals
from beam_pipeline.selection.base import LAST_ID, Base
from beam_pipeline.selection.lineage import BY_BYTES, BY_ID, GONE, HASHED, SETTLED, TO_HASH
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.writing import commit


class BaseInputs(NamedTuple):
    """One element each, but for the batches of `rows`."""

    base: PCollection
    rows: PCollection
    last_source_id: PCollection
    fetching: FetchOptions


def read_base(pipeline: beam.Pipeline, config: Config, may_write: bool) -> BaseInputs | None:
    if not config.base:
        return None
    start = pipeline | "Base" >> beam.Create([config.view(WriteOptions)])
    base = start | "OpenBase" >> beam.Map(_open, may_write)
    rows = (
        base
        | "BasePieces" >> beam.FlatMap(lambda opened: opened.pieces)
        | "DealBase" >> beam.Reshuffle()
        | "ReadBase" >> beam.FlatMap(lambda piece, opened: opened.rows(piece), AsSingleton(base))
    )
    last = (
        rows
        | "SourceIds" >> beam.FlatMap(lambda batch: batch[LAST_ID][:1])
        | "LastSourceId" >> beam.CombineGlobally(lambda numbers: max(numbers, default=0))
    )
    return BaseInputs(base, rows, last, config.view(FetchOptions))


def _open(options: WriteOptions, may_write: bool) -> Base:
    assert options.base
    if may_write and options.is_in_place:
        commit.settle(options.output)
    return Base.open(options.base)


@beam.ptransform_fn
def MeetBase(batches: PCollection, inputs: Any, stats: AsSingleton, dropped: Any) -> Any:
    """Gives the same `samples`, with the columns of their lineage and their standing.

    Its `findings` count what the base would lose. `dropped` are the collections of samples that a
    flag has left out already.
    """

    def meet(name: str, collections: list[PCollection], column: str, step: Any) -> Any:
        return (
            collections
            | f"{name}/Flatten" >> beam.Flatten()
            | f"{name}/Deal" >> beam.FlatMap(_deal, column, AsSingleton(inputs.base), stats)
            | f"{name}/Gather" >> beam.GroupByKey()
            | f"{name}/Buckets" >> beam.Values()
            | f"{name}/Meet" >> _routing(step)
        )

    by_id = meet("ById", [batches, inputs.rows], "id", lineage.meet_by_id)
    hashed = by_id[TO_HASH] | beam.Reshuffle() | "Hash" >> beam.Map(_hash, inputs.fetching)
    known = (by_id[HASHED], hashed) | "Hashed" >> beam.Flatten()
    known |= "SortOut" >> _routing(lineage.sort_out)
    by_bytes = meet("ByBytes", [by_id[BY_BYTES], known[BY_BYTES]], "sha256", lineage.meet_by_bytes)
    still_there = [each | "DroppedIds" >> beam.Map(lineage.dropped_ids) for each in dropped]
    edited = meet("Edited", [by_bytes[BY_ID], *still_there], "id", lineage.meet_edited)
    settled = [each[SETTLED] for each in (known, by_bytes, edited)] | "Settled" >> beam.Flatten()
    samples = settled | "Standing" >> beam.Map(lambda each: lineage.with_standing(each))
    left = edited[GONE] | "Left" >> beam.Map(lambda rows: removals.count_left(rows["packed"]))
    lost = samples | "Lost" >> beam.Map(lambda each: removals.count_lost_annotations(each))
    return {"samples": samples, "findings": (left, lost) | "Losses" >> beam.Flatten()}


def _routing(step: Callable[[Any], Iterable[lineage.Routed]]) -> beam.PTransform:
    routes = TO_HASH, HASHED, BY_BYTES, BY_ID, SETTLED, GONE
    return beam.FlatMap(_route, step).with_outputs(*routes)


def _route(element: Any, step: Any) -> Iterator[Any]:
    return (TaggedOutput(route, batch) for route, batch in step(element) if len(batch))


def _deal(batch: Batch, column: str, base: Base, stats: SampleStats) -> list[Any]:
    return lineage.deal(batch, column, base.stats.counts.found + stats.total)


def _hash(samples: Batch, options: FetchOptions) -> Batch:
    return samples.with_columns(sha256=image_hashes(samples, options))
