"""The data set card, from which Hugging Face's `datasets` and its Hub take splits and types."""

import posixpath
from typing import Any

import yaml

from beam_pipeline.dataset import layout
from beam_pipeline.dataset.containers.rows import ClassLabel
from beam_pipeline.dataset.stats import Stats

_NAME = "README.md"


def side_files(stats: Stats, types: dict[str, Any]) -> dict[str, str]:
    """It names the shards, or the manifest would be taken for data."""
    folders, suffix = (
        layout.ShardLayout(stats.layout, tuple(stats.sizes)),
        layout.SUFFIXES[stats.container],
    )
    configs: list[dict[str, Any]] = []
    for size in stats.sizes:
        paths = {s: posixpath.join(folders.folder(size), f"{s}-*{suffix}") for s in stats.splits}
        files = [{"split": split, "path": path} for split, path in paths.items()]
        configs.append({"config_name": folders.folder(size) or "default", "data_files": files})
    configs[0]["default"] = True
    described = [{"config_name": c["config_name"], "features": _fields(types)} for c in configs]
    header = yaml.safe_dump({"configs": configs, "dataset_info": described}, sort_keys=False)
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
    return {_NAME: text}


def _fields(types: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"name": name, **_spelt(kind)} for name, kind in types.items()]


def _spelt(kind: Any) -> dict[str, Any]:
    if isinstance(kind, dict):
        return {"struct": _fields(kind)}
    if isinstance(kind, list):
        inner = _spelt(kind[0])
        return {"sequence": inner.get("dtype", inner)}
    if isinstance(kind, ClassLabel):
        return {"dtype": {"class_label": {"names": {str(n): c for n, c in enumerate(kind.names)}}}}
    return {"dtype": kind}
