"""`shardwright predict`"""

import importlib
from typing import Any

from beam_pipeline.cli import console
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.training import EvaluateOptions, PredictOptions
from beam_pipeline.errors import UsageError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training import backend, model_folder, splits, tpu_paths

_ABOUT = (
    "Writes a model's answers for photos or a split: an id,label CSV from a classifier, COCO\n"
    "results from a detector, and each image's code and error from a VAE."
)
_EXAMPLES = """\
  shardwright predict --model_dir model --data records --split test --output predictions.csv
  shardwright predict --model_dir detector --input photos --output boxes.json --draw pictures"""


def main(arguments: list[str]) -> None:
    parser = FlagParser("predict", PredictOptions, _ABOUT, _EXAMPLES)
    options = PredictOptions(**parser.values(arguments))
    card = model_folder.read_card(options.model_dir)
    _check_flags_apply(options, card)
    answer("predict", options, card)


def answer(
    command: str, options: PredictOptions | EvaluateOptions, card: model_folder.ModelCard
) -> Any:
    """Calls the function of that name in the module of the model's kind."""
    if options.data:
        tpu_paths.check_reachable(options, options.data)
        if stats := splits.early_stats(options.data):
            splits.for_answers(options.data, stats, options.split)
    backend.prepare_for(command, options)
    with console.reporting() as progress:
        module = importlib.import_module(f"beam_pipeline.training.models.{card.kind}")
        return getattr(module, command)(options, card, ProgressCounter(progress))


def _check_flags_apply(options: PredictOptions, card: model_folder.ModelCard) -> None:
    detects, classifies = card.kind == "detector", card.kind == "classifier"
    applies = {
        "draw": detects,
        "min_score": detects or (classifies and card.multi_label),
        "input": not card.features,
        "scores": classifies,
        "true_labels": classifies,
        "label_format": classifies,
    }
    for name, allowed in applies.items():
        if not allowed and getattr(options, name) != PredictOptions.model_fields[name].default:
            raise UsageError(
                f"--{name} does not apply to the {card.kind} in {options.model_dir}.\nLeave it out."
            )
