"""Counts the classes that `--overwrite` renumbers, and the images that it moves."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, PCollection

from beam_pipeline.dataset.stats import Stats
from beam_pipeline.pipeline import counters
from beam_pipeline.pipeline.encode import Conversion
from beam_pipeline.sample.batches import Batch
from beam_pipeline.writing import overwrite, replaced


@beam.ptransform_fn
def CompareWithReplaced(conversion: PCollection, encoded: PCollection) -> PCollection:
    """Gives nothing, once the old data set has been read."""
    old = conversion | "Stats" >> beam.FlatMap(_old_stats)
    before = old | "Read" >> beam.FlatMap(lambda pair: replaced.old_images(*pair))
    after = encoded | "Hashes" >> beam.Map(lambda unit: unit.hashes)
    return (
        (before, after)
        | beam.Flatten()
        | "Deal" >> beam.FlatMap(_deal, AsList(old))
        | beam.GroupByKey()
        | "Compare" >> beam.FlatMap(_compare)
    )


def _old_stats(conversion: Conversion) -> Iterator[tuple[str, Stats]]:
    folder = conversion.options.output
    if conversion.transaction.state == "to_do" and (old := overwrite.readable_stats(folder)):
        renumbered = replaced.count_renumbered(old, conversion.context.spec)
        counters.add(counters.CLASSES_RENUMBERED, renumbered)
        yield folder, old


def _deal(images: Batch, old: list[Any]) -> list[Any]:
    return replaced.deal(images, old[0][1]) if old else []


def _compare(bucket: Any) -> list[Any]:
    counters.add(counters.IMAGES_MOVED, replaced.count_moved(bucket[1]))
    return []
