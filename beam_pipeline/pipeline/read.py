"""`ReadSamples`: from an input to a row for each of its images."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import PCollection
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset.samples import RowBatcher, to_samples
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs
from beam_pipeline.sources import stages, tasks
from beam_pipeline.sources.containers.archives import index
from beam_pipeline.sources.containers.archives.index import Indexed, UnpackedBatch
from beam_pipeline.sources.joining import join, merging
from beam_pipeline.sources.joining.join_buckets import RowPartitioner, by_name
from beam_pipeline.sources.layout.read_plan import FileSorter
from beam_pipeline.sources.listing import FileBatch
from beam_pipeline.sources.listing.inventory import Inventories, Inventory, ListingSize
from beam_pipeline.sources.rows import Joinable
from beam_pipeline.sources.scan_result import Diagnostics, ScanResult
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage.scratch import ForOneMachine

# How often tasks are dealt out anew, in listing and in reading. The last round finishes all.
_ROUNDS = 3
_READ = "_shardwright_read"
_TAGS = {UnpackedBatch: "unpacked", Indexed: "indexed", FileSorter: "sorter"}
_SCAN_RESULT: dict[str, Any] = {"scan_result": ScanResult}


class Read(NamedTuple):
    """What reading gives. It rides along with the collection that a user sees."""

    rows: list[PCollection]
    scan_result: list[PCollection]
    # Each value is a list of ignored files.
    ignored: list[PCollection]


class _Input(NamedTuple):
    options: SourceOptions
    number: int
    # Its ids start with this.
    name: str


def _outputs(items: Iterable[Any], source: _Input, join_buckets: int = 1) -> Outputs:
    to_join = RowPartitioner(join_buckets)
    for item in items:
        if isinstance(item, Joinable):
            yield from (("to_join", *share) for share in to_join.add(item))
        elif isinstance(item, pa.Table):
            yield "rows", merging.named(item, source.name)
        elif isinstance(item, Task | FileBatch):
            yield "tasks" if isinstance(item, Task) else "files", ANYWHERE, item
        elif isinstance(item, Inventory):
            yield from (("inventories", item), ("file_count", item))
        elif type(item) in _TAGS:
            yield _TAGS[type(item)], item
        else:
            yield "scan_result", merging.in_turn(item, source.number)
            if isinstance(item, Diagnostics) and item.ignored_files:
                yield "ignored", item.ignored_files
    yield from (("to_join", *share) for share in to_join.flush())


def _list(task: Task, source: _Input, is_last_round: bool) -> Outputs:
    return _outputs(tasks.exhaust(task) if is_last_round else task.run(), source)


def _partition_members(batch: UnpackedBatch, listed: ListingSize) -> Outputs:
    return (("members", *share) for share in index.partition(batch, listed).items())


def _index(key: tuple[int, int], shares: Iterable[Any], source: _Input) -> Outputs:
    return _outputs(index.write(key, shares, source.options.unpacked), source)


def _find_layout(source: _Input, listed: Inventories, indexed: Iterable[Indexed]) -> Outputs:
    mount = index.mounted(indexed, source.options.unpacked)
    return _outputs(
        mount.serving(lambda: stages.find_layout(listed, source.options, mount)), source
    )


def _read(
    work: Task | FileBatch, source: _Input, is_last_round: bool, sorter: FileSorter
) -> Outputs:
    if isinstance(work, FileBatch):
        run = functools.partial(sorter.sort_out, work)
    else:
        run = functools.partial(tasks.exhaust if is_last_round else type(work).run, work)
    return _outputs(sorter.mount.serving(run), source, sorter.join_buckets)


def _join(_: int, shares: Iterable[list[Joinable]], source: _Input) -> Outputs:
    batcher, diagnostics = RowBatcher(), Diagnostics()
    for items in by_name(shares):
        for row in join.join(items, source.options, diagnostics):
            if ready := batcher.add(row):
                yield from _outputs(ready, source)
    yield from _outputs([*batcher.flush(), diagnostics], source)


def _read_input(pipeline: beam.Pipeline, source: _Input, prefix: str) -> Read:
    """Its tasks are dealt out a fixed number of times, so the graph is the same for any input."""
    listings = _add_listing(pipeline, source, prefix)
    file_count = steps.total(ListingSize, *_all_of("file_count", listings))
    unpacked = _all_of("unpacked", listings)
    dealt = steps.for_each(
        unpacked, f"{prefix}DealMembers", _partition_members, file_count, tags=["members"]
    )
    tags = ["indexed", "files", "ignored"]
    members = steps.for_each_key(
        dealt["members"], f"{prefix}Index", _index, source, tags=tags, sums=_SCAN_RESULT
    )

    listed = (
        steps.total(Inventories, *_all_of("inventories", listings)),
        steps.each(members["indexed"]),
    )
    tags = ["sorter", "tasks", "files", "ignored"]
    layout = steps.once(
        pipeline, f"{prefix}FindLayout", _find_layout, source, *listed, tags=tags, sums=_SCAN_RESULT
    )

    waiting = [layout["tasks"], *_all_of("files", [*listings, members, layout])]
    readings = _add_reading(waiting, source, steps.one(layout["sorter"]), prefix)
    # The rows of plain folders are complete as they are listed, and do not take this way.
    to_join, tags = _all_of("to_join", readings), ["rows", "ignored"]
    joined = steps.for_each_key(
        to_join, f"{prefix}Join", _join, source, tags=tags, sums=_SCAN_RESULT
    )
    made = [*listings, members, layout, *readings, joined]
    return Read(_all_of("rows", made), _all_of("scan_result", made), _all_of("ignored", made))


def _add_listing(pipeline: beam.Pipeline, source: _Input, prefix: str) -> list[steps.Results]:
    sums = _SCAN_RESULT | {"inventories": Inventories, "file_count": ListingSize}
    tags, first = ["tasks", "files", "unpacked", "ignored"], stages.ListInput(source.options)
    rounds = [
        steps.once(pipeline, f"{prefix}List1", _list, first, source, False, tags=tags, sums=sums)
    ]
    for number in range(2, _ROUNDS + 1):
        name, waiting, is_last = f"{prefix}List{number}", rounds[-1]["tasks"], number == _ROUNDS
        # An archive's members that are rejected by name come as rows.
        rounds.append(
            steps.spread(waiting, name, _list, source, is_last, tags=[*tags, "rows"], sums=sums)
        )
    return rounds


def _add_reading(
    waiting: list[PCollection], source: _Input, sorter: steps.Side, prefix: str
) -> list[steps.Results]:
    rounds, tags = [], ["rows", "to_join", "tasks", "ignored"]
    for number in range(1, _ROUNDS + 1):
        name, is_last = f"{prefix}Read{number}", number == _ROUNDS
        rounds.append(
            steps.spread(
                waiting, name, _read, source, is_last, sorter, tags=tags, sums=_SCAN_RESULT
            )
        )
        waiting = [rounds[-1]["tasks"]]
    return rounds


def _all_of(tag: str, made: list[steps.Results]) -> list[PCollection]:
    return [results[tag] for results in made if tag in results]


def _taken_ids(rows: pa.Table, names: list[str]) -> Outputs:
    yield "ids", merging.ids_under(rows, names)


def _check_ids(rows: pa.Table, taken: list[str], path: str) -> Outputs:
    merging.refuse_taken_ids(rows, taken, path)
    yield "rows", rows


def _samples(rows: pa.Table) -> Outputs:
    return (("samples", steps.Plain(sample)) for sample in to_samples(rows))


def is_on_one_machine(pipeline: beam.Pipeline) -> bool:
    return isinstance(pipeline.runner, FnApiRunner)


class ReadRows(beam.PTransform):
    """Lists and parses `config.input` on the workers, and gives packed tables of rows."""

    def __init__(self, config: Config) -> None:
        super().__init__("ReadSamples")
        self._inputs = [config.view(SourceOptions)._replace(input=each) for each in config.inputs]
        first = config.first_inputs
        self._names = merging.id_prefixes(first, config.inputs[len(first) :])

    def expand(self, begin: beam.pvalue.PBegin) -> PCollection:
        inputs, work, names = self._inputs, self._inputs[0].unpacked, self._names
        if storage.is_remote(work) and is_on_one_machine(begin.pipeline):
            inputs = [each._replace(unpacked=ForOneMachine(work)) for each in inputs]
        read = Read([], [], [])
        for number, options in enumerate(inputs):
            prefix = f"Input{number + 1}/" if inputs[1:] else ""
            own = _read_input(begin.pipeline, _Input(options, number, names[number]), prefix)
            # The first input may have no prefix to keep its own ids apart.
            if number == 0 and inputs[1:] and not names[0]:
                ids = steps.for_each(own.rows, "TakenIds", _taken_ids, names[1:], tags=["ids"])
            elif number and not names[0]:
                check = _check_ids, steps.Side([ids["ids"]], steps.chained), options.input
                own.rows[:] = steps.for_each(
                    own.rows, f"{prefix}CheckIds", *check, tags=["rows"]
                ).values()
            for collections, more in zip(read, own, strict=True):
                collections += more
        rows = steps.united(read.rows, "Rows")
        setattr(rows, _READ, read._replace(rows=[rows]))
        return rows


class ReadSamples(ReadRows):
    """Lists and parses `config.input` on the workers, and gives a `Sample` for each image."""

    def expand(self, begin: beam.pvalue.PBegin) -> PCollection:
        rows = super().expand(begin)
        samples = steps.for_each(rows, "Samples", _samples, tags=["samples"])["samples"]
        setattr(samples, _READ, getattr(rows, _READ))
        return samples


def read_upstream(samples: PCollection) -> Read:
    """Returns what each `ReadSamples` that feeds these samples has found.

    Findings bypass the user's own transforms, which then need to know about nothing but samples.
    It has rows only if no such transform lies between.
    """
    found, seen, waiting = Read([], [], []), set(), [samples]
    while waiting:
        collection = waiting.pop()
        if id(collection) in seen:
            continue
        seen.add(id(collection))
        if hasattr(collection, _READ):
            read = getattr(collection, _READ)
            found.rows.extend(read.rows if collection is samples else ())
            found.scan_result.extend(read.scan_result)
            found.ignored.extend(read.ignored)
        elif collection.producer is not None:
            waiting += collection.producer.inputs
    return found
