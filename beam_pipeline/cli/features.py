"""Implements `shardwright features`, which stores a backbone's features for every record."""

import logging
import math

from beam_pipeline.cli import console
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.features import FeaturesOptions
from beam_pipeline.dataset.stats import FeatureMap
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.tools import inspect
from beam_pipeline.tools.text import byte_size, counted
from beam_pipeline.training import backend, splits

_log = logging.getLogger(__name__)
_ABOUT = """\
Runs a backbone over every record, and writes a data set with its features in place of the images.
If it is interrupted, the same command carries on from what is finished."""
_EXAMPLES = """\
  shardwright features --data records --output features --backbone inception_v3
  shardwright features --data gs://bucket/records --output gs://bucket/features \\
      --backbone hf://timm/resnet18.a1_in1k --pooling avg --device tpu"""


def main(arguments: list[str]) -> None:
    """Writes a feature set, and prints its summary."""
    parser = FlagParser("features", FeaturesOptions, _ABOUT, _EXAMPLES)
    options = FeaturesOptions(**parser.parse_values(arguments))
    # A problem with the data set should show before the backend's slow import.
    splits.read_stats_without_tensorflow(options.data)
    with backend.running_for("features", options), console.reporting() as progress:
        from beam_pipeline.training.features import extract

        stats = extract(options, _log_expected_size, ProgressCounter(progress))
    console.show(inspect.summary(stats, options.output))


def _log_expected_size(features: FeatureMap, records: int) -> None:
    """Logs how many bytes the features will take, and how many with pooling if that is less."""
    from beam_pipeline.training.features import bytes_per_image

    total_bytes = records * bytes_per_image(features)
    pooled_bytes = total_bytes // math.prod(features.shape[:-1])
    pooling_hint = ""
    if pooled_bytes < total_bytes:
        pooling_hint = f" ({byte_size(pooled_bytes)} with --pooling avg)"
    _log.info(
        "Features of %s, each %s %s, will take %s%s.",
        counted(records, "image"),
        "x".join(map(str, features.shape)),
        features.dtype,
        byte_size(total_bytes),
        pooling_hint,
    )
