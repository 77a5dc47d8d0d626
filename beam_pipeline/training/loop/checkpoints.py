"""One file for each finished epoch: weights, optimizer and history, whole or not at all."""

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

_NAME = re.compile(r"epoch-(\d+)\.npz")


@dataclass
class Checkpoint:
    """`settings` is what a run must share with this one to carry on; `options` is all of them."""

    settings: dict[str, Any]
    options: dict[str, Any]
    epoch: int = 0
    history: dict[str, list[float]] = field(default_factory=dict)
    arrays: list[np.ndarray] = field(default_factory=list)


def paths(model_dir: str) -> list[str]:
    """Oldest first."""
    folder = storage.join(model_dir, model_folder.CHECKPOINTS)
    found = (_NAME.fullmatch(entry.name) for entry in storage.children(folder).files)
    ordered = sorted(filter(None, found), key=lambda match: int(match[1]))
    return [storage.join(folder, match[0]) for match in ordered]


def save(model_dir: str, checkpoint: Checkpoint) -> None:
    state = {
        name: getattr(checkpoint, name) for name in ("settings", "options", "epoch", "history")
    }
    state["format_version"] = model_folder.FORMAT_VERSION
    buffer = io.BytesIO()
    np.savez(buffer, *checkpoint.arrays, state=np.array(json.dumps(state)))
    name = f"{model_folder.CHECKPOINTS}/epoch-{checkpoint.epoch:04d}.npz"
    model_folder.write(model_dir, name, buffer.getvalue())
    for older in paths(model_dir)[:-1]:
        storage.delete(older)


def latest(model_dir: str) -> Checkpoint | None:
    if not (found := paths(model_dir)):
        return None
    try:
        with np.load(io.BytesIO(storage.read(found[-1]))) as file:
            state = json.loads(file["state"].item())
            check_version(found[-1], state.pop("format_version"), model_folder.FORMAT_VERSION)
            return Checkpoint(**state, arrays=[file[f"arr_{n}"] for n in range(len(file) - 1)])
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise DataError(
            f"{found[-1]} is damaged.\nRestore it, or start afresh with --overwrite."
        ) from None
