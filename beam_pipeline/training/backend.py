"""Checks the installation and chooses Keras's backend, before Keras is imported.

This module imports no heavy library.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence

from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.errors import ShardwrightError, UsageError

_BACKENDS = ("jax", "tensorflow")
_DEFAULT_BACKEND = "jax"
_STDERR_DESCRIPTOR = 2


def require(needed_by: str, modules: Sequence[str]) -> None:
    """Raises an error that says what to install if one of the modules is missing.

    `needed_by` is how the message names what needs the modules, such as "shardwright train".
    """
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    if missing:
        raise ShardwrightError(
            f"{needed_by} needs the train extra, and {missing[0]} is not installed.\n"
            "In Shardwright's folder, run: pip install -r requirements/train.txt"
        )


def prepare(command: str, backend: str | None = None) -> None:
    """Checks the installation, sets Keras's backend and imports TensorFlow quietly.

    Call it before importing a model's module. Without `backend`, it takes the one that Keras
    already runs on, then `KERAS_BACKEND`, then JAX. It raises `UsageError` if the backend is not
    supported, or if Keras already runs on another.
    """
    running = None
    if "keras" in sys.modules:
        running = sys.modules["keras"].backend.backend()
    name = backend or running or os.environ.get("KERAS_BACKEND") or _DEFAULT_BACKEND
    if name not in _BACKENDS:
        raise UsageError(f"KERAS_BACKEND is {name}.\nUnset it, or pass --backend jax.")
    if running not in (None, name):
        raise UsageError(
            f"This needs Keras on {name}, and it is already running on {running}.\n"
            "Run the command in a process of its own."
        )
    require(f"shardwright {command}", ["tensorflow", "keras", name, "matplotlib"])
    os.environ["KERAS_BACKEND"] = name
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with native_logs_muted():
        importlib.import_module("tensorflow")


@contextlib.contextmanager
def native_logs_muted() -> Iterator[None]:
    """Discards all output to standard error in the block, unless `TF_CPP_MIN_LOG_LEVEL` is 0.

    TensorFlow writes some lines straight to the file descriptor, whatever its log level.
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        yield
        return
    sys.stderr.flush()
    saved_stderr = os.dup(_STDERR_DESCRIPTOR)
    try:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        yield
    finally:
        os.dup2(saved_stderr, _STDERR_DESCRIPTOR)
        os.close(saved_stderr)


def prepare_for(command: str, options: DeviceOptions) -> None:
    """Calls `prepare` with the backend that the options ask for; `--tpu` implies TensorFlow."""
    prepare(command, "tensorflow" if options.tpu else options.backend)
