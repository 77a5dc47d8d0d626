"""`ReadSamples`: from an input to its samples."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from beam_pipeline.config.convert import Config
from beam_pipeline.pipeline import batches, steps
from beam_pipeline.sample import Sample, unpack_samples
from beam_pipeline.sources import join, rows, tasks
from beam_pipeline.sources.detect import OpenInput
from beam_pipeline.sources.rows import AnnotationRow, FileEntry
from beam_pipeline.sources.tasks import Task

# How often tasks are dealt out anew. The last round finishes whatever is left.
_ROUNDS = 4
_NOTES_ATTRIBUTE = "_shardwright_notes"


def _run_task(task: Task, last_round: bool) -> Iterator[Any]:
    packer = batches.Packer()
    for item in tasks.exhaust(task) if last_round else task.run():
        yield from packer.add(item) if isinstance(item, Sample) else [_tagged(item)]
    yield from packer.flush()


def _join(key: bytes, items: Iterable[bytes], config: Config) -> Iterator[Any]:
    return map(_tagged, join.join(map(rows.unpack, items), config))


def _tagged(item: Task | tasks.Result) -> Any:
    if isinstance(item, Sample):
        return item
    if isinstance(item, AnnotationRow | FileEntry):
        # As bytes, they are not unpickled on their way through the shuffle.
        return beam.pvalue.TaggedOutput("fragments", (item.key, rows.pack(item)))
    return beam.pvalue.TaggedOutput("tasks" if isinstance(item, Task) else "notes", item)


class ReadSamples(beam.PTransform):
    """Lists and parses `config.input` on the workers, and gives a `Sample` for each image."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        pending = begin | "Start" >> beam.Create([OpenInput(self._config)])
        rounds = []
        for number in range(1, _ROUNDS + 1):
            if number > 1:
                pending |= f"Deal{number}" >> beam.Reshuffle()
            step = beam.FlatMap(_run_task, last_round=number == _ROUNDS)
            outputs = step.with_outputs("tasks", "notes", "fragments", main="batches")
            rounds.append(pending | f"Read{number}" >> outputs)
            pending = rounds[-1].tasks
        # Only annotations take this way. The samples of plain folders are complete as listed.
        joined = (
            [each.fragments for each in rounds]
            | "Fragments" >> beam.Flatten()
            | "ByImage" >> beam.GroupByKey()
            | "Join"
            >> steps.flat_map_pairs(_join, self._config).with_outputs("notes", main="samples")
        )
        packed = joined.samples | "Pack" >> beam.ParDo(batches.PackFn())
        samples = (
            [*(each.batches for each in rounds), packed]
            | "Batches" >> beam.Flatten()
            | "Samples" >> beam.FlatMap(unpack_samples)
        )
        setattr(samples, _NOTES_ATTRIBUTE, [each.notes for each in (*rounds, joined)])
        return samples


def notes_upstream(samples: beam.PCollection) -> list[beam.PCollection]:
    """The notes of each `ReadSamples` that feeds these samples.

    They bypass the user's own transforms, which then need to know about nothing but samples.
    """
    notes, seen, waiting = [], set(), [samples]
    while waiting:
        collection = waiting.pop()
        if id(collection) in seen:
            continue
        seen.add(id(collection))
        if hasattr(collection, _NOTES_ATTRIBUTE):
            notes += getattr(collection, _NOTES_ATTRIBUTE)
        elif collection.producer is not None:
            waiting += collection.producer.inputs
    return notes
