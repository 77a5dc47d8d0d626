"""Implements `shardwright features`, which stores a backbone's features for every record."""

import functools
import logging
import math

from beam_pipeline.cli import console, model_run
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.features import FeaturesOptions
from beam_pipeline.dataset.stats import FeatureMap, Stats
from beam_pipeline.tools import inspect
from beam_pipeline.tools.text import byte_size, counted

_log = logging.getLogger(__name__)
_ABOUT = """\
Runs a backbone over every record, and writes a data set with its features in place of the images.
If it is interrupted, the same command carries on from what is finished.
Beam's own flags (--runner, --project, --region, ...) are passed on."""
_EXAMPLES = """\
  shardwright features --data records --output features --backbone inception_v3
  shardwright features --data gs://bucket/records --output gs://bucket/features \\
      --backbone hf://timm/resnet18.a1_in1k --pooling avg --device tpu"""


def main(arguments: list[str]) -> None:
    """Writes a feature set, and prints its summary."""
    parser = FlagParser("features", FeaturesOptions, _ABOUT, _EXAMPLES)
    values, beam_options = model_run.parse(parser, FeaturesOptions, arguments)
    options = FeaturesOptions(**values)
    with model_run.running(beam_options), console.reporting(options.quiet) as progress:
        from beam_pipeline.api.compute import Computation, run_computation
        from beam_pipeline.training import embeddings, features

        features.check_paths(options)
        computation = Computation(
            model=embeddings.shared_backbone("features", options, features.OUTPUT),
            plan=functools.partial(features.plan, options, announce=_log_expected_size),
            runs_backbone=True,
            output=("output", options.output),
            reads=[("data", options.data), *embeddings.weight_paths(options).items()],
            data=options.data,
        )
        result = run_computation(computation, beam_options, options, progress).result
    if isinstance(result, Stats):
        summary = inspect.summary(result, options.output)
        console.print_result(options, result.model_dump(mode="json"), summary)
    else:
        console.print_job(options, result)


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
