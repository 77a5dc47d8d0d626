"""`WriteDataset`: from samples to a published data set."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton, TaggedOutput

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import EncodeOptions, SelectionOptions, WriteOptions
from beam_pipeline.curation import duplicates, quality
from beam_pipeline.curation.duplicates import DuplicateStats
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.parts import Part
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.encoding.survey import Survey
from beam_pipeline.encoding.units import EncodeContext
from beam_pipeline.pipeline import counters, steps
from beam_pipeline.pipeline.base import read_base
from beam_pipeline.pipeline.dedup import Deduplicate
from beam_pipeline.pipeline.encode import Conversion, EncodeUnits
from beam_pipeline.pipeline.lists import ListDropped, ListIgnored
from beam_pipeline.pipeline.order import OrderSamples
from beam_pipeline.pipeline.read import is_on_one_machine
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.pipeline.replaced import CompareWithReplaced
from beam_pipeline.pipeline.runners import cores_per_worker, equip_workers
from beam_pipeline.pipeline.select import SelectSamples, dropped_of
from beam_pipeline.pipeline.survey import take_survey
from beam_pipeline.progress import Progress, ProgressCounter
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection.units import WorkUnit, first_numbers
from beam_pipeline.sources.findings import Findings
from beam_pipeline.sources.joining.warnings import of_reading
from beam_pipeline.writing import (
    commit,
    manifest,
    questions,
    room,
    settle,
    shards,
    staging,
    summary,
    validation,
)
from beam_pipeline.writing.identity import Recognised, WantedDataset
from beam_pipeline.writing.publish import publish_dataset
from beam_pipeline.writing.shards import Sharding, ShardPlan
from beam_pipeline.writing.transaction import CommitConflict
from beam_pipeline.writing.update import Update

_log = logging.getLogger(__name__)

_PLANS_IN_A_BATCH = 64


class WriteDataset(beam.PTransform):
    """Selects, orders, encodes, cuts and publishes samples to `config.output`.

    Gives one element, the output folder, once the data set is complete there. `progress` is
    called only if the workers run in this process.
    """

    def __init__(self, config: Config, progress: Progress | None = None) -> None:
        super().__init__()
        self._config = config
        self._progress = Relay(ProgressCounter(progress).advance)

    def expand(self, samples: beam.PCollection) -> beam.PCollection:
        config, progress = self._config, self._progress
        options, stored = config.view(WriteOptions), config.view(EncodeOptions)
        equip_workers(samples.pipeline)
        cores = cores_per_worker(samples.pipeline, config.workers)
        base = read_base(samples.pipeline, config, may_write=True)
        selected = samples | "Select" >> SelectSamples(config.view(SelectionOptions), base)
        schema, findings = AsSingleton(selected["schema"]), AsSingleton(selected["findings"])
        ordered = selected["batches"] | "Order" >> OrderSamples(config)
        of_base = map(AsSingleton, (base.base, base.last_source_id) if base else ())
        heads = AsList(ordered["units"] | "Heads" >> beam.FlatMap(room.head_of))
        machine = heads, cores, is_on_one_machine(samples.pipeline)
        sample = AsSingleton(
            take_survey(samples, selected["batches"], config.view(SelectionOptions))
        )
        begin = beam.FlatMap(
            _begin, options, stored, schema, findings, sample, progress, *machine, *of_base
        )
        begun = ordered["summaries"] | "Begin" >> begin.with_outputs("conversion", main="numbers")
        conversion = AsSingleton(begun.conversion | "ConversionAside" >> steps.side_copy())
        encode = EncodeUnits(begun.numbers, conversion, cores, progress)
        encoded = ordered["units"] | "EncodeUnits" >> encode
        kept = encoded | "Deduplicate" >> Deduplicate(config.duplicates, conversion)
        totals, seen = AsSingleton(kept["totals"]), AsSingleton(kept["duplicates"])
        validate = beam.Map(_validate, totals, AsList(kept["rejects"]))
        valid = AsSingleton(begun.conversion | "Validate" >> validate)
        staged = kept["parts"] | "WriteShards" >> _WriteShards(cores, valid)
        digests = encoded | "Digests" >> beam.Map(lambda unit: unit.digests)
        lists = [kept["rejects"], kept["copies"]]
        lists.append(selected["each_finding"] | "ListIgnored" >> ListIgnored(findings, conversion))
        if dropped := dropped_of(selected):
            capped = dropped | "Dropped" >> beam.Flatten()
            lists.append(capped | "ListDropped" >> ListDropped(findings, conversion))
        if config.overwrite and not base:
            lists.append(begun.conversion | "Replaced" >> CompareWithReplaced(encoded))
        made = (staged, *lists, digests) | beam.Flatten() | beam.combiners.ToList()
        return made | "Publish" >> beam.Map(_publish, valid, findings, totals, seen)


@beam.ptransform_fn
def _WriteShards(parts: beam.PCollection, cores: int, conversion: AsSingleton) -> beam.PCollection:
    """Cuts each split's parts into shards of equal bytes, and stages them and the manifest."""
    at_once = _PLANS_IN_A_BATCH if cores > 1 else 1
    return (
        parts
        | "BySplit" >> beam.Map(lambda part: (part.key[0], part))
        | "Gather" >> beam.GroupByKey()
        | "Cut" >> steps.flat_map_pairs(_cut, conversion)
        | "Deal" >> beam.Reshuffle()
        | "Batch" >> beam.BatchElements(at_once, at_once)
        | "Stage" >> beam.FlatMap(_stage, conversion)
    )


def _begin(
    recognised: list[Recognised],
    options: WriteOptions,
    stored: EncodeOptions,
    schema: Schema,
    findings: Findings,
    sample: Survey,
    progress: Relay,
    heads: list[WorkUnit],
    cores: int,
    on_one_machine: bool,
    base: Any = None,
    last_source_id: int = 0,
) -> Iterator[Any]:
    units, dropped = [unit for unit, _ in recognised], findings.diagnostics.dropped
    images = sum(unit.images for unit in units)
    formats = " and ".join(sorted(findings.metadata.input_formats)) or "samples"
    found = images + dropped.total()
    _log.info("Found %s images and %d classes (%s).", f"{found:,}", len(schema.classes), formats)
    validation.refuse_warnings(of_reading(findings.diagnostics), options)
    settled = settle.settle(options, stored, sample, schema, findings, base and base.stats)
    settle.ask(settled, sample, schema, findings)
    options = settled.options
    spec = EncodeSpec.of(settled.stored, schema, images, options.unpacked)
    wanted = WantedDataset(options, spec, recognised, dropped, settled.is_misread)
    update = Update.of(base, wanted, last_source_id) if base else None
    questions.ask_before_encoding(wanted, findings, update)
    difference = functools.partial(update.difference, wanted) if update else wanted.difference
    with commit.refusal_leaves_no_work(options.unpacked):
        transaction = commit.begin(
            options.output, wanted.fingerprint(), difference, options.overwrite, options.is_in_place
        )
    if options.is_in_place and transaction.number != base.commit + 1:
        raise CommitConflict.at(options.output)
    counters.add(counters.state(transaction.state))
    if base and transaction.state == "up_to_date":
        # Such as of an id that was added to --exclude, and matches nothing.
        for warning in sorted(findings.diagnostics.warnings - set(base.stats.warnings)):
            _log.warning("%s", warning)
    size, objects = sum(u.source_bytes for u in units), sum(u.objects for u in units)
    is_remote = storage.is_remote(options.input)
    curation = options.curation
    context = EncodeContext(
        spec,
        transaction.parts,
        images,
        size,
        objects,
        is_remote,
        unwanted=functools.partial(quality.unwanted, options=curation)
        if curation.drop or curation.min_side
        else None,
        compares_looks=curation.duplicates in duplicates.NEAR_MODES,
    )
    if update:
        context = context.reusing(update.reuse, update.copied)
    if transaction.state == "to_do":
        work = room.Workload(options, context, units, heads, update, cores)
        with commit.refusal_leaves_no_work(options.unpacked):
            transaction = room.make_room(transaction, work, on_one_machine)
        context = dataclasses.replace(context, parts=transaction.parts)
    yield TaggedOutput("conversion", Conversion(transaction, context, options, update))
    if transaction.state == "to_do":
        counters.add(counters.IMAGES_TO_DO, images)
        progress.send(0, images)
        yield from first_numbers(units).items()


def _validate(conversion: Conversion, totals: WriteStats, rejects: list[Any]) -> Conversion:
    transaction, context, options, *_ = conversion
    if transaction.state == "to_do":
        validation.check_all_came_back(totals, context.images, options.input)
        list_rejects = functools.partial(transaction.gather, "rejected.jsonl", rejects)
        validation.validate(totals, context.images, options, list_rejects)
    return conversion._replace(kinds=summary.record_kinds(context.spec, totals))


def _cut(split: str, parts: Iterable[Part], conversion: Conversion) -> Iterator[Any]:
    (transaction, context, options, update, kinds), parts = conversion, list(parts)
    sharding = Sharding.of(options, context.spec.options)
    keep = update.shards_to_keep(kinds) if update else {}
    with transaction.watching_for_conflict():
        plans = list(shards.plan_shards(split, parts, sharding, keep))
    yield from plans
    yield from manifest.plan_manifest(split, parts, plans)


def _stage(plans: list[Any], conversion: Conversion) -> Iterator[Any]:
    transaction = conversion.transaction
    manifests = [plan for plan in plans if isinstance(plan, manifest.ManifestPlan)]

    def stage(plan: ShardPlan | None) -> list[Any]:
        if plan:
            return staging.stage_shard(transaction, plan, conversion.kinds)
        # These hold the GIL, so they take turns, while the shards wait for storage.
        return [manifest.stage_manifest(transaction, each) for each in manifests]

    copies = [plan for plan in plans if isinstance(plan, ShardPlan)]
    for staged in storage.overlapped(stage, [None, *copies], room.SHARDS_AT_ONCE):
        yield from staged


def _publish(
    made: list, conversion: Conversion, findings: Findings, totals: WriteStats, seen: DuplicateStats
) -> str:
    transaction, context, options, update, _ = conversion
    if transaction.state == "to_do":
        known = options, context.spec, findings, totals, seen.summary

        def describe(shards: list[Shard]) -> Stats:
            stats = summary.build_stats(*known, shards)
            if update:
                update.record_in(stats, totals, context.spec)
            questions.ask_before_publishing(stats, options)
            validation.check_strict(stats, options)
            return stats

        publish_dataset(transaction, made, describe)
    commit.delete_unpacked(options.unpacked)
    if options.strict and transaction.state != "to_do":
        validation.check_strict(read_stats(options.output), options)
    return options.output
