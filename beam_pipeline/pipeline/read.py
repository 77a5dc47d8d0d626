"""`ReadSamples`, which lists and parses the inputs and yields a row or a sample for each image.

Each input passes through these steps. The `sources` package does the work.

    List1..3                  list the files and the members of archives
    PartitionMembers, Index   index the members, so that they can be opened like files
    FindLayout                decide from the inventory how the input is laid out
    Read1..3                  classify the files and parse the annotations
    Join                      match annotations with images by name
"""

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
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs, SideInput
from beam_pipeline.sources import stages, tasks, user_reader
from beam_pipeline.sources.containers.archives import index
from beam_pipeline.sources.containers.archives.index import Indexed, UnpackedBatch
from beam_pipeline.sources.joining import join, merging
from beam_pipeline.sources.joining.join_buckets import Batch, RowPartitioner, group_by_key
from beam_pipeline.sources.layout.read_plan import FileSorter
from beam_pipeline.sources.listing import FileBatch
from beam_pipeline.sources.listing.inventory import Inventories, Inventory, ListingSize
from beam_pipeline.sources.rows import Joinable
from beam_pipeline.sources.scan_result import Diagnostics, ScanResult
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage.scratch import ForOneMachine

# A task can yield more tasks, which the next round spreads over the workers. Listing and reading
# each have this many rounds, so the graph has the same shape for every input. The last round runs
# all remaining tasks where they arise.
_ROUNDS = 3
# The attribute under which a collection of rows or samples keeps its `ReadOutputs`.
_OUTPUTS_ATTRIBUTE = "_shardwright_read"
# The tags of the items that are emitted unchanged and without a key.
_TAG_BY_TYPE = {UnpackedBatch: "unpacked", Indexed: "indexed", FileSorter: "sorter"}
_SCAN_RESULT_SUM: dict[str, Any] = {"scan_result": ScanResult}


class ReadOutputs(NamedTuple):
    """The collections that reading produces. They are attached to the one that a user sees."""

    # Tables of rows.
    rows: list[PCollection]
    # Partial sums of the `ScanResult`.
    scan_results: list[PCollection]
    # Lists of ignored files.
    ignored: list[PCollection]


class _Input(NamedTuple):
    """One of the run's inputs."""

    options: SourceOptions
    # The position among the inputs, from 0.
    number: int
    # The ids of this input's images start with this text, which may be empty.
    id_prefix: str


class ReadRows(beam.PTransform):
    """A Beam transform that lists and parses `config.input`, and emits packed tables of rows.

    `WriteDataset` accepts these tables directly, which saves making a `Sample` of each row.
    """

    def __init__(self, config: Config) -> None:
        super().__init__("ReadSamples")
        self._inputs = [config.view(SourceOptions)._replace(input=path) for path in config.inputs]
        first_inputs = config.first_inputs
        added_inputs = config.inputs[len(first_inputs) :]
        self._id_prefixes = merging.id_prefixes(first_inputs, added_inputs)

    def expand(self, begin: beam.pvalue.PBegin) -> PCollection:
        """Adds the steps that read each input, and returns the rows of all inputs."""
        pipeline = begin.pipeline
        inputs = self._inputs
        work_folder = inputs[0].unpacked
        if storage.is_remote(work_folder) and is_on_one_machine(pipeline):
            inputs = [options._replace(unpacked=ForOneMachine(work_folder)) for options in inputs]

        has_several = len(inputs) > 1
        # Without a prefix, the first input can hold ids that a later input would give too.
        ids_may_clash = has_several and not self._id_prefixes[0]
        all_rows: list[PCollection] = []
        scan_results: list[PCollection] = []
        ignored: list[PCollection] = []
        for number, options in enumerate(inputs):
            label = f"Input{number + 1}/" if has_several else ""
            source = _Input(options, number, self._id_prefixes[number])
            read = _add_input(pipeline, source, label)
            if ids_may_clash and number == 0:
                taken_ids = _add_taken_ids(read.rows, later_prefixes=self._id_prefixes[1:])
            if ids_may_clash and number > 0:
                all_rows.append(_add_id_check(read.rows, taken_ids, options.input, label))
            else:
                all_rows += read.rows
            scan_results += read.scan_results
            ignored += read.ignored

        rows = steps.flatten(all_rows, "Rows")
        setattr(rows, _OUTPUTS_ATTRIBUTE, ReadOutputs([rows], scan_results, ignored))
        return rows


class ReadSamples(ReadRows):
    """A Beam transform that reads the input of a `Config` and emits a `Sample` for each image.

    Apply it to the pipeline itself. The workers list the input, detect its layout and parse its
    labels and annotations, as `convert` does. A sample says where its image is, and holds no
    pixels. Filter or change the samples with your own transforms, and then pass them to
    `WriteDataset`, which applies the options about splits, classes, limits and image sizes.

    For a local run, name `FnApiRunner`. Beam's `DirectRunner` first tries to download a program.

    Args:
        config: The options of the conversion. This transform uses `input` and the options that
            say how to read it, such as `input_format` and `label_pattern`. Work files for
            archives go under `output`. Give the same `Config` to `WriteDataset`.

    Returns:
        A `PCollection` with one `Sample` for each image, in no particular order. A sample's
        `split` is None unless the input states one. Its `problem` is set if it is already known
        that the image will be rejected.

    Raises:
        ShardwrightError: While the pipeline runs, if the input is missing, cannot be read, or is
            so ambiguous that the run stops to ask. A runner whose workers are other processes
            reports this as the text of its own exception. Inputs that cannot be combined are
            refused earlier, when the transform is created.

    Example:
        Count the images of each class in a folder that has a subfolder for each class:

        >>> import apache_beam as beam
        >>> from beam_pipeline import Config, ReadSamples
        >>> config = Config(input="photos", output="unused")
        >>> with beam.Pipeline("FnApiRunner") as pipeline:
        ...     _ = (
        ...         pipeline
        ...         | ReadSamples(config)
        ...         | beam.FlatMap(lambda sample: sample.labels)
        ...         | beam.combiners.Count.PerElement()
        ...         | beam.combiners.ToList()
        ...         | beam.Map(lambda counts: print(sorted(counts)))
        ...     )
        [('cats', 10), ('dogs', 5)]
    """

    def expand(self, begin: beam.pvalue.PBegin) -> PCollection:
        """Adds the steps that read each input, and returns the collection of samples."""
        rows = super().expand(begin)
        samples = steps.for_each(rows, "Samples", _to_samples, tags=["samples"])["samples"]
        setattr(samples, _OUTPUTS_ATTRIBUTE, getattr(rows, _OUTPUTS_ATTRIBUTE))
        return samples


def is_on_one_machine(pipeline: beam.Pipeline) -> bool:
    """Returns whether all workers run on this machine, and so can share its disk."""
    return isinstance(pipeline.runner, FnApiRunner)


def read_upstream(samples: PCollection) -> ReadOutputs:
    """Returns the outputs of every `ReadSamples` that feeds this collection.

    It finds them by walking up the graph. Scan results and ignored files thus bypass a user's own
    transforms, which need to handle nothing but samples. `rows` is empty if there is such a
    transform in between, because the transform may have changed the samples.
    """
    upstream = ReadOutputs(rows=[], scan_results=[], ignored=[])
    visited = set()
    to_visit = [samples]
    while to_visit:
        collection = to_visit.pop()
        if id(collection) in visited:
            continue
        visited.add(id(collection))
        if hasattr(collection, _OUTPUTS_ATTRIBUTE):
            read = getattr(collection, _OUTPUTS_ATTRIBUTE)
            if collection is samples:
                upstream.rows.extend(read.rows)
            upstream.scan_results.extend(read.scan_results)
            upstream.ignored.extend(read.ignored)
        elif collection.producer is not None:
            to_visit += collection.producer.inputs
    return upstream


def _add_input(pipeline: beam.Pipeline, source: _Input, label: str) -> ReadOutputs:
    """Adds all the steps that read one input, and returns their outputs.

    The steps' names start with `label`.
    """
    listings = _add_listing(pipeline, source, label)
    members = _add_member_index(listings, source, label)
    layout = steps.once(
        pipeline,
        f"{label}FindLayout",
        _find_layout,
        source,
        steps.total(Inventories, *_with_tag("inventories", listings)),
        steps.all_values(members["indexed"]),
        tags=["sorter", "tasks", "files", "ignored"],
        sums=_SCAN_RESULT_SUM,
    )
    work = [layout["tasks"], *_with_tag("files", [*listings, members, layout])]
    readings = _add_reading(work, source, steps.only_value(layout["sorter"]), label)
    # The rows of plain class folders need no annotations, so they bypass the join.
    joined = steps.for_each_key(
        _with_tag("to_join", readings),
        f"{label}Join",
        _join,
        source,
        tags=["rows", "ignored"],
        sums=_SCAN_RESULT_SUM,
    )
    all_results = [*listings, members, layout, *readings, joined]
    return ReadOutputs(
        rows=_with_tag("rows", all_results),
        scan_results=_with_tag("scan_result", all_results),
        ignored=_with_tag("ignored", all_results),
    )


def _add_listing(pipeline: beam.Pipeline, source: _Input, label: str) -> list[steps.Results]:
    """Adds the rounds that list the input, and returns the outputs of each round."""
    tags = ["tasks", "files", "unpacked", "ignored"]
    sums = _SCAN_RESULT_SUM | {"inventories": Inventories, "file_count": ListingSize}
    first_task = stages.ListInput(source.options)
    is_last_round = False
    results = steps.once(
        pipeline, f"{label}List1", _list, first_task, source, is_last_round, tags=tags, sums=sums
    )
    rounds = [results]
    for number in range(2, _ROUNDS + 1):
        is_last_round = number == _ROUNDS
        results = steps.for_each_shuffled(
            results["tasks"],
            f"{label}List{number}",
            _list,
            source,
            is_last_round,
            # A member of an archive that is rejected for its name comes as a row.
            tags=[*tags, "rows"],
            sums=sums,
        )
        rounds.append(results)
    return rounds


def _add_member_index(listings: list[steps.Results], source: _Input, label: str) -> steps.Results:
    """Adds the steps that index the archives' members, and returns the last step's outputs."""
    partitioned = steps.for_each(
        _with_tag("unpacked", listings),
        f"{label}PartitionMembers",
        _partition_members,
        steps.total(ListingSize, *_with_tag("file_count", listings)),
        tags=["members"],
    )
    return steps.for_each_key(
        partitioned["members"],
        f"{label}Index",
        _write_index,
        source,
        tags=["indexed", "files", "ignored"],
        sums=_SCAN_RESULT_SUM,
    )


def _add_reading(
    work: list[PCollection], source: _Input, sorter: SideInput, label: str
) -> list[steps.Results]:
    """Adds the rounds that process files and tasks, and returns the outputs of each round."""
    rounds = []
    for number in range(1, _ROUNDS + 1):
        is_last_round = number == _ROUNDS
        results = steps.for_each_shuffled(
            work,
            f"{label}Read{number}",
            _read,
            source,
            is_last_round,
            sorter,
            tags=["rows", "to_join", "tasks", "ignored"],
            sums=_SCAN_RESULT_SUM,
        )
        rounds.append(results)
        work = [results["tasks"]]
    return rounds


def _add_taken_ids(first_rows: list[PCollection], later_prefixes: list[str]) -> SideInput:
    """Returns a placeholder for the first input's ids that start like those of a later input.

    It adds the step that finds them.
    """
    results = steps.for_each(first_rows, "TakenIds", _find_taken_ids, later_prefixes, tags=["ids"])
    return steps.all_items(results["ids"])


def _add_id_check(
    rows: list[PCollection], taken_ids: SideInput, path: str, label: str
) -> PCollection:
    """Adds a step that fails if a later input has a taken id, and returns the checked rows."""
    results = steps.for_each(rows, f"{label}CheckIds", _check_ids, taken_ids, path, tags=["rows"])
    return results["rows"]


def _with_tag(tag: str, all_results: list[steps.Results]) -> list[PCollection]:
    """Returns the collection with this tag from each step that has one."""
    return [results[tag] for results in all_results if tag in results]


def _tag_items(items: Iterable[Any], source: _Input, join_buckets: int = 1) -> Outputs:
    """Turns what the `sources` package yields into step outputs, with a tag for each type.

    The tags are `rows`, `to_join`, `tasks`, `files`, `unpacked`, `indexed`, `sorter`,
    `inventories`, `file_count`, `scan_result` and `ignored`.
    """
    to_join = RowPartitioner(join_buckets)
    for item in items:
        if isinstance(item, Joinable):
            for bucket, joinables in to_join.add(item):
                yield "to_join", bucket, joinables
        elif isinstance(item, pa.Table):
            yield "rows", merging.with_id_prefix(item, source.id_prefix)
        elif isinstance(item, Task | FileBatch):
            tag = "tasks" if isinstance(item, Task) else "files"
            yield tag, ANYWHERE, item
        elif isinstance(item, Inventory):
            yield "inventories", item
            yield "file_count", item
        elif type(item) in _TAG_BY_TYPE:
            yield _TAG_BY_TYPE[type(item)], item
        else:
            yield "scan_result", merging.with_class_offset(item, source.number)
            if isinstance(item, Diagnostics) and item.ignored_files:
                yield "ignored", item.ignored_files
    for bucket, joinables in to_join.flush():
        yield "to_join", bucket, joinables


def _list(task: Task, source: _Input, is_last_round: bool) -> Outputs:
    """Runs a listing task, and yields the `files`, `unpacked` members and further `tasks` it finds.

    It also yields `ignored` files, the `rows` of members that are rejected for their names, and
    values for the sums `inventories`, `file_count` and `scan_result`. The last round runs the
    further tasks itself.
    """
    items = tasks.exhaust(task) if is_last_round else task.run()
    return _tag_items(items, source)


def _partition_members(batch: UnpackedBatch, listing_size: ListingSize) -> Outputs:
    """Yields a batch's archive members under `members`, keyed by their bucket of the index."""
    for bucket, members in index.partition(batch, listing_size).items():
        yield "members", bucket, members


def _write_index(key: tuple[int, int], members: Iterable[Any], source: _Input) -> Outputs:
    """Writes one bucket of the members' index, and yields its `Indexed` under `indexed`.

    It yields the members that are input under `files`, and diagnostics under `scan_result` and
    `ignored`.
    """
    items = index.write(key, members, source.options.unpacked)
    if source.options.reader:
        return _tag_items(user_reader.refusing_repeated_paths(items, source.options), source)
    return _tag_items(items, source)


def _find_layout(source: _Input, inventories: Inventories, indexed: Iterable[Indexed]) -> Outputs:
    """Decides how the input is laid out, and yields its `FileSorter` under `sorter`.

    It also yields the `tasks` that read the input, any `files` that it listed on the way, and
    metadata and diagnostics under `scan_result` and `ignored`.
    """
    mount = index.mounted(indexed, source.options.unpacked)
    items = mount.serving(lambda: stages.find_layout(inventories, source.options, mount))
    return _tag_items(items, source)


def _read(
    work: Task | FileBatch, source: _Input, is_last_round: bool, sorter: FileSorter
) -> Outputs:
    """Classifies a batch of listed files, or runs a task, with the archives' members mounted.

    It yields finished `rows`, images and annotations under `to_join`, further `tasks`, and metadata
    and diagnostics under `scan_result` and `ignored`. The last round runs a task's further tasks
    itself.
    """
    if isinstance(work, FileBatch):
        run = functools.partial(sorter.sort_out, work)
    elif is_last_round:
        run = functools.partial(tasks.exhaust, work)
    else:
        run = functools.partial(work.run)
    return _tag_items(sorter.mount.serving(run), source, sorter.join_buckets)


def _join(_: int, bucket: Iterable[Batch], source: _Input) -> Outputs:
    """Joins the images and annotations that share a name, and yields tables under `rows`.

    It yields the diagnostics under `scan_result`, and any ignored files under `ignored`.
    """
    batcher = RowBatcher()
    diagnostics = Diagnostics()
    for items in group_by_key(bucket):
        for row in join.join(items, source.options, diagnostics):
            full_tables = batcher.add(row)
            if full_tables:
                yield from _tag_items(full_tables, source)
    yield from _tag_items([*batcher.flush(), diagnostics], source)


def _find_taken_ids(rows: pa.Table, prefixes: list[str]) -> Outputs:
    """Yields under `ids` a list of the ids that start with one of the prefixes and a slash."""
    yield "ids", merging.ids_under(rows, prefixes)


def _check_ids(rows: pa.Table, taken_ids: list[str], path: str) -> Outputs:
    """Yields the table unchanged under `rows`, or raises an error if it has a taken id."""
    merging.refuse_taken_ids(rows, taken_ids, path)
    yield "rows", rows


def _to_samples(rows: pa.Table) -> Outputs:
    """Yields a `Sample` for each row under `samples`, not packed, so that a user can read it."""
    for sample in to_samples(rows):
        yield "samples", steps.Plain(sample)
