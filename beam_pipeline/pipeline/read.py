"""`ReadSamples`: from an input to its samples."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton, TaggedOutput
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.pipeline import packing, steps
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sources import stages, tasks
from beam_pipeline.sources.containers.archives import index
from beam_pipeline.sources.containers.archives.index import Indexed, UnpackedBatch
from beam_pipeline.sources.findings import Diagnostics
from beam_pipeline.sources.joining import join, merging
from beam_pipeline.sources.joining.join_buckets import RowDealer, by_name
from beam_pipeline.sources.layout.read_plan import FileSorter
from beam_pipeline.sources.listing import FileBatch
from beam_pipeline.sources.listing.inventory import Inventories, Inventory
from beam_pipeline.sources.rows import Joinable
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage.scratch import ForOneMachine

# How often tasks are dealt out anew, in listing and in reading. The last round finishes all.
_ROUNDS = 3
_READ = "_shardwright_read"
_TAGS = {Task: "tasks", FileBatch: "files", Inventory: "inventories", FileSorter: "sorter"}
_TAGS |= {UnpackedBatch: "unpacked", Indexed: "indexed"}


class _Read(NamedTuple):
    """What rides along with the collection that a user sees."""

    batches: beam.PCollection
    findings: list[beam.PCollection]


def _outputs(items: Iterable[Any], sorter: FileSorter | None = None) -> Iterator[Any]:
    """There are rows only once there is a sorter."""
    rows = RowDealer(sorter.join_buckets if sorter else 1)
    for item in items:
        if isinstance(item, Joinable):
            yield from (TaggedOutput("rows", share) for share in rows.add(item))
        elif isinstance(item, Batch):
            yield item
        else:
            tag = next((tag for kind, tag in _TAGS.items() if isinstance(item, kind)), "findings")
            yield TaggedOutput(tag, item)
    yield from (TaggedOutput("rows", share) for share in rows.flush())


def _run_task(task: Task, last_round: bool, sorter: Any = None) -> Iterator[Any]:
    run = functools.partial(tasks.exhaust, task) if last_round else task.run
    return _outputs(sorter.mount.serving(run) if sorter else run(), sorter)


def _index(bucket: Any, options: SourceOptions) -> Iterator[Any]:
    return _outputs(index.write(bucket[0], bucket[1], options.unpacked))


def _find_layout(listed: Inventories, options: SourceOptions, indexed: Any) -> Iterator[Any]:
    mount = index.mounted(indexed, options.unpacked)
    return _outputs(mount.serving(lambda: stages.find_layout(listed, options, mount)))


def _sort_out(files: FileBatch, sorter: FileSorter) -> Iterator[Any]:
    return _outputs(sorter.mount.serving(lambda: sorter.sort_out(files)), sorter)


def _join(_: int, shares: Iterable[Batch], options: SourceOptions) -> Iterator[Any]:
    packer, diagnostics = packing.Packer(), Diagnostics()
    for items in by_name(shares):
        for sample in join.join(items, options, diagnostics):
            yield from packer.add(sample)
    yield from packer.flush()
    yield TaggedOutput("findings", diagnostics)


def _step(function: Callable[..., Any], *arguments: Any) -> beam.PTransform:
    step = beam.FlatMap(function, *arguments)
    return step.with_outputs(*_TAGS.values(), "findings", "rows", main="batches")


def _in_rounds(pending: beam.PCollection, name: str, *sorter: AsSingleton) -> list[Any]:
    rounds = []
    for number in range(1, _ROUNDS + 1):
        # Listing starts with one task.
        if number > 1 or sorter:
            pending |= f"Deal{name}{number}" >> beam.Reshuffle()
        rounds.append(pending | f"{name}{number}" >> _step(_run_task, number == _ROUNDS, *sorter))
        pending = rounds[-1].tasks
    return rounds


def _read(begin: beam.pvalue.PBegin, options: SourceOptions) -> dict[str, Any]:
    """Of one input: lists of collections, of `batches` and of `findings`."""
    listings = _in_rounds(begin | "Start" >> beam.Create([stages.ListInput(options)]), "List")
    listed = (
        [each.inventories for each in listings]
        | "Inventories" >> beam.Flatten()
        | "Inventory" >> steps.merged(Inventories, add=True)
    )
    inventories = AsSingleton(listed | "InventoryAside" >> steps.side_copy())
    members = (
        [each.unpacked for each in listings]
        | "Members" >> beam.Flatten()
        | "DealMembers" >> beam.FlatMap(lambda *both: index.deal(*both), inventories)
        | "ByName" >> beam.GroupByKey()
        | "Index" >> _step(_index, options)
    )
    layout = listed | "FindLayout" >> _step(_find_layout, options, AsList(members.indexed))
    sorter = AsSingleton(layout.sorter)
    sorted_out = (
        [each.files for each in (*listings, members, layout)]
        | "Files" >> beam.Flatten()
        | "DealFiles" >> beam.Reshuffle()
        | "SortOut" >> _step(_sort_out, sorter)
    )
    pending = (layout.tasks, sorted_out.tasks) | "Tasks" >> beam.Flatten()
    rounds = [sorted_out, *_in_rounds(pending, "Read", sorter)]
    # The samples of plain folders are complete as listed, and do not take this way.
    joined = (
        [each.rows for each in rounds]
        | "Rows" >> beam.Flatten()
        | "ByImage" >> beam.GroupByKey()
        | "Join" >> steps.flat_map_pairs(_join, options).with_outputs("findings", main="batches")
    )
    return {
        "batches": [each.batches for each in (*listings[1:], *rounds[:2], joined)],
        "findings": [each.findings for each in (*listings, members, layout, *rounds, joined)],
    }


@beam.ptransform_fn
def _ReadOneOfSeveral(begin: Any, options: SourceOptions, name: str, number: int) -> Any:
    read = _read(begin, options)
    batches = (
        read["batches"] | "Batches" >> beam.Flatten() | "Name" >> beam.Map(merging.named, name)
    )
    findings = read["findings"] | "Findings" >> beam.Flatten()
    return batches, findings | "InTurn" >> beam.Map(lambda each: merging.in_turn(each, number))


def is_on_one_machine(pipeline: beam.Pipeline) -> bool:
    return isinstance(pipeline.runner, FnApiRunner)


class ReadBatches(beam.PTransform):
    """Lists and parses `config.input` on the workers, and gives batches of samples."""

    def __init__(self, config: Config) -> None:
        super().__init__("ReadSamples")
        self._inputs = [config.view(SourceOptions)._replace(input=each) for each in config.inputs]
        first = config.first_inputs
        self._names = merging.id_prefixes(first, config.inputs[len(first) :])

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        inputs, work = self._inputs, self._inputs[0].unpacked
        if storage.is_remote(work) and is_on_one_machine(begin.pipeline):
            inputs = [each._replace(unpacked=ForOneMachine(work)) for each in inputs]
        if inputs[1:]:
            names = self._names
            each = (
                begin | f"Input{number + 1}" >> _ReadOneOfSeveral(options, names[number], number)
                for number, options in enumerate(inputs)
            )
            shares, findings = map(list, zip(*each, strict=True))
            if not names[0]:
                shares[1:] = self._with_ids_checked(shares[0], shares[1:])
        else:
            shares, findings = _read(begin, inputs[0]).values()
        batches = shares | "Batches" >> beam.Flatten()
        setattr(batches, _READ, _Read(batches, findings))
        return batches

    def _with_ids_checked(self, first: beam.PCollection, added: list[Any]) -> list[Any]:
        """Refuses ids that clash. The first input has no prefix to keep its own ids apart."""
        taken = AsList(first | "TakenIds" >> beam.FlatMap(merging.ids_under, self._names[1:]))
        return [
            batches
            | f"CheckIds{number}" >> beam.Map(merging.refuse_taken_ids, taken, options.input)
            for number, (batches, options) in enumerate(zip(added, self._inputs[1:], strict=True))
        ]


class ReadSamples(ReadBatches):
    """Lists and parses `config.input` on the workers, and gives a `Sample` for each image."""

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        batches = super().expand(begin)
        samples = batches | "Samples" >> beam.FlatMap(lambda batch: batch.items())
        setattr(samples, _READ, getattr(batches, _READ))
        return samples


def batches_as_read(samples: beam.PCollection) -> beam.PCollection | None:
    """None if a transform of the user's has had them."""
    return getattr(samples, _READ).batches if hasattr(samples, _READ) else None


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
        if hasattr(collection, _READ):
            findings += getattr(collection, _READ).findings
        elif collection.producer is not None:
            waiting += collection.producer.inputs
    return findings
