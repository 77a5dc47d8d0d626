"""Checks the installation, chooses Keras's backend, and keeps TensorFlow out of a run on JAX.

This module imports no heavy library.
"""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.errors import ShardwrightError, UsageError
from beam_pipeline.imports import is_installed

_BACKENDS = ("jax", "tensorflow")
_DEFAULT_BACKEND = "jax"
_STDERR_DESCRIPTOR = 2
# From this version on, keras-hub is known to work without TensorFlow.
_KERAS_HUB_WITHOUT_TENSORFLOW = (0, 32)


class _TensorFlowBlocker(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that makes `import tensorflow` fail, as if it were not installed.

    Keras and keras-hub import TensorFlow whenever they can, and do without it when they cannot.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "tensorflow" and importlib.machinery.PathFinder.find_spec(name):
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def create_module(self, spec: Any) -> Any:
        raise ModuleNotFoundError("TensorFlow is not loaded for a run on JAX", name=spec.name)

    def exec_module(self, module: Any) -> None:
        """Does nothing. The import system requires it, but `create_module` fails first."""


_BLOCKER = _TensorFlowBlocker()


def require(needed_by: str, modules: Sequence[str]) -> None:
    """Raises an error that says what to install if one of the modules is missing.

    `needed_by` is how the message names what needs the modules, such as "shardwright train".
    """
    missing = [name for name in modules if not is_installed(name)]
    if missing:
        raise ShardwrightError(
            f"{needed_by} needs the train extra, and {missing[0]} is not installed.\n"
            "In Shardwright's folder, run: pip install -r requirements/train.txt"
        )


@contextlib.contextmanager
def running(command: str, backend: str | None = None) -> Iterator[None]:
    """Checks the installation and sets Keras's backend, for a block that imports a model's module.

    Without `backend`, it takes the one that Keras already runs on, then `KERAS_BACKEND`, then JAX.
    On JAX, nothing in the block can import TensorFlow before a call of `import_tensorflow`. It
    raises `UsageError` if the backend is not supported, or if Keras already runs on another.
    """
    current = None
    if "keras" in sys.modules:
        current = sys.modules["keras"].backend.backend()
    name = backend or current or os.environ.get("KERAS_BACKEND") or _DEFAULT_BACKEND
    if name not in _BACKENDS:
        raise UsageError(f"KERAS_BACKEND is {name}.\nUnset it, or pass --backend jax.")
    require(f"shardwright {command}", [name, "keras", "matplotlib"])
    if current not in (None, name):
        raise UsageError(
            f"This needs Keras on {name}, and it is already running on {current}.\n"
            "Run the command in a process of its own."
        )
    os.environ["KERAS_BACKEND"] = name
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if name == "tensorflow":
        import_tensorflow(f"shardwright {command}")
    elif "tensorflow" not in sys.modules:
        sys.meta_path.insert(0, _BLOCKER)
    try:
        yield
    finally:
        _unblock_tensorflow()


def running_for(command: str, options: DeviceOptions) -> contextlib.AbstractContextManager[None]:
    """Calls `running` with the backend that the options ask for; `--tpu` implies TensorFlow."""
    return running(command, "tensorflow" if options.tpu else options.backend)


def _unblock_tensorflow() -> None:
    if _BLOCKER in sys.meta_path:
        sys.meta_path.remove(_BLOCKER)


def import_tensorflow(needed_by: str) -> Any:
    """Imports TensorFlow quietly and returns it, or raises an error that says what to install."""
    require(needed_by, ["tensorflow"])
    if "tensorflow" in sys.modules:
        return sys.modules["tensorflow"]
    is_beside_jax = _BLOCKER in sys.meta_path
    _unblock_tensorflow()
    with native_logs_muted():
        tensorflow = importlib.import_module("tensorflow")
        if is_beside_jax:
            # TensorFlow would take all of a GPU's memory if it saw one.
            tensorflow.config.set_visible_devices([], "GPU")
    return tensorflow


def import_keras_hub(needed_by: str) -> Any:
    """Imports keras-hub and returns it, after TensorFlow if this version may need that."""
    require(needed_by, ["keras_hub"])
    version = importlib.metadata.version("keras-hub")
    major, minor = map(int, re.findall(r"\d+", version)[:2])
    if (major, minor) < _KERAS_HUB_WITHOUT_TENSORFLOW:
        import_tensorflow(f"keras-hub {version}")
    import keras_hub

    return keras_hub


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
