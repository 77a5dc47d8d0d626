"""Finds the devices that the options ask for."""

import contextlib
import logging
from collections.abc import Iterator

import keras

from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.training.devices.base import Devices

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def connect(options: DeviceOptions, quiet: bool = False) -> Iterator[Devices]:
    """Yields the devices that the options ask for, with their scope and precision in effect.

    With `quiet`, the line that names the devices is logged only at the debug level.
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
        with devices.scope():
            yield devices
    finally:
        keras.config.set_dtype_policy(previous_policy)
