"""Implements `--fold all`, which trains a model for each fold in a subfolder of its own."""

import logging
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.training import TrainOptions
from beam_pipeline.errors import OutputError
from beam_pipeline.sample.split_names import fold_name
from beam_pipeline.training import model_folder, splits
from beam_pipeline.training.data import files
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.loop import checkpoints, fit

_log = logging.getLogger(__name__)


def train_all_folds(
    options: TrainOptions, train: Callable[[Any], dict[str, Any]]
) -> dict[str, Any]:
    """Calls `train` for each fold, and writes the parent folder's card and `metrics.json`.

    Returns the content of that `metrics.json`, which has each score's mean over the folds.
    """
    folder = options.model_dir
    stats = files.read_stats(options.data)
    numbers = splits.fold_numbers(stats)
    names = list(map(fold_name, numbers))
    train_splits = []
    for number in numbers or [0]:
        training, _ = splits.for_training(options.data, stats, number, options.split)
        train_splits += training
    with connect(options, quiet=True) as devices:
        if devices.is_chief:
            _prepare_folder(folder, names, options.overwrite)
        # This is a barrier: no host may look for a checkpoint before the folder is prepared.
        devices.gather([])
    results: list[dict[str, Any]] = []
    for number, name in zip(numbers, names, strict=True):
        _log.info("Training %s, %d of %d.", name, len(results) + 1, len(names))
        keras.backend.clear_session()
        fold_options = {"fold": number, "model_dir": storage.join(folder, name)}
        results.append(train(options.model_copy(update=fold_options)))
    fold_scores = [result["validation"] for result in results]
    metrics = {
        "format_version": 1,
        "kind": results[0]["kind"],
        "validation": _mean_scores(fold_scores) | {"where": options.where},
        "folds": dict(zip(names, fold_scores, strict=True)),
    }
    if devices.is_chief:
        model_folder.write_json(folder, model_folder.METRICS, metrics)
        card = model_folder.read_card(storage.join(folder, names[0]))
        assert card.data
        card.members = names
        card.data.splits = sorted(set(train_splits))
        card.data.count = None
        model_folder.save_card(folder, card)
    return metrics


def _mean_scores(fold_scores: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the total count of images, and the mean over the folds of each float score."""
    means = {
        "split": f"mean of {len(fold_scores)} folds",
        "count": sum(scores["count"] for scores in fold_scores),
    }
    for name in fold_scores[0]:
        if all(isinstance(scores[name], float) for scores in fold_scores):
            means[name] = float(np.mean([scores[name] for scores in fold_scores]))
    return means


def _prepare_folder(folder: str, names: list[str], overwrite: bool) -> None:
    """Clears an earlier run with `--overwrite`, and otherwise refuses a single model's folder."""
    model_path = storage.join(folder, model_folder.MODEL)
    has_single_model = storage.stat(model_path) or checkpoints.latest(folder)
    if has_single_model and not overwrite:
        raise OutputError(
            f"{folder} holds a single model, not one for each fold.\n"
            "Choose another --model_dir, or start afresh with --overwrite."
        )
    if not overwrite:
        return
    is_finished = storage.stat(storage.join(folder, model_folder.CARD))
    for name in names:
        member = storage.join(folder, name)
        if is_finished:
            fit.clear(member)
        else:
            # A restarted job repeats its --overwrite, and must not lose its finished folds. Without
            # its card, a fold resumes from its checkpoint instead of starting again.
            storage.delete(storage.join(member, model_folder.CARD))
    fit.clear(folder)
