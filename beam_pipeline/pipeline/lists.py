"""The lists that are published beside the shards."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton, PCollection

from beam_pipeline.dataset import layout, manifest_files
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.encode import Conversion
from beam_pipeline.sample import hashing
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sources import listing
from beam_pipeline.sources.findings import Diagnostics, Findings, IgnoredFile
from beam_pipeline.sources.listing import paths
from beam_pipeline.writing import manifest

_FILES_PER_LIST = 200_000


def stage_list(
    folder: str, number: int, rows: Iterable[dict[str, Any]], conversion: Conversion
) -> StagedFile:
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return conversion.transaction.stage(
        layout.list_path(folder, number), text.encode(errors="backslashreplace")
    )


@beam.ptransform_fn
def ListIgnored(each: PCollection, findings: AsSingleton, conversion: AsSingleton) -> Any:
    """From the findings as they were made, before their sum, to the staged lists."""
    return (
        each
        | "Deal" >> beam.FlatMap(_deal, findings, conversion)
        | "Gather" >> beam.GroupByKey()
        | "Stage" >> steps.map_pairs(_stage_ignored, conversion)
    )


def _deal(found: object, total: Findings, conversion: Conversion) -> Iterator[tuple[int, Batch]]:
    if isinstance(found, Diagnostics) and conversion.transaction.state == "to_do":
        root, lists = (
            conversion.options.input,
            1 + total.diagnostics.ignored.total() // _FILES_PER_LIST,
        )
        files = [
            IgnoredFile(listing.image_id(path[paths.id_start(path, root) :]), reason)
            for path, reason in found.ignored_files
        ]
        yield from Batch.of(files).deal(hashing.scatter((file.path for file in files), lists))


def _stage_ignored(number: int, files: Iterable[Batch], conversion: Conversion) -> StagedFile:
    rows = (file._asdict() for file in sorted(Batch.join(files).items()))
    return stage_list(layout.IGNORED, number, rows, conversion)


@beam.ptransform_fn
def ListDropped(batches: PCollection, findings: AsSingleton, conversion: AsSingleton) -> Any:
    """From samples that a cap dropped to their staged files of the manifest."""
    return (
        batches
        | "Deal" >> beam.FlatMap(_deal_dropped, findings, conversion)
        | "Gather" >> beam.GroupByKey()
        | "Stage" >> steps.map_pairs(_stage_dropped, conversion)
    )


def _deal_dropped(samples: Batch, total: Findings, conversion: Conversion) -> Iterator[Any]:
    if conversion.transaction.state == "to_do":
        files = 1 + total.diagnostics.dropped.total() // manifest_files.ROWS_PER_FILE
        yield from samples.deal(hashing.scatter(samples["id"], files))


def _stage_dropped(number: int, shares: Iterable[Batch], conversion: Conversion) -> StagedFile:
    return manifest.stage_dropped(conversion.transaction, number, shares)
