"""The training loop: steps, validation, progress lines and checkpoints."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from beam_pipeline.config.training import steps_and_seconds
from beam_pipeline.errors import ShardwrightError
from beam_pipeline.progress import duration
from beam_pipeline.training import model_folder
from beam_pipeline.training.devices.base import Learner, Stepper
from beam_pipeline.training.loop import checkpoints
from beam_pipeline.training.loop.events import EventFiles
from beam_pipeline.training.loop.pace import Pace
from beam_pipeline.training.loop.preemption import PreemptedError, Preemption
from beam_pipeline.training.loop.run import TrainingRun
from beam_pipeline.training.loop.schedule import WarmUpThenDecay

_log = logging.getLogger(__name__)

# Scores for `metrics.json`, from the model's present weights. Every host calls it.
Validate = Callable[[], dict[str, Any]]

_STEPS_PER_EXECUTION_ON_TPU = 32
_SECONDS_BETWEEN_LINES = 20


class Epochs:
    """Moves `run.checkpoint` on, to the run's end."""

    def __init__(
        self,
        run: TrainingRun[Any],
        learner: Learner,
        schedule: WarmUpThenDecay,
        validate: Validate,
        judged_by: str,
    ) -> None:
        self._run, self._learner, self._schedule = run, learner, schedule
        self._validate, self._judged_by = validate, judged_by
        self._options, self._now = run.options, run.checkpoint
        self._batch_size = run.options.batch_size * run.devices.replicas
        self._events, self._preemption = EventFiles(run.options.model_dir), Preemption()
        self._saved_at, self._seconds_to_validate = time.monotonic(), 0.0
        self._best_weights: list[np.ndarray] = []

    @property
    def best(self) -> int:
        """The epoch, from 1. Of equals, the first."""
        losses = self._now.history["val_loss"]
        higher = self._judged_by != "loss" and self._now.history.get(f"val_{self._judged_by}")
        return 1 + min(range(len(losses)), key=lambda n: (-higher[n] if higher else 0, losses[n]))

    def best_weights(self) -> list[np.ndarray]:
        return self._best_weights or checkpoints.best_weights(self._options.model_dir, self.best)

    def train(self, batches: tf.data.Dataset) -> dict[str, Any] | None:
        """Gives the last epoch's scores, if it has just taken them."""
        if self._is_over():
            return None
        scores = None
        with self._preemption.watching():
            _log.info("Compiling the training step.")
            stepper = self._run.devices.stepper(self._learner, batches)
            while not self._is_over():
                scores = self._epoch(stepper)
        return scores

    def _is_over(self) -> bool:
        patience, epoch = self._options.patience, self._now.epoch
        if epoch >= self._options.epochs:
            return True
        if patience and epoch and epoch - self.best >= patience:
            _log.info("Stopping: no epoch since %d has scored better.", self.best)
            return True
        return False

    def _epoch(self, stepper: Stepper) -> dict[str, Any] | None:
        began, now = time.monotonic(), self._now
        pace = self._steps(stepper)
        values = {n: now.sums[n] / now.step for n in sorted(now.sums, key=lambda n: n != "loss")}
        scores, validating = None, time.monotonic()
        if self._run.validation_split:
            with self._preemption.reacting(self._save):
                scores = self._validate()
            values |= {f"val_{n}": v for n, v in scores.items() if isinstance(v, float)}
        self._seconds_to_validate = time.monotonic() - validating
        _log.info(
            "Epoch %d/%d, %s: %s%s",
            now.epoch + 1,
            self._options.epochs,
            duration(time.monotonic() - began),
            ", ".join(f"{name} {value:.4g}" for name, value in values.items()),
            f"; {self._described(pace)}" if pace.steps else "",
        )
        values["learning_rate"] = float(self._schedule(now.steps_done - 1))
        self._chart(values | (pace.figures(self._batch_size) if pace.steps else {}))
        self._close_epoch(values)
        return scores

    def _steps(self, stepper: Stepper) -> Pace:
        """Those that the epoch still has."""
        now, devices, whole, recent = self._now, self._run.devices, Pace(), Pace()
        every_steps, every_seconds = steps_and_seconds(self._options.checkpoint_every)
        usual = _STEPS_PER_EXECUTION_ON_TPU if devices.kind == "tpu" else 1
        at_once = self._options.steps_per_execution or usual
        while left := now.steps_per_epoch - now.step:
            steps = int(min(at_once, left, every_steps - now.steps_done % every_steps))
            began, (sums, waited) = time.monotonic(), stepper.run(steps)
            self._add(steps, sums)
            for pace in (whole, recent):
                pace.add(steps, time.monotonic() - began, waited, sums["loss"])
            if recent.seconds > _SECONDS_BETWEEN_LINES and steps < left:
                self._report(recent)
                recent = Pace()
            is_late = time.monotonic() - self._saved_at > every_seconds
            # Each host has its own clock, and gets its own signal.
            wishes = devices.gather([[is_late, self._preemption.is_announced]])
            is_late, must_stop = np.any(wishes, axis=0)
            is_due = (is_late or not now.steps_done % every_steps) and steps < left
            if is_due or must_stop:
                stepper.sync()
                self._save()
            if must_stop:
                raise self._preempted()
        stepper.sync()
        return whole

    def _add(self, steps: int, sums: dict[str, float]) -> None:
        now = self._now
        if not math.isfinite(sums["loss"]):
            raise ShardwrightError(
                f"The loss became {sums['loss']} in epoch {now.epoch + 1}.\n"
                "Start afresh with --overwrite and a lower --learning_rate."
            )
        now.step += steps
        now.sums = {name: now.sums.get(name, 0) + total for name, total in sums.items()}

    def _report(self, pace: Pace) -> None:
        now, figures = self._now, pace.figures(self._batch_size)
        place = f"{now.epoch + 1}/{self._options.epochs}, step {now.step}/{now.steps_per_epoch}"
        _log.info("Epoch %s: loss %.4g; %s", place, figures["step_loss"], self._described(pace))
        self._chart(figures)

    def _described(self, pace: Pace) -> str:
        now, epochs = self._now, self._options.epochs
        steps_left = epochs * now.steps_per_epoch - now.steps_done
        validating = self._seconds_to_validate * math.ceil(steps_left / now.steps_per_epoch)
        return pace.described(self._batch_size, steps_left, validating)

    def _chart(self, values: dict[str, float]) -> None:
        if self._options.tensorboard and self._run.devices.is_chief:
            self._events.add(self._now.steps_done, values)

    def _close_epoch(self, values: dict[str, float]) -> None:
        now, folder, is_chief = self._now, self._options.model_dir, self._run.devices.is_chief
        now.epoch, now.step, now.sums = now.epoch + 1, 0, {}
        for name, value in values.items():
            now.history.setdefault(name, []).append(value)
        is_best = self._options.keep == "best" and self.best == now.epoch
        if is_best:
            self._best_weights = _arrays(self._learner.variables)
            if is_chief:
                checkpoints.save_best(folder, now.epoch, self._best_weights)
        self._save()
        if is_chief:
            model_folder.write_json(folder, model_folder.METRICS, self.metrics())
            if is_best:
                checkpoints.drop_former_best(folder, now.epoch)
        if any(self._run.devices.gather([self._preemption.is_announced])):
            raise self._preempted()

    def _save(self) -> None:
        if self._run.devices.is_chief:
            state = dataclasses.replace(self._now, arrays=_arrays(self._learner.state))
            checkpoints.save(self._options.model_dir, state)
            self._events.flush()
        self._saved_at = time.monotonic()

    def _preempted(self) -> PreemptedError:
        return PreemptedError(
            f"Stopped by SIGTERM after {self._now.place}, with a checkpoint in "
            f"{self._options.model_dir}.\nThe same command carries on from there."
        )

    def metrics(self) -> dict[str, Any]:
        devices = self._run.devices
        return {
            "format_version": 1,
            "kind": self._run.kind,
            "devices": {"kind": devices.kind, "replicas": devices.replicas, "hosts": devices.hosts},
            "backend": keras.backend.backend(),
            "precision": keras.config.dtype_policy().compute_dtype,
            "batch_size": self._batch_size,
            "steps_per_epoch": self._now.steps_per_epoch,
            "options": self._options.model_dump(mode="json"),
            "history": self._now.history,
        }


def _arrays(variables: list[keras.Variable]) -> list[np.ndarray]:
    """Copies: on a CPU, the next step writes over what `numpy` gives."""
    return [variable.numpy().copy() for variable in variables]
