"""Shardwright: images in a folder or a bucket to balanced TFRecord shards."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["Box", "Config", "ReadSamples", "Sample", "ShardwrightError", "WriteDataset"]
__all__ += ["audit", "convert", "diff", "open_dataset", "plan", "update"]

if TYPE_CHECKING:
    from beam_pipeline.api.audit import audit
    from beam_pipeline.api.convert import convert, update
    from beam_pipeline.api.diff import diff
    from beam_pipeline.api.plan import plan
    from beam_pipeline.config.convert import Config
    from beam_pipeline.errors import ShardwrightError
    from beam_pipeline.pipeline.read import ReadSamples
    from beam_pipeline.pipeline.write import WriteDataset
    from beam_pipeline.reading.records import open_dataset
    from beam_pipeline.sample import Box, Sample
else:
    # Loaded on first use, so that importing the package costs neither Beam nor TensorFlow.
    _MODULES = {
        "Box": "sample",
        "Config": "config.convert",
        "ReadSamples": "pipeline.read",
        "Sample": "sample",
        "ShardwrightError": "errors",
        "WriteDataset": "pipeline.write",
        "audit": "api.audit",
        "convert": "api.convert",
        "diff": "api.diff",
        "open_dataset": "reading.records",
        "plan": "api.plan",
        "update": "api.convert",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
