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

# Matches the class and the message of one of our errors, in a traceback that TensorFlow quotes.
_RAISED_IN_PYTHON = re.compile(r"\nbeam_pipeline\.errors\.(\w+): (.+?)\n\n", re.DOTALL)


@contextlib.contextmanager
def connect(options: DeviceOptions, quiet: bool = False) -> Iterator[Devices]:
    """Yields the devices that the options ask for, with their scope and precision in effect.

    Errors that tf.data raises in the block are turned into Shardwright's. With `quiet`, the line
    that names the devices is logged only at the debug level.
    """
    if keras.backend.backend() == "jax":
        from beam_pipeline.training.devices.on_jax import find_devices
    else:
        from beam_pipeline.training.devices.on_tensorflow import find_devices

    devices = find_devices(options)
    if options.precision == "auto":
        use_bfloat16 = devices.kind == "tpu"
    else:
        use_bfloat16 = options.precision == "bfloat16"
    _log.log(
        logging.DEBUG if quiet else logging.INFO,
        "Running on %d %s device%s%s with %s, in %s; a batch is %d images.",
        devices.replicas,
        devices.kind.upper(),
        "s" if devices.replicas > 1 else "",
        f" of {devices.hosts} hosts" if devices.hosts > 1 else "",
        keras.backend.backend(),
        "bfloat16" if use_bfloat16 else "float32",
        options.batch_size * devices.replicas,
    )
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if use_bfloat16 else "float32")
    try:
        with devices.scope(), explaining_read_errors():
            yield devices
    finally:
        keras.config.set_dtype_policy(previous_policy)


@contextlib.contextmanager
def explaining_read_errors() -> Iterator[None]:
    """Turns the errors that tf.data raises while it reads into Shardwright's own errors."""
    try:
        yield
    except (tf.errors.InvalidArgumentError, tf.errors.UnknownError) as error:
        match = re.search(r"assertion failed: \[(.*) was replaced while ", error.message)
        if match:
            raise published.replaced_error(match[1]) from None
        match = _RAISED_IN_PYTHON.search(error.message)
        if match:
            error_class = getattr(errors, match[1])
            raise error_class(match[2].strip()) from None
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
    """Returns the first line of a TensorFlow error, without the names of the node and the op."""
    after_node_name = error.message.rpartition("}} ")[2]
    lines = after_node_name.partition("[Op:")[0].strip().splitlines()
    return lines[0] if lines else type(error).__name__
