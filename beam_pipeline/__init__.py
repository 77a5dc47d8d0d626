"""Shardwright: images in a folder or a bucket to balanced TFRecord shards."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that importing the package costs neither Beam nor TensorFlow.
_HOMES = {
    "Config": "config.convert",
    "ReadSamples": "pipeline.read",
    "Sample": "sample",
    "ShardwrightError": "errors",
    "WriteDataset": "pipeline.write",
    "convert": "api.convert",
    "plan": "api.plan",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
