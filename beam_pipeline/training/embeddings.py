"""Prepares a backbone for `attach --backbone` and `features`, without importing Keras yet.

A worker must choose Keras's backend before that import.
"""

import functools
import logging
import re

from beam_pipeline import storage
from beam_pipeline.computing import columns
from beam_pipeline.computing.inference import BatchFormat, LoadedModel, SharedModel
from beam_pipeline.config.attach import AttachOptions
from beam_pipeline.config.features import ExtractorOptions
from beam_pipeline.config.values import parse_location
from beam_pipeline.dataset.attached_list import ColumnSource
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.stored import fixed_size, stored_size
from beam_pipeline.sample import hashing
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training import backend, weights

_log = logging.getLogger(__name__)
# The side at which images of differing sizes are read. Inception and Xception expect a larger one.
_DEFAULT_SIDE = 224
_INCEPTION_SIDE = 299


def shared_backbone(command: str, options: ExtractorOptions, output: str) -> SharedModel:
    """Returns the backbone as a model that gives one array, whose name is `output`."""
    # A worker may have another working directory.
    options = options.model_copy(update=weight_paths(options))
    return SharedModel(functools.partial(_load, command, options, output))


def _load(command: str, options: ExtractorOptions, output: str, size: Size | None) -> LoadedModel:
    assert size
    with backend.running_for(command, options):
        from beam_pipeline.training.models.extractor import Extractor

        return Extractor(options, output, size)


def weight_paths(options: ExtractorOptions) -> dict[str, str]:
    """Returns the files or folders that the backbone is loaded from, by their flags."""
    paths = {}
    if options.backbone and weights.is_path(options.backbone):
        paths["backbone"] = parse_location(options.backbone)
    if options.weights and options.weights != weights.RANDOM:
        paths["weights"] = parse_location(options.weights)
    return paths


def input_size(options: ExtractorOptions, folder: str, stats: Stats) -> Size:
    """Returns `--image_size`, or else the stored size, or a default if the images' sizes vary.

    Raises DataError if the data set holds no images.
    """
    if stats.feature_map:
        raise DataError(
            f"{folder} already holds features, and no images.\n"
            "Pass the data set that they were made from."
        )
    size = options.image_size or fixed_size(stats, stored_size(stats, None))
    if size:
        return size
    side = _DEFAULT_SIDE
    if re.search("inception|xception", options.backbone or "", re.IGNORECASE):
        side = _INCEPTION_SIDE
    _log.info("The images differ in size, so they are read at %dx%d.", side, side)
    return Size(side, side)


def plan(options: AttachOptions, model: SharedModel) -> columns.ColumnWork:
    """Loads the backbone, and returns the work of attaching its features as a column.

    The paths in the options must be absolute, as `weight_paths` gives them.
    """
    stats = columns.read_stats(options.folder)
    size = input_size(options, options.folder, stats)
    batch_format = BatchFormat(("image",), size, channels=3, fit=options.fit or default_fit(stats))
    settings = model.get(size).settings
    assert options.backbone
    # The weights tell networks apart, whatever their names. A saved model has its layers too.
    identity = settings | {"backbone": None}
    if options.backbone.endswith(".keras"):
        identity["backbone"] = storage.checksum(options.backbone)
    source = ColumnSource(
        kind="backbone",
        name=options.backbone,
        digest=hashing.digest(identity, batch_format, options.column),
        arguments=options.arguments_to_fill(),
    )
    return columns.plan(options, source, stats, model, settings, batch_format)
