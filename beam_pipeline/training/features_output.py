"""Writes a feature set with the converter's own parts, cuts and commit, and without Beam."""

from collections.abc import Iterable, Iterator
from typing import Any

from beam_pipeline import storage
from beam_pipeline.dataset import example, framing, keys, layout, side_files
from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.dataset.stats import Feature, FeatureMap, ImageSize, Stats
from beam_pipeline.encoding.parts import Part
from beam_pipeline.writing import commit, shards
from beam_pipeline.writing.transaction import StagedFile, Transaction

Record = dict[str, list[Any]]
_PICTURES = (keys.ENCODED, keys.KAGGLE_IMAGE)
# Kaggle's folder names promise JPEGs, so a feature set always has the standard layout.
_STANDARD_KEYS = {keys.KAGGLE_ID: keys.FILENAME, keys.KAGGLE_CLASS: keys.LABEL}
# Totals come from the source's stats.json, so a part's footer needs lengths alone.
_NO_FACTS = ManifestRow("", "", [], {}, {}, "[]", [])


def _without_picture(by_key: dict[str, Any]) -> dict[str, Any]:
    return {_STANDARD_KEYS.get(k, k): value for k, value in by_key.items() if k not in _PICTURES}


def part_item(record: Record, features: bytes) -> tuple[list[bytes], ManifestRow]:
    payload = example.serialize(_without_picture(record) | {keys.FEATURES: features})
    return [framing.frame(payload)], _NO_FACTS


def feature_stats(source: Stats, size: str, features: FeatureMap, options: dict[str, Any]) -> Stats:
    """All but the shards. The counts, rejects and duplicates stay those of the conversion."""
    schema = _without_picture(source.features)
    schema[keys.FEATURES] = Feature(dtype="bytes", is_list=False, records=source.counts.written)
    stored = source.sizes[size]
    changes = {
        "layout": "standard",
        "sizes": {size: ImageSize(width=stored.width, height=stored.height)},
        "features": dict(sorted(schema.items())),
        "feature_map": features,
        "bytes_in": sum(shard.bytes for shard in source.shards if shard.size == size),
        "options": source.options | {"features": options},
        "warnings": [],
    }
    return source.model_copy(update=changes)


def publish(
    run: Transaction, stats: Stats, parts: Iterable[Part], sharding: shards.Sharding, source: str
) -> Stats:
    by_split: dict[str, list[Part]] = {split: [] for split in stats.splits}
    for part in parts:
        by_split[part.key[0]].append(part)
    plans = [plan for item in by_split.items() for plan in shards.plan_shards(*item, sharding)]
    # One at a time: each copy from a bucket holds tens of megabytes.
    staged = [shards.stage_shard(plan, run) for plan in plans]
    written = [each.shard for each in staged]
    stats = stats.model_copy(update={"shards": written, "bytes_out": sum(s.bytes for s in written)})
    files = [file for each in staged for file in each.files]
    files += _copy_lists(source, run)
    texts = side_files.side_files(stats) | {layout.STATS: stats.to_json()}
    commit.publish(run, files + [run.stage(name, text) for name, text in texts.items()])
    return stats


def _copy_lists(source: str, run: Transaction) -> Iterator[StagedFile]:
    for folder in (layout.REJECTED, layout.DUPLICATES):
        for entry in storage.walk(storage.join(source, folder)):
            if entry.name.endswith(".jsonl"):
                name = f"{folder}/{entry.name}"
                yield run.stage(name, storage.read(storage.join(source, name)))
