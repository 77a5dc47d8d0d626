"""Finds the devices that the options ask for."""

import contextlib
import logging
import re
from collections.abc import Iterator

import keras
import tensorflow as tf

from beam_pipeline import errors
from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.dataset import published
from beam_pipeline.errors import RESTORE, DataError, StorageError
from beam_pipeline.training.devices.base import Devices

_log = logging.getLogger(__name__)

_RAISED_IN_PYTHON = re.compile(r"\nbeam_pipeline\.errors\.(\w+): (.+?)\n\n", re.DOTALL)


@contextlib.contextmanager
def connect(options: DeviceOptions, quiet: bool = False) -> Iterator[Devices]:
    """Finds the devices, and sets their scope and precision for the block."""
    if keras.backend.backend() == "jax":
        from beam_pipeline.training.devices.on_jax import find
    else:
        from beam_pipeline.training.devices.on_tensorflow import find

    devices = find(options)
    halved = options.precision == "bfloat16" or (options.precision, devices.kind) == ("auto", "tpu")
    _log.log(
        logging.DEBUG if quiet else logging.INFO,
        "Running on %d %s device%s%s with %s, in %s; a batch is %d images.",
        devices.replicas,
        devices.kind.upper(),
        "s" if devices.replicas > 1 else "",
        f" of {devices.hosts} hosts" if devices.hosts > 1 else "",
        keras.backend.backend(),
        "bfloat16" if halved else "float32",
        options.batch_size * devices.replicas,
    )
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if halved else "float32")
    try:
        with devices.scope(), explaining_read_errors():
            yield devices
    finally:
        keras.config.set_dtype_policy(before)


@contextlib.contextmanager
def explaining_read_errors() -> Iterator[None]:
    """Turns the faults that tf.data meets only once it reads into errors of ours."""
    try:
        yield
    except (tf.errors.InvalidArgumentError, tf.errors.UnknownError) as error:
        if match := re.search(r"assertion failed: \[(.*) was replaced while ", error.message):
            raise published.replaced(match[1]) from None
        if match := _RAISED_IN_PYTHON.search(error.message):
            raise getattr(errors, match[1])(match[2].strip()) from None
        raise
    except tf.errors.DataLossError as error:
        fix = f"`shardwright verify` names it. {RESTORE}"
        raise DataError(f"A shard is damaged: {_cause(error)}\n{fix}") from None
    except (tf.errors.NotFoundError, tf.errors.PermissionDeniedError) as error:
        raise StorageError(
            f"A file cannot be read: {_cause(error)}\n"
            "Check that it is there and that the devices' account may read it, then run the same "
            "command again."
        ) from None


def _cause(error: tf.errors.OpError) -> str:
    lines = error.message.rpartition("}} ")[2].partition("[Op:")[0].strip().splitlines()
    return lines[0] if lines else type(error).__name__
