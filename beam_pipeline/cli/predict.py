"""Implements `shardwright predict`, which writes a trained model's predictions."""

import importlib
from typing import Any

from beam_pipeline.cli import console
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.training import EvaluateOptions, PredictOptions
from beam_pipeline.errors import UsageError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training import backend, model_folder, splits, tpu_paths

_ABOUT = """\
Writes a model's predictions for image files or for a split. A classifier writes an id,label CSV,
or id,target for regression. A detector writes COCO results, and a VAE writes each image's latent
code and error."""
_EXAMPLES = """\
  shardwright predict --model_dir model --data records --split test --output predictions.csv
  shardwright predict --model_dir detector --input photos --output boxes.json --draw drawn"""


def main(arguments: list[str]) -> None:
    """Runs a trained model on image files or on a split, and writes its predictions."""
    parser = FlagParser("predict", PredictOptions, _ABOUT, _EXAMPLES)
    options = PredictOptions(**parser.parse_values(arguments))
    card = model_folder.read_card(options.model_dir)
    _check_flags_apply(options, card)
    run_model("predict", options, card)


def run_model(
    command: str, options: PredictOptions | EvaluateOptions, card: model_folder.ModelCard
) -> Any:
    """Prepares the backend, runs `command` for the model's kind, and returns the result.

    `command` is "predict" or "evaluate". It names a function in the model's module.
    """
    if options.data:
        # A problem with the data set should show before the backend's slow import.
        tpu_paths.check_reachable(options, options.data)
        stats = splits.read_stats_without_tensorflow(options.data)
        if stats:
            splits.for_inference(options.data, stats, options.split)
    with backend.running_for(command, options), console.reporting() as progress:
        name = "classifier.regression" if card.target else card.kind
        module = importlib.import_module(f"beam_pipeline.training.models.{name}")
        return getattr(module, command)(options, card, ProgressCounter(progress))


def _check_flags_apply(options: PredictOptions, card: model_folder.ModelCard) -> None:
    """Raises UsageError if a flag was set that means nothing for this model."""
    is_detector = card.kind == "detector"
    has_classes = card.kind == "classifier" and not card.target
    kind = "regression model" if card.target else card.kind
    applies = {
        "draw": is_detector,
        "min_score": is_detector or (has_classes and card.multi_label),
        "input": not card.features,
        "scores": has_classes,
        "true_labels": card.kind == "classifier",
        "label_format": has_classes,
    }
    for name, allowed in applies.items():
        if not allowed and getattr(options, name) != PredictOptions.model_fields[name].default:
            raise UsageError(
                f"--{name} does not apply to the {kind} in {options.model_dir}.\nLeave it out."
            )
