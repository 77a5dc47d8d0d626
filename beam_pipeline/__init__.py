"""Shardwright turns images in a folder or a bucket into balanced TFRecord shards.

The result is a *data set*: a folder of shuffled shards of similar size, with a `stats.json` that
describes them and a manifest that has one row for each image.

Functions:
    convert: Converts images, and their annotations, to a data set.
    plan: Estimates what `convert` would write, without writing anything.
    update: Brings a data set up to date with its input.
    attach: Adds columns, such as scores or embeddings, to a data set.
    diff: Counts the differences between two data sets.
    audit: Finds duplicates, leaks between splits, flawed images and likely wrong labels.
    open_dataset: Opens a data set for reading. For training batches, see
        `beam_pipeline.training.load`.

Classes:
    Config: The validated options of a conversion.
    ReadSamples: A Beam transform that reads the input and emits a `Sample` for each image.
    WriteDataset: A Beam transform that writes samples as a data set.
    Sample: One image's address and annotations, without its pixels.
    Box: One annotated object in an image.
    ShardwrightError: The base class of every expected failure.

These names are the whole public API. Messages go to the logger `beam_pipeline`.

Example:
    Convert a folder that has one subfolder for each class:

    >>> import beam_pipeline
    >>> stats = beam_pipeline.convert("photos", "pets", image_size=64)
    >>> stats.classes
    ['cats', 'dogs']
    >>> stats.counts.written
    15
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"
__all__ = [
    "Box",
    "Config",
    "ReadSamples",
    "Sample",
    "ShardwrightError",
    "WriteDataset",
    "attach",
    "audit",
    "convert",
    "diff",
    "open_dataset",
    "plan",
    "update",
]

if TYPE_CHECKING:
    from beam_pipeline.api.attach import attach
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
    # The module that defines each public name. A module is imported when its name is first used,
    # so that importing the package loads neither Beam nor TensorFlow.
    _MODULES = {
        "Box": "sample",
        "Config": "config.convert",
        "ReadSamples": "pipeline.read",
        "Sample": "sample",
        "ShardwrightError": "errors",
        "WriteDataset": "pipeline.write",
        "attach": "api.attach",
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
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        return getattr(module, name)
