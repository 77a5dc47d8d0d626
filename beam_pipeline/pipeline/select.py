"""Splits, folds and caps. `selection.rules` explains the method."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsDict, AsList, AsSingleton, PCollection

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.read import findings_upstream, is_as_read
from beam_pipeline.sample import Sample
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection import checks, rules, user_samples
from beam_pipeline.selection.rules import Cap, Group, Partition, Ranked, Stratum, Thresholds
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.selection.schema import decide_schema
from beam_pipeline.sources.findings import Diagnostics, Findings


@beam.ptransform_fn
def SelectSamples(samples: PCollection, options: SelectionOptions) -> Any:
    """Everything that is decided on metadata: the vocabulary, splits, folds and caps.

    Gives the `samples` to encode, `each_finding`, and one element each as `stats`, `schema` and
    `findings`.
    """
    all_findings = findings_upstream(samples) or [samples.pipeline | beam.Create([Diagnostics()])]
    if not is_as_read(samples):
        samples |= _CheckSamples()
    stats = samples | "Count" >> steps.merged(SampleStats, add=True)
    partitions, caps = rules.partitions(options), rules.caps(options)
    selected = samples
    for rule in partitions:
        divide = _DivideGroups if options.group_by else _Divide
        selected |= rule.purpose >> divide(rule, AsSingleton(stats))
    for cap in caps:
        capped = selected | cap.purpose >> _Keep(cap)
        selected, all_findings = capped["kept"], [*all_findings, capped["findings"]]
    each_finding = all_findings | "AllFindings" >> beam.Flatten()
    findings = each_finding | "Findings" >> steps.merged(Findings, add=True)
    schema = stats | "Schema" >> beam.Map(_schema, AsSingleton(findings), options)
    if partitions or caps:
        stats = selected | "Recount" >> steps.merged(SampleStats, add=True)
    return {
        "samples": selected,
        "stats": stats,
        "schema": schema,
        "findings": findings,
        "each_finding": each_finding,
    }


def _schema(stats: SampleStats, findings: Findings, options: SelectionOptions) -> Schema:
    schema = decide_schema(stats, findings, options)
    checks.check_input(stats, options)
    return schema


@beam.ptransform_fn
def _CheckSamples(samples: PCollection) -> Any:
    checked = samples | "Check" >> beam.Map(user_samples.checked)
    repeats = (
        checked
        | "ById" >> beam.Map(lambda sample: (sample.id, sample.uri))
        | "Gather" >> beam.GroupByKey()
        | "Compare" >> steps.flat_map_pairs(user_samples.refuse_repeats)
    )
    # The side input is always empty. It holds the samples back until every id is checked.
    return checked | "Wait" >> beam.Map(lambda sample, _: sample, AsList(repeats))


@beam.ptransform_fn
def _FindThresholds(items: PCollection, rule: Partition | Cap) -> Any:
    """From `Ranked` items to each stratum's sorted thresholds."""
    wanted = (
        items
        | "Bin" >> beam.Map(lambda item: ((item.stratum, item.bin), item.weight))
        | "Histogram" >> beam.CombinePerKey(sum)
        | "ByStratum" >> beam.MapTuple(lambda key, weight: (key[0], (key[1], weight)))
        | "Histograms" >> beam.GroupByKey()
        | "Locate" >> steps.flat_map_pairs(_locate, rule)
    )
    return (
        items
        | "InWantedBins" >> beam.FlatMap(_if_wanted, AsDict(wanted))
        | "Bins" >> beam.GroupByKey()
        | "Resolve" >> steps.map_pairs(_resolve, AsDict(wanted))
        | "Collect" >> beam.GroupByKey()
        | "Sort" >> beam.MapTuple(lambda key, lists: (key, sorted(x for xs in lists for x in xs)))
    )


def _locate(stratum: Stratum, histogram: Iterable[Any], rule: Partition | Cap) -> Iterable[Any]:
    bins = list(histogram)
    ranks = rule.ranks(stratum, sum(weight for _, weight in bins))
    wanted: dict[tuple[Stratum, int], list[int]] = {}
    for number, rank in rules.locate(bins, ranks):
        wanted.setdefault((stratum, number), []).append(rank)
    return wanted.items()


def _if_wanted(item: Ranked, wanted: dict[Any, list[int]]) -> Iterator[Any]:
    if (key := (item.stratum, item.bin)) in wanted:
        yield key, (item.place, item.weight)


def _resolve(key: Any, members: Iterable[Any], wanted: dict[Any, list[int]]) -> Any:
    return key[0], rules.thresholds_in_bin(members, wanted[key])


def _moved(sample: Sample, split: str) -> Sample:
    # Beam forbids changing an element that another step may also be given.
    moved = copy.copy(sample)
    moved.split = split
    return moved


@beam.ptransform_fn
def _Divide(samples: PCollection, rule: Partition, stats: AsSingleton) -> Any:
    ranked = samples | "Rank" >> beam.FlatMap(_rank_sample, rule, stats)
    thresholds = AsDict(ranked | "Thresholds" >> _FindThresholds(rule))
    return samples | "Assign" >> beam.Map(_assign_sample, rule, stats, thresholds)


def _rank_sample(sample: Sample, rule: Partition, stats: SampleStats) -> Iterator[Ranked]:
    if sample.split in rule.takes:
        yield rule.rank(sample.id, rules.stratum_class(sample, stats.classes))


def _assign_sample(
    sample: Sample, rule: Partition, stats: SampleStats, thresholds: Thresholds
) -> Any:
    for item in _rank_sample(sample, rule, stats):
        return _moved(sample, rule.split_of(item, thresholds))
    return sample


@beam.ptransform_fn
def _DivideGroups(samples: PCollection, rule: Partition, stats: AsSingleton) -> Any:
    keyed = samples | "ByGroup" >> beam.Map(lambda s: (rules.group_name(s), s))
    groups = (
        keyed
        | "Describe" >> steps.map_pairs(_as_group, rule, stats)
        | "Groups" >> beam.CombinePerKey(steps.MergeFn(Group))
    )
    ranked = groups | "Rank" >> steps.flat_map_pairs(_rank_group, rule)
    thresholds = AsDict(ranked | "Thresholds" >> _FindThresholds(rule))
    splits = groups | "Choose" >> steps.flat_map_pairs(_group_split, rule, thresholds)
    joined = (splits, keyed) | "Join" >> beam.CoGroupByKey()
    return joined | "Assign" >> steps.flat_map_pairs(_assign_group, rule)


def _as_group(name: str, sample: Sample, rule: Partition, stats: SampleStats) -> Any:
    if sample.split in rule.takes:
        return name, Group(classes=Counter([rules.stratum_class(sample, stats.classes)]))
    # New rows follow those of their group that have a split. Folds divide only train.
    return name, Group(placed={sample.split} if sample.split and rule.takes == (None,) else set())


def _rank_group(name: str, group: Group, rule: Partition) -> Iterator[Ranked]:
    if group.classes and not group.placed:
        yield rule.rank(name, group.commonest_class(), group.classes.total())


def _group_split(name: str, group: Group, rule: Partition, thresholds: Thresholds) -> Iterator[Any]:
    if group.placed:
        yield name, min(group.placed)
    for item in _rank_group(name, group, rule):
        yield name, rule.split_of(item, thresholds)


def _assign_group(name: str, joined: Any, rule: Partition) -> Iterator[Any]:
    splits, samples = list(joined[0]), joined[1]
    for sample in samples:
        yield _moved(sample, splits[0]) if sample.split in rule.takes else sample


@beam.ptransform_fn
def _Keep(samples: PCollection, cap: Cap) -> Any:
    thresholds = AsDict(
        samples | "Rank" >> beam.FlatMap(cap.rank) | "Thresholds" >> _FindThresholds(cap)
    )
    apply_cap = beam.Map(_apply_cap, cap, thresholds).with_outputs("dropped", main="kept")
    outputs = samples | "ApplyCap" >> apply_cap
    findings = (
        outputs.dropped
        | "CountDropped" >> beam.CombineGlobally(sum)
        | "Note" >> beam.Map(lambda count: Diagnostics(dropped=+Counter({cap.purpose: count})))
    )
    return {"kept": outputs.kept, "findings": findings}


def _apply_cap(sample: Sample, cap: Cap, thresholds: Thresholds) -> Any:
    return sample if cap.keeps(sample, thresholds) else beam.pvalue.TaggedOutput("dropped", 1)
