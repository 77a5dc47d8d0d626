"""Trains any kind of model, from its freshly built network to a complete model folder."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from beam_pipeline import storage
from beam_pipeline.errors import OutputError
from beam_pipeline.training import model_folder
from beam_pipeline.training.data.reader import Reader
from beam_pipeline.training.devices.base import Learner
from beam_pipeline.training.loop import checkpoints
from beam_pipeline.training.loop.epochs import EpochLoop, Validate
from beam_pipeline.training.loop.monitoring import draw_curves
from beam_pipeline.training.loop.run import TrainingRun
from beam_pipeline.training.loop.schedule import WarmUpThenDecay
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)


def fit(
    run: TrainingRun[Any],
    model: keras.Model,
    card: ModelCard,
    batches: Reader,
    objective: Callable[..., dict[str, Any]],
    validate: Validate,
    *,
    learning_rate: float,
    judged_by: str = "loss",
    saved: keras.Model | None = None,
    parts: Sequence[keras.Layer] = (),
    clipnorm: float | None = None,
) -> dict[str, Any]:
    """Trains a model from the run's checkpoint on, and writes the results to the model's folder.

    Args:
        run: The run, from `run.start`.
        model: The model to train.
        card: The card to save with the model.
        batches: The result of `run.training_data`.
        objective: A function of the model's outputs and a batch, as in `Learner`.
        validate: A function that scores the model's current weights.
        learning_rate: The peak learning rate, unless the options give one.
        judged_by: The validation score whose highest value marks the best epoch. The lowest loss
            breaks ties, and decides alone if this is "loss".
        saved: A model that shares `model`'s weights, to be saved as `model.keras` in its place.
        parts: The layers that have weights, in the order in which a checkpoint stores them. The
            default is the model's own order.
        clipnorm: The limit of the gradients' global norm.

    Returns:
        The content of `metrics.json`.
    """
    options = run.options
    folder = options.model_dir
    schedule = WarmUpThenDecay(
        peak=options.learning_rate or learning_rate,
        warmup_epochs=options.warmup_epochs,
        decay=options.decay,
        steps_per_epoch=run.checkpoint.steps_per_epoch,
    )
    optimizer = keras.optimizers.AdamW(
        schedule, weight_decay=options.weight_decay, global_clipnorm=clipnorm
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    variables = []
    for part in parts or [model]:
        variables += part.variables
    learner = Learner(model, card.input_field, variables, objective, optimizer)
    optimizer.build(learner.trainable)
    if run.checkpoint.arrays:
        _restore(learner, run)
    elif options.overwrite and run.devices.is_chief:
        clear(folder)
    if run.devices.is_chief:
        _check_writable(folder)

    loop = EpochLoop(run, learner, schedule, validate, judged_by)
    scores = loop.train(batches)
    kept_epoch = run.checkpoint.epoch
    if options.keep == "best" and loop.best_epoch != kept_epoch:
        kept_epoch = loop.best_epoch
        _log.info("Keeping epoch %d, which scored best.", kept_epoch)
        _assign(learner.variables, loop.best_weights(), folder)
        scores = None  # They were the last epoch's.
    if not scores:
        scores = validate()
    validation: dict[str, Any]
    if run.validation:
        validation = {"split": run.validation.split, "where": run.validation.where} | scores
    else:
        validation = {"split": "+".join(run.train_splits), "where": options.where} | scores
        validation["trained_on"] = validation["count"]
    metrics = loop.metrics() | {"kept_epoch": kept_epoch, "validation": validation}
    if run.devices.is_chief:
        _write_results(run, metrics, model if saved is None else saved, card)
    # This is a barrier: no host may go on to use the model before it is written.
    run.devices.gather([])
    return metrics


def _write_results(
    run: TrainingRun[Any], metrics: dict[str, Any], model: keras.Model, card: ModelCard
) -> None:
    """Writes the metrics, the curves, any hashes of the training images, the model and its card."""
    folder = run.options.model_dir
    model_folder.write_json(folder, model_folder.METRICS, metrics)
    model_folder.write(folder, model_folder.CURVES, draw_curves(run.checkpoint.history))
    if run.trained_on:
        model_folder.write(folder, model_folder.TRAINED_ON, run.trained_on)
    model_folder.save_model(folder, model, card)


def _assign(variables: list[keras.Variable], arrays: list[np.ndarray], folder: str) -> None:
    """Loads a checkpoint's arrays into the variables, or raises `OutputError` if shapes differ."""
    if [tuple(variable.shape) for variable in variables] != [array.shape for array in arrays]:
        raise OutputError(
            f"The checkpoint in {folder} is of a different network.\n"
            "Choose another --model_dir, or start afresh with --overwrite."
        )
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array.astype(variable.dtype))


def _restore(learner: Learner, run: TrainingRun[Any]) -> None:
    """Loads the run's checkpoint into the learner, and then frees the checkpoint's arrays."""
    checkpoint = run.checkpoint
    folder = run.options.model_dir
    _assign(learner.state, checkpoint.arrays, folder)
    checkpoint.arrays.clear()
    # On other devices an epoch has another number of steps, and the schedule counts in epochs.
    learner.optimizer.iterations.assign(checkpoint.steps_done)
    _log.info("Carrying on after %s, from the checkpoint in %s.", checkpoint.position, folder)


def clear(folder: str) -> None:
    """Deletes a run's results, event files and checkpoints, and leaves the user's own files."""
    names = list(model_folder.RESULTS)
    for entry in storage.walk(storage.join(folder, model_folder.TENSORBOARD)):
        if ".tfevents." in entry.name:
            names.append(f"{model_folder.TENSORBOARD}/{entry.name}")
    for name in names:
        storage.delete(storage.join(folder, name))
    checkpoints.clear(folder)


def _check_writable(folder: str) -> None:
    """Writes and deletes a file, so that a read-only folder fails before any training is done."""
    probe = storage.join(folder, model_folder.CHECKPOINTS, ".probe")
    storage.write(probe, b"", replace=True)
    storage.delete(probe)
