"""Implements `shardwright train`, which trains a classifier, a VAE or a detector."""

import difflib
import importlib
from typing import Any, NamedTuple

from beam_pipeline.cli import console
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.training import ALL_FOLDS
from beam_pipeline.errors import UsageError
from beam_pipeline.tools.text import counted, printable
from beam_pipeline.training import backend, splits, tpu_paths


class _Kind(NamedTuple):
    """A kind of model that can be trained."""

    # The options model, as "module.Class" inside `beam_pipeline.config`.
    options_class: str
    about: str
    example_flags: str


# Each key names a module of `training.models` that has a `train(options)`.
_KINDS = {
    "classifier": _Kind(
        "training.ClassifierOptions",
        "Trains a classifier or a regression: a small network, or a head on a backbone.",
        "--backbone EfficientNetB0 --fine_tune --device tpu",
    ),
    "vae": _Kind(
        "training.VaeOptions",
        "Trains a variational autoencoder, which needs no labels.",
        "--epochs 30 --latent_size 128",
    ),
    "detector": _Kind(
        "detector.DetectorOptions",
        "Trains a RetinaNet on a data set with boxes.",
        "--epochs 30 --device tpu",
    ),
}


def main(arguments: list[str]) -> None:
    """Trains the kind of model that the first argument names, and prints its validation scores."""
    name = arguments[0] if arguments else ""
    if name in ("-h", "--help"):
        print(_overview())
        return
    if name not in _KINDS:
        matches = difflib.get_close_matches(name, _KINDS, n=1)
        hint = f" Did you mean {matches[0]}?" if matches else f"\n\n{_overview()}"
        raise UsageError(f"Name the kind of model first.{hint}")
    options = _parse_options(name, arguments[1:])
    # A problem with the data set should show before the backend's slow import.
    tpu_paths.check_reachable(options, options.data, options.model_dir)
    stats = splits.read_stats_without_tensorflow(options.data)
    if stats:
        splits.for_training(options.data, stats, options.fold, options.split)
    with backend.running_for("train", options), console.reporting():
        from beam_pipeline.training.loop import folds

        train = importlib.import_module(f"beam_pipeline.training.models.{name}").train
        metrics = (
            folds.train_all_folds(options, train) if options.fold == ALL_FOLDS else train(options)
        )
    print(format_scores(metrics["validation"]))
    print(printable(f"The model is in {options.model_dir}."))


def _parse_options(name: str, arguments: list[str]) -> Any:
    """Returns the options of the kind of model `name`, parsed from the arguments."""
    kind = _KINDS[name]
    module_name, _, class_name = kind.options_class.partition(".")
    module = importlib.import_module(f"beam_pipeline.config.{module_name}")
    options_class = getattr(module, class_name)
    examples = (
        f"  shardwright train {name} --data records --model_dir model\n"
        f"  shardwright train {name} --data gs://bucket/records --model_dir gs://bucket/model \\\n"
        f"      {kind.example_flags}"
    )
    about = (
        f"{kind.about}\nIf it is interrupted, the same command resumes from its last checkpoint."
    )
    parser = FlagParser(f"train {name}", options_class, about, examples)
    return options_class(**parser.parse_values(arguments))


def format_scores(validation: dict[str, Any]) -> str:
    """Returns a split's scores as one line, plus a caution if the model trained on that split."""
    scores = []
    for name, value in validation.items():
        if isinstance(value, float):
            scores.append(f"{name} {value:.4g}")
    images = counted(validation["count"], "image")
    view = printable(splits.describe([validation["split"]], validation.get("where")))
    text = f"{view}, {images}: {', '.join(scores)}"
    if validation.get("trained_on"):
        text += "\nThese are scores on training images. Expect worse ones on new images."
    return text


def _overview() -> str:
    """Returns the text of `shardwright train --help`, which lists the kinds of model."""
    kinds = "\n".join(f"  {name:<12}{kind.about}" for name, kind in _KINDS.items())
    return (
        f"usage: shardwright train {'|'.join(_KINDS)} --data DIR --model_dir DIR [options]\n\n"
        f"kinds:\n{kinds}\n\n`shardwright train KIND --help` lists a kind's options."
    )
