"""Splits, folds and caps. `selection.thresholds` explains the method."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsDict, AsList, AsSingleton, PCollection

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.pipeline import packing, steps
from beam_pipeline.pipeline.base import MeetBase
from beam_pipeline.pipeline.clean import EditClasses, Exclude, sifting
from beam_pipeline.pipeline.read import batches_as_read, findings_upstream
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection import checks, class_edits, removals, rules, thresholds, user_samples
from beam_pipeline.selection.rules import Cap, Partition
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.selection.schema import decide_schema
from beam_pipeline.selection.thresholds import Stratum, Wanted
from beam_pipeline.sources.findings import Diagnostics, Findings


@beam.ptransform_fn
def SelectSamples(samples: PCollection, options: SelectionOptions, base: Any = None) -> Any:
    """Everything that is decided on metadata: the vocabulary, splits, folds and caps.

    Gives the `batches` to encode, those that each step has `dropped`, `each_finding`, and one
    element each as `schema` and `findings`. `base` is what `read_base` gave.
    """
    all_findings = findings_upstream(samples) or [samples.pipeline | beam.Create([Diagnostics()])]
    selected = batches_as_read(samples) or samples | _CheckSamples()
    dropped, edits = {}, None

    def sift(purpose: str, step: beam.PTransform) -> Any:
        nonlocal selected
        sifted = selected | purpose >> step
        selected, dropped[f"dropped by {purpose}"] = sifted["kept"], sifted["dropped"]
        all_findings.append(sifted["findings"])
        return sifted

    if class_edits.are_asked_for(options):
        if base:
            selected |= "MarkBoxes" >> beam.Map(lambda batch: removals.before_class_edits(batch))
        edits = AsSingleton(sift("EditClasses", EditClasses(options, list(all_findings)))["edits"])
    stats = selected | "Count" >> steps.merged(SampleStats, add=True)
    counts = AsSingleton(stats | "CountAside" >> steps.side_copy())
    if base:
        met = selected | "MeetBase" >> MeetBase(base, counts, list(dropped.values()))
        selected = met["samples"]
        all_findings.append(met["findings"])
        if not options.splits:
            selected |= "KeepHeldOut" >> beam.Map(lambda batch: rules.keep_held_out(batch))
    for rule in rules.partitions(options):
        selected |= rule.purpose >> _Divide(rule, bool(options.group_by), counts)
    if base and options.group_by:
        groups = selected | "ByGroup" >> beam.FlatMap(_deal_groups, counts)
        divided = beam.Map(lambda bucket: rules.divided_groups(bucket[1]))
        all_findings.append(groups | "Groups" >> beam.GroupByKey() | "DividedGroups" >> divided)
    if options.exclude:
        sift("Exclude", Exclude(options, base, list(dropped.values())))
    for cap in rules.caps(options):
        sift(cap.purpose, _Keep(cap))
    each_finding = all_findings | "AllFindings" >> beam.Flatten()
    findings = each_finding | "Findings" >> steps.merged(Findings, add=True)
    opened = AsSingleton(base.base) if base else None
    schema = stats | "Schema" >> beam.Map(_schema, AsSingleton(findings), options, opened, edits)
    return dropped | {
        "batches": selected,
        "schema": schema,
        "findings": findings,
        "each_finding": each_finding,
    }


def dropped_of(selected: dict[str, PCollection]) -> list[PCollection]:
    return [batches for name, batches in selected.items() if name.startswith("dropped")]


def _schema(
    stats: SampleStats, findings: Findings, options: SelectionOptions, base: Any, edits: Any
) -> Schema:
    schema = decide_schema(stats, findings, options, base and base.stats, edits)
    checks.check_input(stats, options)
    checks.check_findings(stats, findings, options)
    return schema


@beam.ptransform_fn
def _CheckSamples(samples: PCollection) -> Any:
    """From a user's own samples to batches."""
    checked = samples | "Check" >> beam.Map(user_samples.checked)
    repeats = (
        checked
        | "ById" >> beam.Map(lambda sample: (sample.id, sample.uri))
        | "Gather" >> beam.GroupByKey()
        | "Compare" >> steps.flat_map_pairs(user_samples.refuse_repeats)
    )
    packed = checked | "Pack" >> beam.ParDo(packing.PackFn())
    # The side input is always empty. It holds the samples back until every id is checked.
    return packed | "Wait" >> beam.Map(lambda batch, _: batch, AsList(repeats))


@beam.ptransform_fn
def _FindThresholds(ranked: PCollection, rule: Partition | Cap) -> Any:
    """From `Ranked` batches to each stratum's sorted thresholds."""
    wanted = AsDict(
        ranked
        | "Bin" >> beam.FlatMap(lambda items: thresholds.histograms(items))
        | "Histogram" >> beam.CombinePerKey(lambda counts: thresholds.add_up(counts))
        | "Locate" >> steps.map_pairs(_locate, rule)
    )
    return (
        ranked
        | "InWantedBins" >> beam.FlatMap(lambda *both: thresholds.in_wanted_bins(*both), wanted)
        | "Bins" >> beam.GroupByKey()
        | "Resolve" >> steps.map_pairs(_resolve, wanted)
        | "Collect" >> beam.GroupByKey()
        | "Sort" >> beam.MapTuple(lambda key, lists: (key, sorted(x for xs in lists for x in xs)))
    )


def _locate(stratum: Stratum, histogram: Counter[int], rule: Partition | Cap) -> Any:
    pinned = thresholds.take_pinned(free := histogram.copy())
    return stratum, thresholds.locate(free, rule.ranks(stratum, free.total(), pinned))


def _resolve(key: Any, members: Iterable[Counter[int]], wanted: Wanted) -> Any:
    stratum, number = key
    found = thresholds.thresholds_in_bin(thresholds.add_up(members), wanted[stratum][number])
    return stratum, found


@beam.ptransform_fn
def _Divide(batches: PCollection, rule: Partition, by_group: bool, stats: AsSingleton) -> Any:
    if by_group:
        ranked = (
            batches
            | "ByGroup" >> beam.FlatMap(_deal_groups, stats)
            | "Groups" >> beam.GroupByKey()
            | "Rank" >> steps.flat_map_pairs(_rank_groups, rule, stats)
        )
    else:
        ranked = batches | "Rank" >> beam.Map(_rank, rule, stats)
    found = AsDict(ranked | "Thresholds" >> _FindThresholds(rule))
    return ranked | "Assign" >> beam.Map(lambda *both: rule.assign(*both), found)


def _rank(samples: Batch, rule: Partition, stats: SampleStats) -> Any:
    return rule.rank(samples, stats.classes)


def _deal_groups(samples: Batch, stats: SampleStats) -> Iterable[Any]:
    return rules.deal_groups(samples, stats.total)


def _rank_groups(_: int, bucket: Iterable[Batch], rule: Partition, stats: SampleStats) -> Any:
    return rule.rank_groups(bucket, stats.classes)


@beam.ptransform_fn
def _Keep(batches: PCollection, cap: Cap) -> Any:
    ranked = batches | "Rank" >> beam.Map(lambda samples: cap.rank(samples))
    found = AsDict(ranked | "Thresholds" >> _FindThresholds(cap))
    outputs = ranked | "ApplyCap" >> sifting(cap.apply, found)
    return {"kept": outputs.kept, "dropped": outputs.dropped, "findings": outputs.findings}
