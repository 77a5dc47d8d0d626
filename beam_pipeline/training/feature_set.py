"""What a feature set takes over from the data set that it is made from."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import (
    example,
    framing,
    keys,
    layout,
    manifest,
    manifest_files,
    migration,
)
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.stats import FORMAT_VERSION, Feature, FeatureMap, ImageSize, Shard, Stats
from beam_pipeline.encoding.parts import AddRecords, Part, own_spans
from beam_pipeline.writing.manifest import shard_starts
from beam_pipeline.writing.shards import ShardPlan
from beam_pipeline.writing.transaction import Transaction

ParsedRecord = dict[str, list[Any]]
_PICTURES = (keys.ENCODED, keys.KAGGLE_IMAGE)
# Kaggle's folder names promise JPEGs, so a feature set always has the standard layout.
_STANDARD_KEYS = {keys.KAGGLE_ID: keys.FILENAME, keys.KAGGLE_CLASS: keys.LABEL}


def _without_picture(by_key: dict[str, Any]) -> dict[str, Any]:
    return {_STANDARD_KEYS.get(k, k): value for k, value in by_key.items() if k not in _PICTURES}


def fill_part(items: Iterable[tuple[ParsedRecord, bytes]], add: AddRecords) -> pa.Table:
    """Makes a record of each source record and its features. The rows hold only their lengths."""
    rows = []
    for record, features in items:
        payload = example.serialize(_without_picture(record) | {keys.FEATURES: features})
        add(frames := [framing.frame(payload)])
        rows.append({"status": manifest.WRITTEN, "spans": own_spans(frames)})
    return manifest.from_dicts(rows)


def feature_stats(
    source: Stats, size: str, features: FeatureMap, options: dict[str, Any], shards: list[Shard]
) -> Stats:
    """The counts, rejects and duplicates stay those of the conversion."""
    schema = _without_picture(source.features)
    schema[keys.FEATURES] = Feature(dtype="bytes", is_list=False, records=source.counts.written)
    stored = source.sizes[size]
    changes = {
        "format_version": FORMAT_VERSION,
        "container": "tfrecord",
        "layout": "standard",
        "sizes": {size: ImageSize(width=stored.width, height=stored.height)},
        "features": dict(sorted(schema.items())),
        "feature_map": features,
        "bytes_in": sum(shard.bytes for shard in source.shards if shard.size == size),
        "options": source.options | {"features": options},
        "warnings": [],
        "shards": shards,
        "bytes_out": sum(shard.bytes for shard in shards),
    }
    return source.model_copy(update=changes)


def staged_lists(source: str, transaction: Transaction) -> Iterator[StagedFile]:
    for folder in layout.LISTS:
        for entry in storage.walk(storage.join(source, folder)):
            if entry.name.endswith(".jsonl"):
                name = f"{folder}/{entry.name}"
                yield transaction.stage(name, storage.read(storage.join(source, name)))


def staged_manifest(
    source: str,
    stats: Stats,
    parts: dict[str, list[Part]],
    plans: dict[str, list[ShardPlan]],
    transaction: Transaction,
) -> Iterator[StagedFile]:
    """The source's rows, with the places of their new records, which are in the same order."""
    lengths = {split: _lengths(its) for split, its in parts.items()}
    offsets, numbers = Counter[str](), Counter[str]()
    columns, complete = (
        manifest_files.column_types_of(stats.features),
        migration.user_columns(stats),
    )
    for table in manifest_files.read_manifest(source, stats, complete=["sharpness", *complete]):
        written, group, places = table.filter(manifest.is_written(table)), "left-out", []
        if len(written):
            group = written["split"][0].as_py()
            own = list(itertools.islice(lengths[group], len(written)))
            places = [shard_starts(plans[group])[0].places(offsets[group], own)]
            offsets[group] += sum(own)
        data = manifest_files.to_parquet([manifest_files.with_places(table, places)], columns)
        yield transaction.stage(layout.manifest_path(group, numbers[group]), data)
        numbers[group] += 1


def _lengths(parts: list[Part]) -> Iterator[int]:
    return (length for part in parts for length in part.read_lengths(0))
