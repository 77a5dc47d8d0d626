"""`ReadSamples`: from an input to its samples."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.pipeline import packing, steps
from beam_pipeline.sample import Sample, batches
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sources import join, stages, tasks
from beam_pipeline.sources.inventory import Inventories, Inventory
from beam_pipeline.sources.listing import FileBatch
from beam_pipeline.sources.read_plan import FileSorter
from beam_pipeline.sources.rows import AnnotationRow, FileEntry
from beam_pipeline.sources.tasks import Task

# How often tasks are dealt out anew, in listing and in reading. The last round finishes all.
_ROUNDS = 3
_FINDINGS = "_shardwright_findings"
_TAGS = {Task: "tasks", FileBatch: "files", Inventory: "inventories", FileSorter: "sorter"}


def _outputs(items: Iterable[Any]) -> Iterator[Any]:
    packer = packing.Packer()
    for item in items:
        yield from packer.add(item) if isinstance(item, Sample) else [_tagged(item)]
    yield from packer.flush()


def _run_task(task: Task, last_round: bool) -> Iterator[Any]:
    return _outputs(tasks.exhaust(task) if last_round else task.run())


def _find_layout(listed: Inventories, options: SourceOptions) -> Iterator[Any]:
    return _outputs(stages.find_layout(listed, options))


def _sort_out(files: FileBatch, sorter: FileSorter) -> Iterator[Any]:
    return _outputs(sorter.sort_out(files))


def _join(key: bytes, items: Iterable[Batch], options: SourceOptions) -> Iterator[Any]:
    return map(_tagged, join.join((batches.unpack(item)[0] for item in items), options))


def _tagged(item: Any) -> Any:
    if isinstance(item, Sample):
        return item
    if isinstance(item, AnnotationRow | FileEntry):
        return beam.pvalue.TaggedOutput("rows", (item.key, batches.pack([item])))
    tag = next((tag for kind, tag in _TAGS.items() if isinstance(item, kind)), "findings")
    return beam.pvalue.TaggedOutput(tag, item)


def _step(function: Callable[..., Any], *arguments: Any) -> beam.PTransform:
    step = beam.FlatMap(function, *arguments)
    return step.with_outputs(*_TAGS.values(), "findings", "rows", main="batches")


def _in_rounds(pending: beam.PCollection, name: str, is_dealt: bool = False) -> list[Any]:
    rounds = []
    for number in range(1, _ROUNDS + 1):
        if number > 1 or not is_dealt:
            pending |= f"Deal{name}{number}" >> beam.Reshuffle()
        rounds.append(pending | f"{name}{number}" >> _step(_run_task, number == _ROUNDS))
        pending = rounds[-1].tasks
    return rounds


class ReadSamples(beam.PTransform):
    """Lists and parses `config.input` on the workers, and gives a `Sample` for each image."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._options = config.view(SourceOptions)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        start = begin | "Start" >> beam.Create([stages.ListInput(self._options)])
        listings = _in_rounds(start, "List", is_dealt=True)
        layout = (
            [each.inventories for each in listings]
            | "Inventories" >> beam.Flatten()
            | "Inventory" >> steps.merged(Inventories, add=True)
            | "FindLayout" >> _step(_find_layout, self._options)
        )
        sorted_out = (
            [each.files for each in (*listings, layout)]
            | "Files" >> beam.Flatten()
            | "DealFiles" >> beam.Reshuffle()
            | "SortOut" >> _step(_sort_out, beam.pvalue.AsSingleton(layout.sorter))
        )
        pending = (layout.tasks, sorted_out.tasks) | "Tasks" >> beam.Flatten()
        rounds = [sorted_out, *_in_rounds(pending, "Read")]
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
            [sorted_out.batches, packed]
            | "Batches" >> beam.Flatten()
            | "Samples" >> beam.FlatMap(batches.unpack)
        )
        setattr(
            samples, _FINDINGS, [each.findings for each in (*listings, layout, *rounds, joined)]
        )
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
