"""`shardwright predict`"""

import importlib

from beam_pipeline.cli import console
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.training import PredictOptions
from beam_pipeline.errors import UsageError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training import backend, model_folder, tpu_paths

_ABOUT = (
    "Writes a model's answers for a split: an id,label CSV from a classifier, COCO results from a\n"
    "detector, and each image's code and error from a VAE."
)
_EXAMPLES = """\
  shardwright predict --model_dir model --data records --split test --output predictions.csv
  shardwright predict --model_dir detector --data records --output boxes.json --draw pictures"""


def main(arguments: list[str]) -> None:
    parser = FlagParser("predict", PredictOptions, _ABOUT, _EXAMPLES)
    options = PredictOptions(**parser.values(arguments))
    card = model_folder.read_card(options.model_dir)
    _check_flags_apply(options, card)
    tpu_paths.check_reachable(options, options.data)
    backend.prepare_for("predict", options)
    with console.reporting() as progress:
        module = importlib.import_module(f"beam_pipeline.training.models.{card.kind}")
        module.predict(options, card, ProgressCounter(progress))


def _check_flags_apply(options: PredictOptions, card: model_folder.ModelCard) -> None:
    detects, classifies = card.kind == "detector", card.kind == "classifier"
    applies = {
        "draw": detects,
        "min_score": detects or (classifies and card.multi_label),
        "scores": classifies,
        "label_format": classifies,
    }
    for name, allowed in applies.items():
        if not allowed and getattr(options, name) != PredictOptions.model_fields[name].default:
            raise UsageError(
                f"--{name} does not apply to the {card.kind} in {options.model_dir}.\nLeave it out."
            )
