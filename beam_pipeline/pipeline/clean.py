"""Class edits and exclusion, which need no pixel. Each gives `kept`, `dropped` and `findings`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsList, AsSideInput, AsSingleton, PCollection, TaggedOutput

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.pipeline import steps
from beam_pipeline.sample.batches import Batch
from beam_pipeline.selection import class_edits, exclusion
from beam_pipeline.selection.sample_stats import classes_of
from beam_pipeline.sources.findings import Diagnostics, SourceMetadata


def sifting(step: Callable[..., Any], rule: AsSideInput) -> beam.PTransform:
    """`step(batch, rule)` gives those that stay, those that are dropped, and the counts."""
    return beam.FlatMap(_sift, step, rule).with_outputs("dropped", "findings", main="kept")


def _sift(batch: Any, step: Any, rule: Any) -> Iterator[Any]:
    kept, dropped, diagnostics = step(batch, rule)
    yield from [kept] if len(kept) else ()
    yield from [TaggedOutput("dropped", dropped)] if len(dropped) else ()
    yield TaggedOutput("findings", diagnostics)


@beam.ptransform_fn
def EditClasses(batches: PCollection, options: SelectionOptions, findings: Any) -> Any:
    """Also gives the `edits`. `findings` are those of reading."""
    start = batches.pipeline | "Start" >> beam.Create([options])
    edits = start | "Read" >> beam.Map(lambda given: class_edits.read_edits(given))
    edited = batches | "Edit" >> sifting(class_edits.edit, AsSingleton(edits))
    warnings = (
        [batches, *findings]
        | "Sources" >> beam.Flatten()
        | "Names" >> beam.Map(_class_names)
        | "AllNames" >> beam.CombineGlobally(lambda each: set().union(*each))
        | "Warn" >> beam.Map(_warn_of_classes, AsSingleton(edits), options)
    )
    found = (edited.findings, warnings) | "Findings" >> beam.Flatten()
    return {"kept": edited.kept, "dropped": edited.dropped, "findings": found, "edits": edits}


def _class_names(item: Any) -> Any:
    if isinstance(item, Batch):
        return set(itertools.chain.from_iterable(classes_of(item)))
    return set(item.declared_classes) if isinstance(item, SourceMetadata) else set()


def _warn_of_classes(seen: Any, edits: Any, options: SelectionOptions) -> Diagnostics:
    return Diagnostics(warnings=set(class_edits.warnings(seen, edits, options)))


@beam.ptransform_fn
def Exclude(batches: PCollection, options: SelectionOptions, base: Any, dropped: Any) -> Any:
    """`dropped` are the batches that were left out before, whose ids are no mistakes."""
    start = batches.pipeline | "Start" >> beam.Create([options])
    of_base = [AsSingleton(base.base)] if base else []
    padded = AsList(batches | "PaddedIds" >> beam.FlatMap(lambda each: exclusion.padded_ids(each)))
    read = beam.Map(lambda *given: exclusion.read_exclusion(*given), padded, *of_base)
    listed = start | "Read" >> read
    rule = AsSingleton(listed | "ListAside" >> steps.side_copy())
    sifted = batches | "Sift" >> sifting(exclusion.apply, rule)
    left_out = [sifted.dropped, *dropped] | "Out" >> beam.Flatten()
    out = AsIter(left_out | "OutAside" >> steps.side_copy())
    offered = AsIter(batches | "BatchesAside" >> steps.side_copy())
    warning = listed | "Warn" >> beam.Map(_warn_of_ids, out, offered, options)
    found = (sifted.findings, warning) | "Findings" >> beam.Flatten()
    return {"kept": sifted.kept, "dropped": sifted.dropped, "findings": found}


def _warn_of_ids(listed: Any, dropped: Any, batches: Any, options: Any) -> Diagnostics:
    return exclusion.check_matches(listed, dropped, batches, options)
