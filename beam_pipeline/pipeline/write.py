"""`WriteDataset`, which turns samples into a published data set.

After the steps of `select.py` and `prepare.py`, the graph continues with these:

    Begin        opens a transaction on the output, and sees whether there is anything to do
    Encode       encodes each work unit into a part file
    (curate.py)  drops copies and keeps copies in one split, if the options ask for either
    Lists        stages the lists of rejected, ignored and duplicate files
    Validate     fails the run if the totals show that nothing should be published
    Cut          plans the shards and the manifest files of each split
    Stage        writes those files into the work folder
    Publish      commits the staged files

The graph is the same if the output is up to date. Its steps then have nothing to do.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import PCollection

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.curation import compared, quality
from beam_pipeline.curation.duplicates import DuplicateStats
from beam_pipeline.curation.final_splits import SplitSummary
from beam_pipeline.dataset import layout, manifest_files
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.encoding.units import EncodeContext
from beam_pipeline.pipeline import counters, lists, prepare, runners, steps
from beam_pipeline.pipeline.curate import curate
from beam_pipeline.pipeline.encode import Conversion, EncodeUnits
from beam_pipeline.pipeline.prepare import Decided
from beam_pipeline.pipeline.read import is_on_one_machine
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.pipeline.select import select
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs, SideInput
from beam_pipeline.progress import Progress, ProgressCounter
from beam_pipeline.selection.units import UnitSummary, first_numbers
from beam_pipeline.writing import (
    commit,
    manifest,
    overwrite,
    questions,
    room,
    shards,
    staging,
    summary,
    validation,
)
from beam_pipeline.writing.decision import Decision
from beam_pipeline.writing.publish import publish_dataset
from beam_pipeline.writing.shards import Sharding, ShardPlan
from beam_pipeline.writing.transaction import CommitConflict, Transaction

_log = logging.getLogger(__name__)

_TOTALS_SUM = {"totals": WriteStats}
# One thread is always left for the shards.
_MOST_MANIFEST_THREADS = room.SHARDS_AT_ONCE - 1


class WriteDataset(beam.PTransform):
    """A Beam transform that writes samples to `config.output` as a data set.

    Apply it to a `PCollection` of `Sample`s, which may come from `ReadSamples` or from anywhere
    else, such as a database. Each needs a unique `id`. The transform does the rest of what
    `convert` does: it assigns splits, shuffles, decodes and resizes the images, cuts the records
    into balanced shards, and publishes them with `stats.json`. Samples that you filter out
    beforehand are not counted in `stats.json`.

    A run that is interrupted reuses its finished work when it is repeated. If the output already
    holds the same data set, nothing is written.

    For a local run, name `FnApiRunner`. Beam's `DirectRunner` first tries to download a program.

    Args:
        config: The options of the conversion, such as `output`, `image_size` and `splits`.
        progress: A function that is called as `progress(done, total)` with counts of images. It
            is called only if the workers run in this process.

    Returns:
        A `PCollection` with one element, the path of the output folder. The element is emitted
        once the data set is complete there, so later steps can read the data set.

    Raises:
        ShardwrightError: While the pipeline runs, if a sample is invalid, ids repeat, too many
            images are rejected, the output holds another data set and `overwrite` is not set,
            storage fails, or the run stops to ask. A runner whose workers are other processes
            reports this as the text of its own exception.

    Example:
        Write a data set of the cats alone:

        >>> import apache_beam as beam
        >>> import json
        >>> from pathlib import Path
        >>> from beam_pipeline import Config, ReadSamples, WriteDataset
        >>> config = Config(input="photos", output="cats", image_size=32)
        >>> with beam.Pipeline("FnApiRunner") as pipeline:
        ...     _ = (
        ...         pipeline
        ...         | ReadSamples(config)
        ...         | beam.Filter(lambda sample: "cats" in sample.labels)
        ...         | WriteDataset(config)
        ...         | beam.Map(lambda folder: print("Published", Path(folder).name))
        ...     )
        Published cats
        >>> json.loads(Path("cats/stats.json").read_text())["counts"]["written"]
        10
    """

    def __init__(self, config: Config, progress: Progress | None = None) -> None:
        super().__init__()
        self._config = config
        self._progress = Relay(ProgressCounter(progress).advance)

    def expand(self, samples: PCollection) -> PCollection:
        """Adds all steps from selection to publishing, and returns the output folder."""
        config = self._config
        pipeline = samples.pipeline
        runners.equip_workers(pipeline)
        cores = runners.cores_per_worker(pipeline, config.workers)

        selected = select(samples, config, may_write=True)
        decisions = prepare.decide(selected, config, may_write=True)
        ordered = prepare.order(selected.rows, decisions, config.seed)
        decided = steps.only_value(decisions["decided"])
        begun = steps.once(
            pipeline,
            "Begin",
            _begin,
            decided,
            ordered.summaries,
            ordered.matching_rows,
            _Machine(cores, is_on_one_machine(pipeline)),
            self._progress,
            tags=["conversion", "numbers", "ignored_count"],
        )
        conversion = steps.only_value(begun["conversion"])

        numbers = steps.only_value(begun["numbers"])
        # If copies are dropped or moved, the totals are known only after that.
        acts_on_copies = config.curation.acts_on_copies
        encoded = steps.for_each_shuffled(
            ordered.units,
            "Encode",
            EncodeUnits(
                runners.cores_in_this_process(pipeline, config.workers),
                self._progress,
                runners.is_dataflow(pipeline.options),
            ),
            conversion,
            numbers,
            tags=["parts", "to_list", *(["hashes", "to_curate"] if acts_on_copies else [])],
            sums=None if acts_on_copies else _TOTALS_SUM,
        )
        kept = encoded
        to_list = [encoded["to_list"]]
        split_summaries = []
        if acts_on_copies:
            curated = curate(encoded, conversion, numbers, config.view(SelectionOptions))
            kept = curated.kept
            to_list.append(curated.to_list)
            split_summaries.append(curated.split_summary)
        listed = _add_lists(to_list, selected.ignored, begun, config)

        totals = steps.total(WriteStats, kept["totals"])
        staged_lists = steps.all_values(listed["staged"])
        # The remaining steps take this copy of the conversion, so they wait for the validation.
        validated = steps.computed(
            pipeline, "Validate", _validate, conversion, totals, staged_lists
        )
        staged = _add_staging(kept["parts"], validated, cores)
        published = steps.once(
            pipeline,
            "Publish",
            _publish,
            validated,
            decided,
            totals,
            steps.all_values(staged),
            staged_lists,
            steps.total(DuplicateStats, listed["duplicates"]),
            steps.all_values(*split_summaries),
            tags=["output"],
        )
        return published["output"]


class _Machine(NamedTuple):
    """What is known about the machine of a worker."""

    # The number of cores that one worker uses.
    cores: int
    runs_all_workers: bool


def _add_lists(
    rows: list[PCollection], ignored: list[PCollection], begun: steps.Results, config: Config
) -> steps.Results:
    """Adds the step `lists.make_list` and the steps that feed it, and returns its outputs."""
    conversion = steps.only_value(begun["conversion"])
    to_list = list(rows)
    if ignored:
        partitioned = steps.for_each(
            ignored,
            "PartitionIgnored",
            lists.partition_ignored,
            conversion,
            steps.only_value(begun["ignored_count"]),
            tags=["to_list"],
        )
        to_list.append(partitioned["to_list"])
    if config.overwrite and not config.base:
        old_rows = steps.once(
            rows[0].pipeline,
            "ReadReplaced",
            lists.read_replaced,
            conversion,
            tags=["to_list"],
        )
        to_list.append(old_rows["to_list"])
    return steps.for_each_key(
        to_list,
        "Lists",
        lists.make_list,
        conversion,
        tags=["staged"],
        sums={"duplicates": DuplicateStats},
    )


def _add_staging(parts: PCollection, conversion: SideInput, cores: int) -> PCollection:
    """Adds the steps that plan and write the files. Returns their `Shard`s and `StagedFile`s."""
    # A worker with several cores is the only worker. One key gives it all plans in one call, so
    # that it can work on several at a time.
    plan_key = 0 if cores > 1 else ANYWHERE
    planned = steps.for_each_key(parts, "Cut", _cut, conversion, plan_key, tags=["plans"])
    staged = steps.for_each_key(
        planned["plans"], "Stage", _stage, conversion, cores, tags=["staged"]
    )
    return staged["staged"]


def _begin(
    decided: Decided,
    units: list[UnitSummary],
    matching_rows: int,
    machine: _Machine,
    progress: Relay,
) -> Outputs:
    """Opens the output, and yields the `Conversion`, the units' numbers and the ignored count.

    If there is nothing to do, no unit gets numbers, and so none is encoded.
    """
    decision = decided.decision
    wanted = decision.wanted
    update = decision.update
    options = wanted.options
    replaced_stats = None
    numbers = {}
    with commit.refusal_leaves_no_work(options.unpacked):
        transaction = _open_output(decided, units, matching_rows)
        counters.add(counters.state(transaction.state))
        context = _encode_context(decision, units, transaction)
        if transaction.state == "to_do":
            questions.ask_about_columns(wanted.spec.schema.column_types, wanted)
            workload = room.Workload(
                options=options,
                context=context,
                units=units,
                sampler=decision.measures.sampler,
                update=update,
                cores=machine.cores,
            )
            transaction = room.make_room(transaction, workload, machine.runs_all_workers)
            # Making room may have moved the parts to a local folder.
            context = dataclasses.replace(context, parts=transaction.parts)
            numbers = first_numbers(units)
            if options.overwrite and not update:
                replaced_stats = overwrite.readable_stats(options.output)
            counters.add(counters.IMAGES_TO_DO, context.images)
            progress.send(0, context.images)
    conversion = Conversion(
        transaction=transaction,
        context=context,
        wanted=wanted,
        update=update,
        replaced=replaced_stats,
        divides_training=decision.scan_result.metadata.divides_training,
    )
    yield "conversion", conversion
    yield "numbers", numbers
    yield "ignored_count", decision.scan_result.diagnostics.ignored.total()


def _open_output(decided: Decided, units: list[UnitSummary], matching_rows: int) -> Transaction:
    """Begins and returns a transaction on the output, whose `state` says if work remains.

    Raises OutputError if the run may not write there.
    """
    wanted = decided.decision.wanted
    options = wanted.options
    base = wanted.base
    difference = wanted.difference(units, decided.candidate, matching_rows)
    transaction = commit.begin(
        options.output,
        wanted.fingerprint(units),
        difference,
        options.overwrite,
        options.is_in_place,
    )
    if base and options.is_in_place and transaction.number != base.commit + 1:
        # Another run has published to the base since this run read it.
        raise CommitConflict.at(options.output)
    if transaction.state != "up_to_date":
        return transaction
    if decided.has_resumed:
        return dataclasses.replace(transaction, state="completed")
    if base:
        # No new stats.json will record these warnings. One example is the warning about an id
        # that was added to --exclude and matches no image.
        warnings = decided.decision.scan_result.diagnostics.warnings
        for warning in sorted(warnings - set(base.stats.warnings)):
            _log.warning("%s", warning)
    return transaction


def _encode_context(
    decision: Decision, units: list[UnitSummary], transaction: Transaction
) -> EncodeContext:
    """Returns what the workers need to encode units, including what an update may reuse."""
    wanted = decision.wanted
    curation = wanted.options.curation
    to_encode = [unit for unit in units if not unit.is_left_out]
    context = EncodeContext(
        spec=wanted.spec,
        parts=transaction.parts,
        images=wanted.counts.images,
        source_bytes=sum(unit.source_bytes for unit in to_encode),
        objects=sum(unit.objects for unit in to_encode),
        is_remote=storage.is_remote(wanted.options.input),
        unwanted=functools.partial(quality.rows_to_drop, options=curation),
        to_compare=functools.partial(compared.to_compare, options=curation),
    )
    if decision.update:
        return context.reusing(decision.update.reuse, decision.update.copied)
    return context


def _validate(
    conversion: Conversion, totals: WriteStats, staged_lists: Iterable[StagedFile]
) -> Conversion:
    """Raises an error if the totals forbid publishing, or returns the conversion with `kinds`."""
    transaction = conversion.transaction
    context = conversion.context
    wanted = conversion.wanted
    kinds = summary.record_kinds(context.spec, totals)
    if transaction.state == "to_do":
        validation.check_all_came_back(totals, context.images, wanted.options.input)
        rejects = [file for file in staged_lists if file.name.startswith(f"{layout.REJECTED}/")]
        list_rejects = functools.partial(transaction.concatenate, "rejected.jsonl", rejects)
        validation.validate(totals, context.images, wanted.options, list_rejects)
        # A --transform can add columns, which show only in the encoded records.
        questions.ask_about_columns(manifest_files.column_types_of(kinds.features), wanted)
    return conversion._replace(kinds=kinds)


def _cut(
    split: str, split_parts: Iterable[Part], conversion: Conversion, plan_key: int | None
) -> Outputs:
    """Returns a plan for each shard and each manifest file of one split."""
    parts = list(split_parts)
    sharding = Sharding.of(conversion.wanted.options, conversion.context.spec.options)
    shards_to_keep = {}
    if conversion.update:
        shards_to_keep = conversion.update.shards_to_keep(conversion.kinds)
    with conversion.transaction.watching_for_conflict():
        shard_plans = list(shards.plan_shards(split, parts, sharding, shards_to_keep))
    manifest_plans = manifest.plan_manifest(split, parts, shard_plans)
    return [("plans", plan_key, plan) for plan in (*shard_plans, *manifest_plans)]


def _stage(_: int, plans: Iterable[Any], conversion: Conversion, cores: int) -> Outputs:
    """Writes planned shards and manifest files, and yields their `Shard`s and `StagedFile`s."""
    plans = list(plans)
    transaction = conversion.transaction
    kinds = conversion.kinds
    assert kinds
    shard_plans = [plan for plan in plans if isinstance(plan, ShardPlan)]
    manifest_plans = [plan for plan in plans if isinstance(plan, manifest.ManifestPlan)]
    columns = manifest_files.column_types_of(kinds.features)

    def stage(work: ShardPlan | list[manifest.ManifestPlan]) -> list[Any]:
        if isinstance(work, ShardPlan):
            return staging.stage_shard(transaction, work, kinds)
        return [manifest.stage_manifest(transaction, plan, columns) for plan in work]

    # A manifest file takes a core and much memory, whereas a shard mostly waits for storage. So
    # the manifest files are written in a few queues, each by one thread.
    queue_count = min(cores, _MOST_MANIFEST_THREADS)
    queues = [manifest_plans[first::queue_count] for first in range(queue_count)]
    all_work: list[Any] = [*queues, *shard_plans]
    for staged in storage.parallel_map(stage, all_work, room.SHARDS_AT_ONCE):
        for item in staged:
            yield "staged", item


def _publish(
    conversion: Conversion,
    decided: Decided,
    totals: WriteStats,
    staged: Iterable[Shard | StagedFile],
    staged_lists: Iterable[StagedFile],
    duplicate_stats: DuplicateStats,
    split_summaries: Iterable[SplitSummary],
) -> Outputs:
    """Publishes the staged files if there was anything to do, and yields the output folder."""
    transaction = conversion.transaction
    wanted = conversion.wanted
    options = wanted.options

    def build_and_check_stats(shards: list[Shard]) -> Stats:
        """Returns the data set's stats, unless a last stop or --strict refuses them."""
        scan_result = decided.decision.scan_result
        stats = summary.build_stats(wanted, scan_result, totals, duplicate_stats.summary, shards)
        for split_summary in split_summaries:
            stats.clusters = split_summary.clusters
            stats.warnings += split_summary.warnings
        if conversion.update:
            conversion.update.record_in(stats, totals, wanted.spec)
        questions.ask_before_publishing(stats, options)
        validation.check_strict(stats, options)
        return stats

    if transaction.state == "to_do":
        publish_dataset(
            transaction,
            [*staged, *staged_lists],
            build_and_check_stats,
            base=wanted.base.folder if wanted.base else None,
            inputs=sorted(decided.decision.scan_result.metadata.data_sets),
        )
    commit.delete_unpacked(options.unpacked)
    if options.strict and transaction.state != "to_do":
        validation.check_strict(read_stats(options.output), options)
    yield "output", steps.Plain(options.output)
