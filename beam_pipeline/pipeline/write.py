"""`WriteDataset`: from samples to a published data set."""

import dataclasses
import functools
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import PCollection

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.curation import duplicates, quality
from beam_pipeline.curation.duplicates import DuplicateStats
from beam_pipeline.dataset import layout, manifest_files
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.parts import Part
from beam_pipeline.encoding.units import EncodeContext
from beam_pipeline.pipeline import counters, lists, prepare, runners, steps
from beam_pipeline.pipeline.encode import Conversion, EncodeUnits
from beam_pipeline.pipeline.prepare import Decided
from beam_pipeline.pipeline.read import is_on_one_machine
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.pipeline.select import select
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs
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

_TOTALS = {"totals": WriteStats}


class WriteDataset(beam.PTransform):
    """Selects, orders, encodes, cuts and publishes samples to `config.output`.

    Gives one element, the output folder, once the data set is complete there. `progress` is
    called only if the workers run in this process.
    """

    def __init__(self, config: Config, progress: Progress | None = None) -> None:
        super().__init__()
        self._config = config
        self._progress = Relay(ProgressCounter(progress).advance)

    def expand(self, samples: PCollection) -> PCollection:
        config, pipeline = self._config, samples.pipeline
        runners.equip_workers(pipeline)
        cores = runners.cores_per_worker(pipeline, config.workers)
        selected = select(samples, config, may_write=True)
        decisions = prepare.decide(selected, config, may_write=True)
        ordered = prepare.order(selected.rows, decisions, config.seed)
        decided, machine = (
            steps.one(decisions["decided"]),
            _Machine(cores, is_on_one_machine(pipeline)),
        )
        known = decided, ordered.summaries, ordered.same, machine, self._progress
        begun = steps.once(
            pipeline, "Begin", _begin, *known, tags=["conversion", "numbers", "ignored"]
        )
        conversion, numbers = steps.one(begun["conversion"]), steps.one(begun["numbers"])

        encode = EncodeUnits(cores, self._progress, runners.is_dataflow(pipeline.options))
        # Where copies are dropped, the totals are known only after that.
        tags, sums = ["parts", "to_list"], _TOTALS if config.duplicates == "report" else {}
        kept = steps.spread(
            ordered.units, "Encode", encode, conversion, numbers, tags=tags, sums=sums
        )
        listed = _make_lists(kept["to_list"], selected.ignored, begun, config)
        if not sums:
            both = [kept["parts"], listed["skips"]]
            kept = steps.for_each_key(
                both, "SkipCopies", lists.skip_copies, conversion, tags=["parts"], sums=_TOTALS
            )

        totals, staged_lists = steps.total(WriteStats, kept["totals"]), steps.each(listed["staged"])
        valid = steps.computed(pipeline, "Validate", _validate, conversion, totals, staged_lists)
        # A worker that has several cores is the only one, and takes all plans at once.
        key = 0 if cores > 1 else ANYWHERE
        plans = steps.for_each_key(kept["parts"], "Cut", _cut, valid, key, tags=["plans"])["plans"]
        staged = steps.for_each_key(plans, "Stage", _stage, valid, tags=["staged"])["staged"]
        made = (
            totals,
            steps.each(staged),
            staged_lists,
            steps.total(DuplicateStats, listed["duplicates"]),
        )
        return steps.once(pipeline, "Publish", _publish, valid, decided, *made, tags=["output"])[
            "output"
        ]


class _Machine(NamedTuple):
    cores: int
    is_the_only_one: bool


def _make_lists(
    encoded: PCollection, ignored: list[PCollection], begun: dict[str, PCollection], config: Config
) -> dict[str, PCollection]:
    """Returns the outputs of `lists.make_list`."""
    to_list, conversion, tags = [encoded], steps.one(begun["conversion"]), ["to_list"]
    if ignored:
        total = steps.one(begun["ignored"])
        to_list += steps.for_each(
            ignored, "DealIgnored", lists.partition_ignored, conversion, total, tags=tags
        ).values()
    if config.overwrite and not config.base:
        to_list += steps.once(
            encoded.pipeline, "ReadReplaced", lists.read_replaced, conversion, tags=tags
        ).values()
    tags, sums = ["staged", "skips"], {"duplicates": DuplicateStats}
    return steps.for_each_key(to_list, "Lists", lists.make_list, conversion, tags=tags, sums=sums)


def _begin(
    decided: Decided, units: list[UnitSummary], same: int, machine: _Machine, progress: Relay
) -> Outputs:
    decision, options = decided.decision, decided.decision.wanted.options
    wanted, update = decision.wanted, decision.update
    with commit.refusal_leaves_no_work(options.unpacked):
        transaction = _open_output(decided, units, same)
        counters.add(counters.state(transaction.state))
        context, old, numbers = _context(decision, units, transaction), None, {}
        if transaction.state == "to_do":
            questions.ask_about_columns(wanted.spec.schema.column_types, wanted)
            work = room.Workload(
                options, context, units, decision.measures.sampler, update, machine.cores
            )
            transaction = room.make_room(transaction, work, machine.is_the_only_one)
            context, numbers = (
                dataclasses.replace(context, parts=transaction.parts),
                first_numbers(units),
            )
            if options.overwrite and not update:
                old = overwrite.readable_stats(options.output)
            counters.add(counters.IMAGES_TO_DO, context.images)
            progress.send(0, context.images)
    yield "conversion", Conversion(transaction, context, wanted, update, old)
    yield "numbers", numbers
    yield "ignored", decision.scan_result.diagnostics.ignored.total()


def _open_output(decided: Decided, units: list[UnitSummary], same: int) -> Transaction:
    wanted = decided.decision.wanted
    options, base = wanted.options, wanted.base
    difference = wanted.difference(units, decided.candidate, same)
    transaction = commit.begin(
        options.output,
        wanted.fingerprint(units),
        difference,
        options.overwrite,
        options.is_in_place,
    )
    if base and options.is_in_place and transaction.number != base.commit + 1:
        raise CommitConflict.at(options.output)
    if transaction.state != "up_to_date":
        return transaction
    if decided.has_resumed:
        return dataclasses.replace(transaction, state="completed")
    if base:
        # Such as of an id that was added to --exclude, and matches nothing.
        for warning in sorted(
            decided.decision.scan_result.diagnostics.warnings - set(base.stats.warnings)
        ):
            _log.warning("%s", warning)
    return transaction


def _context(
    decision: Decision, units: list[UnitSummary], transaction: Transaction
) -> EncodeContext:
    wanted, update = decision.wanted, decision.update
    to_encode, curation = [unit for unit in units if not unit.is_left_out], wanted.options.curation
    context = EncodeContext(
        spec=wanted.spec,
        parts=transaction.parts,
        images=wanted.counts.images,
        source_bytes=sum(unit.source_bytes for unit in to_encode),
        objects=sum(unit.objects for unit in to_encode),
        is_remote=storage.is_remote(wanted.options.input),
        unwanted=functools.partial(quality.unwanted, options=curation),
        to_compare=functools.partial(duplicates.to_compare, mode=curation.duplicates),
    )
    return context.reusing(update.reuse, update.copied) if update else context


def _validate(
    conversion: Conversion, totals: WriteStats, staged: Iterable[StagedFile]
) -> Conversion:
    transaction, context, wanted = conversion[:3]
    kinds = summary.record_kinds(context.spec, totals)
    if transaction.state == "to_do":
        validation.check_all_came_back(totals, context.images, wanted.options.input)
        rejects = [file for file in staged if file.name.startswith(f"{layout.REJECTED}/")]
        list_rejects = functools.partial(transaction.gather, "rejected.jsonl", rejects)
        validation.validate(totals, context.images, wanted.options, list_rejects)
        questions.ask_about_columns(manifest_files.column_types_of(kinds.features), wanted)
    return conversion._replace(kinds=kinds)


def _cut(split: str, its_parts: Iterable[Part], conversion: Conversion, key: int | None) -> Outputs:
    parts, update = list(its_parts), conversion.update
    sharding = Sharding.of(conversion.wanted.options, conversion.context.spec.options)
    keep = update.shards_to_keep(conversion.kinds) if update else {}
    with conversion.transaction.watching_for_conflict():
        plans = list(shards.plan_shards(split, parts, sharding, keep))
    return [("plans", key, plan) for plan in (*plans, *manifest.plan_manifest(split, parts, plans))]


def _stage(_: int, its_plans: Iterable[Any], conversion: Conversion) -> Outputs:
    plans, transaction, kinds = list(its_plans), conversion.transaction, conversion.kinds
    assert kinds
    manifests = [plan for plan in plans if isinstance(plan, manifest.ManifestPlan)]
    columns = manifest_files.column_types_of(kinds.features)

    def stage(plan: ShardPlan | None) -> list[Any]:
        if plan:
            return staging.stage_shard(transaction, plan, kinds)
        # These take turns, to save memory, while the shards wait for storage.
        return [manifest.stage_manifest(transaction, each, columns) for each in manifests]

    copies = [plan for plan in plans if isinstance(plan, ShardPlan)]
    for staged in storage.parallel_map(stage, [None, *copies], room.SHARDS_AT_ONCE):
        yield from (("staged", each) for each in staged)


def _publish(
    conversion: Conversion,
    decided: Decided,
    totals: WriteStats,
    staged: Iterable[Shard | StagedFile],
    staged_lists: Iterable[StagedFile],
    seen: DuplicateStats,
) -> Outputs:
    transaction, _, wanted, update = conversion[:4]
    options = wanted.options

    def describe(shards: list[Shard]) -> Stats:
        stats = summary.build_stats(
            wanted, decided.decision.scan_result, totals, seen.summary, shards
        )
        if update:
            update.record_in(stats, totals, wanted.spec)
        questions.ask_before_publishing(stats, options)
        validation.check_strict(stats, options)
        return stats

    if transaction.state == "to_do":
        publish_dataset(transaction, [*staged, *staged_lists], describe)
    commit.delete_unpacked(options.unpacked)
    if options.strict and transaction.state != "to_do":
        validation.check_strict(read_stats(options.output), options)
    yield "output", steps.Plain(options.output)
