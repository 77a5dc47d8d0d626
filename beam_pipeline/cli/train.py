"""`shardwright train`"""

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
    options: str
    about: str
    example: str


# Each is a module of `training.models` with a `train(options)`.
_KINDS = {
    "classifier": _Kind(
        "training.ClassifierOptions",
        "Trains a classifier: a small network, or a head on a pretrained backbone.",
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
    name = arguments[0] if arguments else ""
    if name in ("-h", "--help"):
        print(_overview())
        return
    if name not in _KINDS:
        close = difflib.get_close_matches(name, _KINDS, n=1)
        hint = f" Did you mean {close[0]}?" if close else f"\n\n{_overview()}"
        raise UsageError(f"Name the kind of model first.{hint}")
    options = _parse(name, arguments[1:])
    tpu_paths.check_reachable(options, options.data, options.model_dir)
    if stats := splits.early_stats(options.data):
        splits.for_training(options.data, stats, options.fold)
    backend.prepare_for("train", options)
    with console.reporting():
        from beam_pipeline.training.loop import folds

        train = importlib.import_module(f"beam_pipeline.training.models.{name}").train
        metrics = folds.train_each(options, train) if options.fold == ALL_FOLDS else train(options)
    print(summary(metrics["validation"]))
    print(printable(f"The model is in {options.model_dir}."))


def _parse(name: str, arguments: list[str]) -> Any:
    kind = _KINDS[name]
    module, _, model_name = kind.options.partition(".")
    model = getattr(importlib.import_module(f"beam_pipeline.config.{module}"), model_name)
    examples = (
        f"  shardwright train {name} --data records --model_dir model\n"
        f"  shardwright train {name} --data gs://bucket/records --model_dir gs://bucket/model \\\n"
        f"      {kind.example}"
    )
    about = f"{kind.about}\nThe same command carries on from its last checkpoint."
    return model(**FlagParser(f"train {name}", model, about, examples).values(arguments))


def summary(validation: dict[str, Any]) -> str:
    scores = (f"{n} {value:.4g}" for n, value in validation.items() if isinstance(value, float))
    line = f"{validation['split']}, {counted(validation['count'], 'image')}: {', '.join(scores)}"
    if validation.get("trained_on"):
        line += "\nThese are scores on training images. Expect lower ones on new images."
    return line


def _overview() -> str:
    kinds = "\n".join(f"  {name:<12}{kind.about}" for name, kind in _KINDS.items())
    return (
        f"usage: shardwright train {'|'.join(_KINDS)} --data DIR --model_dir DIR [options]\n\n"
        f"kinds:\n{kinds}\n\n`shardwright train KIND --help` lists a kind's options."
    )
