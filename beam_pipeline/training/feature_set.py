"""Builds a feature set's records, statistics and manifest from those of its source data set."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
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
from beam_pipeline.dataset.stats import (
    FORMAT_VERSION,
    Feature,
    FeatureMap,
    ImageSize,
    Shard,
    Stats,
    class_weights,
)
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.encoding.parts import AddRecords, spans_in_part
from beam_pipeline.reading.source import RecordSource, as_array
from beam_pipeline.sample.split_names import TEST, VALIDATION
from beam_pipeline.training import splits
from beam_pipeline.writing.manifest import shard_starts
from beam_pipeline.writing.shards import ShardPlan
from beam_pipeline.writing.transaction import Transaction

ParsedRecord = dict[str, list[Any]]


def _without_image(by_key: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in by_key.items() if key != keys.ENCODED}


def fill_part(items: Iterable[tuple[ParsedRecord, bytes]], add: AddRecords) -> pa.Table:
    """Adds a record for each source record, with its features in place of its image.

    Returns a manifest row for each record, which holds only the record's status and length.
    """
    rows = []
    for record, features in items:
        payload = example.serialize(_without_image(record) | {keys.FEATURES: features})
        serialized = [framing.frame_payload(payload)]
        add(serialized)
        rows.append({"status": manifest.WRITTEN, "spans": spans_in_part(serialized)})
    return manifest.from_dicts(rows)


def narrowed(source: Stats, views: Mapping[str, RecordSource], key_counts: Counter[str]) -> Stats:
    """Returns the source's stats as if it had only the records of these views, one for each split.

    `key_counts` has the number of those records with each key.
    """
    counts_by_split = {}
    training_counts = Counter(dict.fromkeys(source.class_weights, 0))
    for split, view in views.items():
        counts_by_split[split] = splits.totals(view) if view.is_view else source.splits[split]
        if split not in (VALIDATION, TEST):
            training_counts.update(counts_by_split[split].class_counts)
    written = sum(view.count for view in views.values())
    found = written + source.counts.rejected + source.counts.dropped
    features = {
        key: feature.model_copy(update={"records": key_counts[key]})
        for key, feature in source.features.items()
    }
    changes = {
        "splits": counts_by_split,
        "counts": source.counts.model_copy(update={"found": found, "written": written}),
        "features": features,
        "class_weights": class_weights(training_counts),
        "changes": None,
    }
    return source.model_copy(update=changes)


def feature_stats(
    source: Stats, size: str, features: FeatureMap, options: dict[str, Any], shards: list[Shard]
) -> Stats:
    """Returns the feature set's `stats.json`, derived from that of its source.

    The counts of images, rejects and duplicates stay those of the original conversion.
    """
    schema = _without_image(source.features)
    schema[keys.FEATURES] = Feature(dtype="bytes", is_list=False, records=source.counts.written)
    stored = source.sizes[size]
    changes = {
        "format_version": FORMAT_VERSION,
        "container": "tfrecord",
        # The other layouts promise images.
        "layout": "standard",
        "tfds_name": None,
        "sizes": {size: ImageSize(width=stored.width, height=stored.height)},
        "features": dict(sorted(schema.items())),
        "feature_map": features,
        "bytes_in": sum(shard.bytes for shard in source.shards if shard.size == size),
        "options": source.options | {"features": options},
        "warnings": [],
        "attached": {},
        "shards": shards,
        "bytes_out": sum(shard.bytes for shard in shards),
    }
    return source.model_copy(update=changes)


def stage_lists(source: str, transaction: Transaction) -> Iterator[StagedFile]:
    """Stages and yields a copy of each JSON Lines list of the source, such as its rejects."""
    for folder in layout.LISTS:
        for entry in storage.walk(storage.join(source, folder)):
            if entry.name.endswith(".jsonl"):
                name = f"{folder}/{entry.name}"
                yield transaction.stage(name, storage.read(storage.join(source, name)))


def stage_manifest(
    source: str,
    stats: Stats,
    views: Mapping[str, RecordSource],
    parts: dict[str, list[Part]],
    plans: dict[str, list[ShardPlan]],
    transaction: Transaction,
) -> Iterator[StagedFile]:
    """Stages and yields a copy of each manifest file, with each row pointing at its new record.

    The new records are in the same order as the source's. A record that is not in its split's view
    gets no row.
    """
    lengths_by_split = {split: _record_lengths(split_parts) for split, split_parts in parts.items()}
    is_kept = {split: np.zeros(counts.count, bool) for split, counts in stats.splits.items()}
    for split, view in views.items():
        is_kept[split][as_array(view.numbers)] = True
    next_record = Counter[str]()
    next_offset = Counter[str]()
    next_file_number = Counter[str]()
    column_types = manifest_files.column_types_of(stats.features)
    user_columns = migration.user_columns(stats)
    for table in manifest_files.read_manifest(source, stats, complete=["sharpness", *user_columns]):
        # A manifest file holds either the rows of one split, or rows that were left out.
        is_written = manifest.is_written(table)
        group = "left-out"
        locations = []
        if is_written.any():
            group = table["split"].filter(is_written)[0].as_py()
            first = next_record[group]
            next_record[group] += int(is_written.sum())
            stays = ~is_written
            stays[is_written] = is_kept[group][first : next_record[group]]
            table = table.filter(stays)
        kept_count = int(manifest.is_written(table).sum())
        if kept_count:
            lengths = list(itertools.islice(lengths_by_split[group], kept_count))
            locations = [
                shard_starts(plans[group])[0].record_locations(next_offset[group], lengths)
            ]
            next_offset[group] += sum(lengths)
        elif not len(table):
            continue
        data = manifest_files.to_parquet(
            [manifest_files.with_record_locations(table, locations)], column_types
        )
        yield transaction.stage(layout.manifest_path(group, next_file_number[group]), data)
        next_file_number[group] += 1


def _record_lengths(parts: list[Part]) -> Iterator[int]:
    for part in parts:
        yield from part.read_lengths(0)
