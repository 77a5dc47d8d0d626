"""`ReadSamples`: from an input to its samples."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.pipeline import packing, steps
from beam_pipeline.sample import Sample, batches
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sources import join, tasks
from beam_pipeline.sources.detect import OpenInput
from beam_pipeline.sources.rows import AnnotationRow, FileEntry
from beam_pipeline.sources.tasks import Task

# How often tasks are dealt out anew. The last round finishes whatever is left.
_ROUNDS = 4
_FINDINGS = "_shardwright_findings"


def _run_task(task: Task, last_round: bool) -> Iterator[Any]:
    packer = packing.Packer()
    for item in tasks.exhaust(task) if last_round else task.run():
        yield from packer.add(item) if isinstance(item, Sample) else [_tagged(item)]
    yield from packer.flush()


def _join(key: bytes, items: Iterable[Batch], options: SourceOptions) -> Iterator[Any]:
    return map(_tagged, join.join((batches.unpack(item)[0] for item in items), options))


def _tagged(item: Task | tasks.Result) -> Any:
    if isinstance(item, Sample):
        return item
    if isinstance(item, AnnotationRow | FileEntry):
        return beam.pvalue.TaggedOutput("rows", (item.key, batches.pack([item])))
    return beam.pvalue.TaggedOutput("tasks" if isinstance(item, Task) else "findings", item)


class ReadSamples(beam.PTransform):
    """Lists and parses `config.input` on the workers, and gives a `Sample` for each image."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._options = config.view(SourceOptions)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        pending = begin | "Start" >> beam.Create([OpenInput(self._options)])
        rounds = []
        for number in range(1, _ROUNDS + 1):
            if number > 1:
                pending |= f"Deal{number}" >> beam.Reshuffle()
            step = beam.FlatMap(_run_task, last_round=number == _ROUNDS)
            outputs = step.with_outputs("tasks", "findings", "rows", main="batches")
            rounds.append(pending | f"Read{number}" >> outputs)
            pending = rounds[-1].tasks
        # Only annotations take this way. The samples of plain folders are complete as listed.
        joined = (
            [each.rows for each in rounds]
            | "Rows" >> beam.Flatten()
            | "ByImage" >> beam.GroupByKey()
            | "Join"
            >> steps.flat_map_pairs(_join, self._options).with_outputs("findings", main="samples")
        )
        packed = joined.samples | "Pack" >> beam.ParDo(packing.PackFn())
        samples = (
            [*(each.batches for each in rounds), packed]
            | "Batches" >> beam.Flatten()
            | "Samples" >> beam.FlatMap(batches.unpack)
        )
        setattr(samples, _FINDINGS, [each.findings for each in (*rounds, joined)])
        return samples


def is_as_read(samples: beam.PCollection) -> bool:
    """Whether no transform of the user's has had them."""
    return hasattr(samples, _FINDINGS)


def findings_upstream(samples: beam.PCollection) -> list[beam.PCollection]:
    """The findings of each `ReadSamples` that feeds these samples.

    They bypass the user's own transforms, which then need to know about nothing but samples.
    """
    findings, seen, waiting = [], set(), [samples]
    while waiting:
        collection = waiting.pop()
        if id(collection) in seen:
            continue
        seen.add(id(collection))
        if is_as_read(collection):
            findings += getattr(collection, _FINDINGS)
        elif collection.producer is not None:
            waiting += collection.producer.inputs
    return findings
