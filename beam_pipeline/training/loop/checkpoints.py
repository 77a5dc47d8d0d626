"""Saves and loads a run's checkpoint, and the weights of its best epoch.

A checkpoint is one file, which is written completely or not at all.
"""

import io
import json
import re
import zipfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.errors import DataError, check_version
from beam_pipeline.training import model_folder

_CHECKPOINT_NAME = re.compile(r"epoch-(\d+)(?:-step-(\d+))?\.npz")
_BEST_WEIGHTS_NAME = re.compile(r"best-\d+\.npz")


@dataclass
class Checkpoint:
    """The whole state of a training run.

    Its fields' names are stored in the checkpoint file.
    """

    # The values that a run must share with this one in order to resume from it.
    settings: dict[str, Any]
    # All of the run's options, including those that may change when it resumes.
    options: dict[str, Any]
    # The number of finished epochs.
    epoch: int = 0
    # The number of finished steps in the epoch that is under way.
    step: int = 0
    # The length of an epoch, which depends on the number of devices.
    steps_per_epoch: int = 1
    # Each metric's sum over the finished steps of the epoch that is under way.
    sums: dict[str, float] = field(default_factory=dict)
    # Each metric's value in every finished epoch.
    history: dict[str, list[float]] = field(default_factory=dict)
    # The format version with which the run began.
    begun_in: int = 1
    # The data set's version, by a hash of its `stats.json`. Deriving it may read every shard,
    # which a resumed run should not do again.
    data_versions: dict[str, str | None] = field(default_factory=dict)
    # The values of the model's variables, and then of the optimizer's.
    arrays: list[np.ndarray] = field(default_factory=list)

    @property
    def steps_done(self) -> int:
        """Returns the number of steps since the start of the run."""
        return self.epoch * self.steps_per_epoch + self.step

    @property
    def position(self) -> str:
        """Returns how far the run has come, as "epoch 2" or "step 6 of epoch 3"."""
        if self.step:
            return f"step {self.step} of epoch {self.epoch + 1}"
        return f"epoch {self.epoch}"

    def rescale(self, steps_per_epoch: int) -> None:
        """Changes the length of an epoch, and keeps the share of the current epoch that is done.

        A run needs this when it resumes on devices that take another number of steps for an epoch.
        """
        step = self.step * steps_per_epoch // self.steps_per_epoch
        self.sums = {name: total * step / self.step for name, total in self.sums.items()}
        self.step = step
        self.steps_per_epoch = steps_per_epoch


def _path(model_dir: str, name: str) -> str:
    """Returns the path of a file in the model's checkpoint folder."""
    return storage.join(model_dir, model_folder.CHECKPOINTS, name)


def _matching_files(model_dir: str, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    files = storage.children(storage.join(model_dir, model_folder.CHECKPOINTS)).files
    matches = [pattern.fullmatch(entry.name) for entry in files]
    return [match for match in matches if match]


def _oldest_first(model_dir: str) -> list[str]:
    def epoch_and_step(match: re.Match[str]) -> tuple[int, int]:
        return int(match[1]), int(match[2] or 0)

    ordered = sorted(_matching_files(model_dir, _CHECKPOINT_NAME), key=epoch_and_step)
    return [_path(model_dir, match[0]) for match in ordered]


def clear(model_dir: str) -> None:
    """Deletes all checkpoints and best weights in a model's folder."""
    matches = _matching_files(model_dir, _CHECKPOINT_NAME)
    matches += _matching_files(model_dir, _BEST_WEIGHTS_NAME)
    for match in matches:
        storage.delete(_path(model_dir, match[0]))


def _write(path: str, arrays: list[np.ndarray], state: dict[str, Any]) -> None:
    """Writes arrays and a JSON state to one `.npz` file, replacing any that is there."""
    state = state | {"format_version": model_folder.FORMAT_VERSION}
    buffer = io.BytesIO()
    np.savez(buffer, *arrays, state=np.array(json.dumps(state)))
    storage.write(path, buffer.getvalue(), replace=True)


def _read(path: str) -> Checkpoint:
    """Returns the checkpoint in a `.npz` file, or raises `DataError` if it is damaged."""
    try:
        with np.load(io.BytesIO(storage.read(path))) as file:
            state = json.loads(file["state"].item())
            check_version(path, state.pop("format_version"), model_folder.FORMAT_VERSION)
            array_count = len(file) - 1  # The one other entry is "state".
            arrays = [file[f"arr_{index}"] for index in range(array_count)]
            return Checkpoint(**state, arrays=arrays)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise DataError(
            f"{path} is damaged.\nRestore it, or start afresh with --overwrite."
        ) from None


def save(model_dir: str, checkpoint: Checkpoint) -> None:
    """Writes the checkpoint, and then deletes every other checkpoint."""
    step_suffix = f"-step-{checkpoint.step:06d}" if checkpoint.step else ""
    path = _path(model_dir, f"epoch-{checkpoint.epoch:04d}{step_suffix}.npz")
    state = {name: value for name, value in vars(checkpoint).items() if name != "arrays"}
    _write(path, checkpoint.arrays, state)
    # Even checkpoints with higher numbers are deleted. After a move to more devices an epoch has
    # fewer steps, so a later checkpoint can have a lower step number.
    for other in _oldest_first(model_dir):
        if other != path:
            storage.delete(other)


def latest(model_dir: str) -> Checkpoint | None:
    """Reads the newest checkpoint, or returns None if there is none.

    It raises `DataError` if the file is damaged.
    """
    paths = _oldest_first(model_dir)
    if not paths:
        return None
    return _read(paths[-1])


def _best_name(epoch: int) -> str:
    return f"best-{epoch:04d}.npz"


def save_best(model_dir: str, epoch: int, weights: list[np.ndarray]) -> None:
    """Writes the weights of the epoch that has scored best so far."""
    _write(_path(model_dir, _best_name(epoch)), weights, {"settings": {}, "options": {}})


def drop_former_best(model_dir: str, epoch: int) -> None:
    """Deletes the saved best weights of every epoch but `epoch`.

    Call it only once a checkpoint whose history includes `epoch` has been saved. Until then, a
    resumed run would need the former weights.
    """
    for match in _matching_files(model_dir, _BEST_WEIGHTS_NAME):
        if match[0] != _best_name(epoch):
            storage.delete(_path(model_dir, match[0]))


def best_weights(model_dir: str, epoch: int) -> list[np.ndarray]:
    """Returns the weights that `save_best` wrote for an epoch."""
    return _read(_path(model_dir, _best_name(epoch))).arrays
