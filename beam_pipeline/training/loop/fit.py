"""What the training of every kind of model shares: from its network to a full model folder."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.errors import OutputError
from beam_pipeline.training import model_folder
from beam_pipeline.training.devices.base import Learner
from beam_pipeline.training.loop import checkpoints
from beam_pipeline.training.loop.curves import draw_curves
from beam_pipeline.training.loop.epochs import Epochs, Validate
from beam_pipeline.training.loop.run import TrainingRun
from beam_pipeline.training.loop.schedule import WarmUpThenDecay
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)


def fit(
    run: TrainingRun[Any],
    model: keras.Model,
    card: ModelCard,
    batches: tf.data.Dataset,
    objective: Callable[..., dict[str, Any]],
    validate: Validate,
    *,
    learning_rate: float,
    judged_by: str = "loss",
    saved: keras.Model | None = None,
    parts: Sequence[keras.Layer] = (),
    clipnorm: float | None = None,
) -> dict[str, Any]:
    """Resumes, trains and fills the model folder. Returns `metrics.json`.

    `batches` are from `run.training_data`, each a tuple of the inputs and the `objective`'s
    targets. `learning_rate` is the peak unless the options give one. The best epoch has the highest
    `judged_by`, and then the lowest loss. `saved` becomes `model.keras` in place of `model`, whose
    weights it shares. `parts` fix the order of the weights in a checkpoint.
    """
    options, folder = run.options, run.options.model_dir
    peak, steps = options.learning_rate or learning_rate, run.checkpoint.steps_per_epoch
    schedule = WarmUpThenDecay(peak, options.warmup_epochs, options.decay, steps)
    optimizer = keras.optimizers.AdamW(
        schedule, weight_decay=options.weight_decay, global_clipnorm=clipnorm
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    variables = [variable for part in parts or [model] for variable in part.variables]
    learner = Learner(model, variables, objective, optimizer)
    optimizer.build(learner.trainable)
    if run.checkpoint.arrays:
        _restore(learner, run)
    elif options.overwrite and run.devices.is_chief:
        clear(folder)
    if run.devices.is_chief:
        _check_writable(folder)

    epochs = Epochs(run, learner, schedule, validate, judged_by)
    scores, kept = epochs.train(batches), run.checkpoint.epoch
    if options.keep == "best" and epochs.best != kept:
        scores, kept = None, epochs.best
        _log.info("Keeping epoch %d, which scored best.", kept)
        _assign(learner.variables, epochs.best_weights(), folder)
    split = run.validation_split or "+".join(run.train_splits)
    validation = {"split": split} | (scores or validate())
    if not run.validation_split:
        validation["trained_on"] = validation["count"]
    metrics = epochs.metrics() | {"kept_epoch": kept, "validation": validation}
    if run.devices.is_chief:
        model_folder.write_json(folder, model_folder.METRICS, metrics)
        model_folder.write(folder, model_folder.CURVES, draw_curves(run.checkpoint.history))
        if run.trained_on:
            model_folder.write(folder, model_folder.TRAINED_ON, run.trained_on)
        model_folder.save_model(folder, model if saved is None else saved, card)
    # No host may go on to use the model before it is there.
    run.devices.gather([])
    return metrics


def _assign(variables: list[keras.Variable], arrays: list[np.ndarray], folder: str) -> None:
    if [tuple(v.shape) for v in variables] != [array.shape for array in arrays]:
        raise OutputError(
            f"The checkpoint in {folder} is of a different network.\n"
            "Choose another --model_dir, or start afresh with --overwrite."
        )
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array.astype(variable.dtype))


def _restore(learner: Learner, run: TrainingRun[Any]) -> None:
    checkpoint, folder = run.checkpoint, run.options.model_dir
    _assign(learner.state, checkpoint.arrays, folder)
    checkpoint.arrays.clear()
    # On other devices an epoch has another number of steps, and the schedule counts in epochs.
    learner.optimizer.iterations.assign(checkpoint.steps_done)
    _log.info("Carrying on after %s, from the checkpoint in %s.", checkpoint.place, folder)


def clear(folder: str) -> None:
    """Of an overwritten run. Files of the user's stay."""
    events = storage.walk(storage.join(folder, model_folder.TENSORBOARD))
    own = [f"{model_folder.TENSORBOARD}/{e.name}" for e in events if ".tfevents." in e.name]
    for name in [*model_folder.RESULTS, *own]:
        storage.delete(storage.join(folder, name))
    checkpoints.clear(folder)


def _check_writable(folder: str) -> None:
    """Now, and not at the first checkpoint."""
    probe = storage.join(folder, model_folder.CHECKPOINTS, ".probe")
    storage.write(probe, b"", replace=True)
    storage.delete(probe)
