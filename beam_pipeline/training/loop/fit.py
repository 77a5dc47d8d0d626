"""The training loop that all kinds of model share."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.errors import OutputError, ShardwrightError
from beam_pipeline.training import model_folder
from beam_pipeline.training.loop import checkpoints
from beam_pipeline.training.loop.checkpoints import Checkpoint
from beam_pipeline.training.loop.curves import draw_curves
from beam_pipeline.training.loop.run import TrainingRun
from beam_pipeline.training.loop.schedule import WarmUpThenDecay
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)

# Scores for `metrics.json`, from the model's present weights. Every host calls it.
Validate = Callable[[], dict[str, Any]]

_STEPS_PER_EXECUTION_ON_TPU = 32
_SECONDS_BETWEEN_LINES = 30


def fit(
    run: TrainingRun[Any],
    model: keras.Model,
    card: ModelCard,
    batches: tf.data.Dataset,
    steps_per_epoch: int,
    validate: Validate,
    *,
    learning_rate: float,
    saved: keras.Model | None = None,
    clipnorm: float | None = None,
    **compiling: Any,
) -> dict[str, Any]:
    """Compiles, resumes, trains and fills the model folder. Returns `metrics.json`.

    `batches` are endless, in the form that `model.fit` takes. `learning_rate` is the peak unless
    the options give one. `saved` becomes `model.keras` in place of `model`, whose weights it
    shares. The floats of `validate` join the history as `val_*`, if a split is held out.
    """
    options, start = run.options, run.checkpoint
    steps, at_once = _executions(run, options.steps_per_epoch or steps_per_epoch)
    peak = options.learning_rate or learning_rate
    schedule = WarmUpThenDecay(peak, options.warmup_epochs, options.decay, steps)
    optimizer = keras.optimizers.AdamW(
        schedule, weight_decay=options.weight_decay, global_clipnorm=clipnorm
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    run.devices.compile_for_training(model, at_once, optimizer=optimizer, **compiling)
    optimizer.build(model.trainable_variables)
    if start.epoch:
        _restore(model, start, steps, options.model_dir)
    if run.devices.is_chief:
        _claim(run)
    recorder = _Recorder(run, validate, schedule)
    if start.epoch < options.epochs:
        model.fit(
            batches,
            epochs=options.epochs,
            initial_epoch=start.epoch,
            steps_per_epoch=steps,
            callbacks=[recorder],
            shuffle=False,
            verbose=0,
        )
    split = run.validation_split or "+".join(run.train_splits)
    metrics = recorder.metrics() | {"validation": {"split": split} | (recorder.last or validate())}
    if run.devices.is_chief:
        _write_metrics(options.model_dir, metrics)
        model_folder.save_model(options.model_dir, model if saved is None else saved, card)
    return metrics


def _executions(run: TrainingRun[Any], steps: int) -> tuple[int, int]:
    """Steps in an epoch and in an execution. Keras runs whole executions, so they must divide."""
    usual = _STEPS_PER_EXECUTION_ON_TPU if run.devices.kind == "tpu" else 1
    executions = math.ceil(steps / (run.options.steps_per_execution or usual))
    at_once = math.ceil(steps / executions)
    return executions * at_once, at_once


def _variables(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *model.optimizer.variables]


def _restore(model: keras.Model, checkpoint: Checkpoint, steps: int, folder: str) -> None:
    variables = _variables(model)
    if [tuple(v.shape) for v in variables] != [array.shape for array in checkpoint.arrays]:
        raise OutputError(
            f"The checkpoint in {folder} is of a different network.\n"
            "Choose another --model_dir, or start afresh with --overwrite."
        )
    for variable, array in zip(variables, checkpoint.arrays, strict=True):
        variable.assign(array.astype(variable.dtype))
    checkpoint.arrays.clear()
    # On other devices an epoch has another number of steps, and the schedule counts in epochs.
    model.optimizer.iterations.assign(checkpoint.epoch * steps)
    _log.info("Carrying on after epoch %d, from the checkpoint in %s.", checkpoint.epoch, folder)


def _claim(run: TrainingRun[Any]) -> None:
    """Clears an overwritten run, and learns now, not after an epoch, if it cannot write."""
    folder = run.options.model_dir
    if run.options.overwrite and not run.checkpoint.epoch:
        results = [storage.join(folder, name) for name in model_folder.RESULTS]
        for path in [*results, *checkpoints.paths(folder)]:
            storage.delete(path)
    probe = storage.join(folder, model_folder.CHECKPOINTS, ".probe")
    storage.write(probe, b"", replace=True)
    storage.delete(probe)


def _write_metrics(folder: str, metrics: dict[str, Any]) -> None:
    model_folder.write_json(folder, model_folder.METRICS, metrics)
    model_folder.write(folder, model_folder.CURVES, draw_curves(metrics["history"]))


class _Recorder(keras.callbacks.Callback):
    """After each epoch: validates, prints a line, and saves a checkpoint."""

    def __init__(
        self, run: TrainingRun[Any], validate: Validate, schedule: WarmUpThenDecay
    ) -> None:
        super().__init__()
        self._run, self._validate, self._schedule = run, validate, schedule
        self._history = run.checkpoint.history
        self._epoch = 0
        self._began = self._last_line = time.monotonic()
        self.last: dict[str, Any] = {}

    def metrics(self) -> dict[str, Any]:
        devices = self._run.devices
        return {
            "format_version": model_folder.FORMAT_VERSION,
            "kind": self._run.kind,
            "devices": {"kind": devices.kind, "replicas": devices.replicas, "hosts": devices.hosts},
            "backend": keras.backend.backend(),
            "precision": keras.config.dtype_policy().compute_dtype,
            "batch_size": self._run.options.batch_size * devices.replicas,
            "steps_per_epoch": self._schedule.steps_per_epoch,
            "options": self._run.options.model_dump(mode="json"),
            "history": self._history,
        }

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        self._began = self._last_line = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            steps = self._schedule.steps_per_epoch
            _log.info("Epoch %d: step %d of %d", self._epoch, batch + 1, steps)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        values = {name: float(value) for name, value in sorted(logs.items(), key=_loss_first)}
        if not math.isfinite(values["loss"]):
            raise ShardwrightError(
                f"The loss became {values['loss']} in epoch {self._epoch}.\n"
                "Start afresh with --overwrite and a lower --learning_rate."
            )
        if self._run.validation_split:
            self.last = self._validate()
            values |= {f"val_{n}": v for n, v in self.last.items() if isinstance(v, float)}
        scores = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        last_step = self._epoch * self._schedule.steps_per_epoch - 1
        values["learning_rate"] = float(self._schedule(last_step))
        for name, value in values.items():
            self._history.setdefault(name, []).append(value)
        if self._run.devices.is_chief:
            self._save()
        seconds = time.monotonic() - self._began
        _log.info("Epoch %d/%d, %.0f s: %s", self._epoch, self._run.options.epochs, seconds, scores)

    def _save(self) -> None:
        folder = self._run.options.model_dir
        arrays = [variable.numpy() for variable in _variables(self.model)]
        reached: dict[str, Any] = {"epoch": self._epoch, "history": self._history, "arrays": arrays}
        checkpoints.save(folder, dataclasses.replace(self._run.checkpoint, **reached))
        model_folder.write_json(folder, model_folder.METRICS, self.metrics())


def _loss_first(item: tuple[str, Any]) -> tuple[bool, str]:
    return item[0] != "loss", item[0]
