"""Writes the data set card, from which Hugging Face's `datasets` and Hub take splits and types."""

import posixpath
from typing import Any

import yaml

from beam_pipeline.dataset import layout
from beam_pipeline.dataset.containers.rows import ClassLabel
from beam_pipeline.dataset.stats import Stats

_FILE_NAME = "README.md"


def side_files(stats: Stats, types: dict[str, Any]) -> dict[str, str]:
    """Returns `{"README.md": text}` for a data set whose columns have these types.

    `rows.column_types` describes the form of `types`.
    """
    configs = _configs(stats)
    dataset_info = [
        {"config_name": config["config_name"], "features": _yaml_fields(types)}
        for config in configs
    ]
    header = yaml.safe_dump({"configs": configs, "dataset_info": dataset_info}, sort_keys=False)
    counts = "".join(f"| {name} | {split.count:,} |\n" for name, split in stats.splits.items())
    text = f"""\
---
{header}---

# An image data set

| Split | Images |
|---|--:|
{counts}
Shardwright stored them as {stats.image_format.upper()}, at these sizes: {", ".join(stats.sizes)}. \
Classes: {len(stats.classes):,}.
`stats.json` has the counts of each, and `manifest/` a row for each image that was found.
"""
    return {_FILE_NAME: text}


def _configs(stats: Stats) -> list[dict[str, Any]]:
    """Returns one Hugging Face configuration for each size. The first is the default.

    Each names its shards by a pattern. Otherwise the manifest's files would be loaded as data too.
    """
    shard_layout = layout.ShardLayout(stats.layout, tuple(stats.sizes))
    suffix = layout.SUFFIXES[stats.container]
    configs: list[dict[str, Any]] = []
    for size in stats.sizes:
        folder = shard_layout.folder(size)
        data_files = [
            {"split": split, "path": posixpath.join(folder, f"{split}-*{suffix}")}
            for split in stats.splits
        ]
        configs.append({"config_name": folder or "default", "data_files": data_files})
    configs[0]["default"] = True
    return configs


def _yaml_fields(types: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"name": name, **_yaml_type(column_type)} for name, column_type in types.items()]


def _yaml_type(column_type: Any) -> dict[str, Any]:
    """Returns a column's type in the form that the YAML of a Hugging Face data set card uses."""
    if isinstance(column_type, dict):
        return {"struct": _yaml_fields(column_type)}
    if isinstance(column_type, list):
        item_type = _yaml_type(column_type[0])
        return {"sequence": item_type.get("dtype", item_type)}
    if isinstance(column_type, ClassLabel):
        names = {str(number): name for number, name in enumerate(column_type.names)}
        return {"dtype": {"class_label": {"names": names}}}
    return {"dtype": column_type}
