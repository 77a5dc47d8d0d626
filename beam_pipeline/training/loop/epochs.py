"""Runs the training loop: steps, validation, progress lines and checkpoints."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from beam_pipeline.config.training import steps_and_seconds
from beam_pipeline.errors import ShardwrightError
from beam_pipeline.progress import duration
from beam_pipeline.training import model_folder
from beam_pipeline.training.data.reader import Reader
from beam_pipeline.training.devices.base import Learner, Stepper
from beam_pipeline.training.loop import checkpoints
from beam_pipeline.training.loop.events import EventFiles
from beam_pipeline.training.loop.monitoring import Throughput
from beam_pipeline.training.loop.preemption import PreemptedError, Preemption
from beam_pipeline.training.loop.run import TrainingRun
from beam_pipeline.training.loop.schedule import WarmUpThenDecay

_log = logging.getLogger(__name__)

# A function that scores the model's current weights, for `metrics.json`. Every host must call it.
Validate = Callable[[], dict[str, Any]]

# The default of --steps_per_execution. On other devices it is 1.
_STEPS_PER_EXECUTION_ON_TPU = 32
_SECONDS_BETWEEN_LINES = 20


class EpochLoop:
    """The loop over a run's epochs, which advances `run.checkpoint` in place as it trains."""

    def __init__(
        self,
        run: TrainingRun[Any],
        learner: Learner,
        schedule: WarmUpThenDecay,
        validate: Validate,
        judged_by: str,
    ) -> None:
        self._run = run
        self._learner = learner
        self._schedule = schedule
        self._validate = validate
        self._judged_by = judged_by
        self._options = run.options
        self._state = run.checkpoint
        self._batch_size = run.options.batch_size * run.devices.replicas
        self._events = EventFiles(run.options.model_dir)
        self._preemption = Preemption()
        self._saved_at = time.monotonic()
        self._seconds_to_validate = 0.0
        self._best_weights: list[np.ndarray] = []

    @property
    def best_epoch(self) -> int:
        """Returns the number of the epoch that scored best in validation, counted from 1.

        The highest `judged_by` score wins, then the lowest loss, and then the earliest epoch.
        """
        losses = self._state.history["val_loss"]
        scores = None
        if self._judged_by != "loss":
            scores = self._state.history.get(f"val_{self._judged_by}")

        def rank(index: int) -> tuple[float, float]:
            score = scores[index] if scores else 0
            return -score, losses[index]

        return 1 + min(range(len(losses)), key=rank)

    def best_weights(self) -> list[np.ndarray]:
        """Returns the best epoch's weights, from their file if an earlier process trained it."""
        if self._best_weights:
            return self._best_weights
        return checkpoints.best_weights(self._options.model_dir, self.best_epoch)

    def train(self, batches: Reader) -> dict[str, Any] | None:
        """Trains the remaining epochs, and returns the validation scores of the last one.

        The result is None if no epoch was left to train, or if no split is held out. On SIGTERM it
        saves a checkpoint and raises `PreemptedError`.
        """
        if self._is_over():
            return None
        scores = None
        with self._preemption.watching(), contextlib.closing(batches):
            _log.info("Compiling the training step.")
            stepper = self._run.devices.stepper(self._learner, batches)
            while not self._is_over():
                scores = self._run_epoch(stepper)
        return scores

    def _is_over(self) -> bool:
        """Returns whether all epochs are done or `--patience` has run out, and logs the latter."""
        patience = self._options.patience
        epoch = self._state.epoch
        if epoch >= self._options.epochs:
            return True
        if patience and epoch and epoch - self.best_epoch >= patience:
            _log.info("Stopping: no epoch since %d has scored better.", self.best_epoch)
            return True
        return False

    def _run_epoch(self, stepper: Stepper) -> dict[str, Any] | None:
        """Finishes the current epoch, and returns its validation scores if a split is held out."""
        began = time.monotonic()
        state = self._state
        throughput = self._run_remaining_steps(stepper)
        loss_first = sorted(state.sums, key=lambda name: name != "loss")
        values = {name: state.sums[name] / state.step for name in loss_first}

        scores = None
        validation_began = time.monotonic()
        if self._run.validation:
            with self._preemption.reacting(self._save_checkpoint):
                scores = self._validate()
            for name, score in scores.items():
                if isinstance(score, float):
                    values[f"val_{name}"] = score
        self._seconds_to_validate = time.monotonic() - validation_began

        # A run that resumes after the last step of an epoch has no speed to report.
        speed_text = ""
        speed_figures = {}
        if throughput.steps:
            speed_text = f"; {self._describe_speed(throughput)}"
            speed_figures = throughput.figures(self._batch_size)
        _log.info(
            "Epoch %d/%d, %s: %s%s",
            state.epoch + 1,
            self._options.epochs,
            duration(time.monotonic() - began),
            ", ".join(f"{name} {value:.4g}" for name, value in values.items()),
            speed_text,
        )
        values["learning_rate"] = float(self._schedule(state.steps_done - 1))
        self._add_to_tensorboard(values | speed_figures)
        self._close_epoch(values)
        return scores

    def _run_remaining_steps(self, stepper: Stepper) -> Throughput:
        """Trains to the end of the current epoch, with progress lines and checkpoints as due.

        Returns the throughput of those steps. If a preemption is announced, it saves a checkpoint
        and raises an error instead.
        """
        state = self._state
        devices = self._run.devices
        whole_epoch = Throughput()
        since_last_line = Throughput()
        every_steps, every_seconds = steps_and_seconds(self._options.checkpoint_every)
        default_steps = _STEPS_PER_EXECUTION_ON_TPU if devices.kind == "tpu" else 1
        steps_per_execution = self._options.steps_per_execution or default_steps
        while steps_left := state.steps_per_epoch - state.step:
            steps_to_checkpoint = every_steps - state.steps_done % every_steps
            steps = int(min(steps_per_execution, steps_left, steps_to_checkpoint))
            ends_epoch = steps == steps_left
            began = time.monotonic()
            sums, waited = stepper.run(steps)
            self._count_steps(steps, sums)
            for throughput in (whole_epoch, since_last_line):
                throughput.add(steps, time.monotonic() - began, waited, sums["loss"])
            if since_last_line.seconds > _SECONDS_BETWEEN_LINES and not ends_epoch:
                self._report_progress(since_last_line)
                since_last_line = Throughput()

            is_time_up = time.monotonic() - self._saved_at > every_seconds
            # Each host has its own clock and gets its own signal, but all must act together.
            flags_by_host = devices.gather([[is_time_up, self._preemption.is_announced]])
            is_time_up, must_stop = np.any(flags_by_host, axis=0)
            is_due = is_time_up or state.steps_done % every_steps == 0
            # The end of an epoch saves a checkpoint in any case.
            if must_stop or (is_due and not ends_epoch):
                stepper.sync()
                self._save_checkpoint()
            if must_stop:
                raise self._preempted_error()
        stepper.sync()
        return whole_epoch

    def _count_steps(self, steps: int, sums: dict[str, float]) -> None:
        """Adds finished steps to the state, or raises an error if their loss is not finite."""
        state = self._state
        if not math.isfinite(sums["loss"]):
            raise ShardwrightError(
                f"The loss became {sums['loss']} in epoch {state.epoch + 1}.\n"
                "Start afresh with --overwrite and a lower --learning_rate."
            )
        state.step += steps
        state.sums = {name: state.sums.get(name, 0) + total for name, total in sums.items()}

    def _report_progress(self, throughput: Throughput) -> None:
        """Logs the current step, loss and speed, and adds the figures to TensorBoard."""
        state = self._state
        figures = throughput.figures(self._batch_size)
        _log.info(
            "Epoch %d/%d, step %d/%d: loss %.4g; %s",
            state.epoch + 1,
            self._options.epochs,
            state.step,
            state.steps_per_epoch,
            figures["step_loss"],
            self._describe_speed(throughput),
        )
        self._add_to_tensorboard(figures)

    def _describe_speed(self, throughput: Throughput) -> str:
        state = self._state
        steps_left = self._options.epochs * state.steps_per_epoch - state.steps_done
        validations_left = math.ceil(steps_left / state.steps_per_epoch)
        validation_seconds = self._seconds_to_validate * validations_left
        return throughput.describe(self._batch_size, steps_left, validation_seconds)

    def _add_to_tensorboard(self, values: dict[str, float]) -> None:
        if self._options.tensorboard and self._run.devices.is_chief:
            self._events.add(self._state.steps_done, values)

    def _close_epoch(self, values: dict[str, float]) -> None:
        """Adds the epoch's values to the history, and saves the checkpoint and `metrics.json`."""
        state = self._state
        folder = self._options.model_dir
        is_chief = self._run.devices.is_chief
        state.epoch += 1
        state.step = 0
        state.sums = {}
        for name, value in values.items():
            state.history.setdefault(name, []).append(value)
        is_best = self._options.keep == "best" and self.best_epoch == state.epoch
        if is_best:
            self._best_weights = _copy_values(self._learner.variables)
            if is_chief:
                checkpoints.save_best(folder, state.epoch, self._best_weights)
        self._save_checkpoint()
        if is_chief:
            model_folder.write_json(folder, model_folder.METRICS, self.metrics())
            if is_best:
                checkpoints.drop_former_best(folder, state.epoch)
        if any(self._run.devices.gather([self._preemption.is_announced])):
            raise self._preempted_error()

    def _save_checkpoint(self) -> None:
        if self._run.devices.is_chief:
            checkpoint = dataclasses.replace(self._state, arrays=_copy_values(self._learner.state))
            checkpoints.save(self._options.model_dir, checkpoint)
            self._events.flush()
        self._saved_at = time.monotonic()

    def _preempted_error(self) -> PreemptedError:
        return PreemptedError(
            f"Stopped by SIGTERM after {self._state.position}, with a checkpoint in "
            f"{self._options.model_dir}.\nThe same command carries on from there."
        )

    def metrics(self) -> dict[str, Any]:
        """Returns the content of `metrics.json` so far: the run's setup and its history."""
        devices = self._run.devices
        return {
            "format_version": 1,
            "kind": self._run.kind,
            "devices": {"kind": devices.kind, "replicas": devices.replicas, "hosts": devices.hosts},
            "backend": keras.backend.backend(),
            "precision": keras.config.dtype_policy().compute_dtype,
            "batch_size": self._batch_size,
            "steps_per_epoch": self._state.steps_per_epoch,
            "options": self._options.model_dump(mode="json"),
            "history": self._state.history,
        }


def _copy_values(variables: list[keras.Variable]) -> list[np.ndarray]:
    """Returns copies of the values.

    On a CPU, the next step overwrites what `numpy()` returns.
    """
    return [variable.numpy().copy() for variable in variables]
