"""Keras on TensorFlow: TPUStrategy for `--tpu`, and MirroredStrategy for local devices."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.training.devices.base import DeviceError, Devices


@dataclass
class _StrategyDevices(Devices):
    """One process drives all replicas, so it counts as one host."""

    strategy: Any = None

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.scope()

    def compiled(self, model: keras.Model) -> Callable[[Any], Any]:
        strategy = self.strategy

        @tf.function(autograph=False)
        def infer(inputs: Any) -> Any:
            outputs = strategy.run(lambda rows: model(rows, training=False), args=(inputs,))
            return strategy.experimental_local_results(outputs)

        def call(inputs: Any) -> Any:
            parts = np.split(inputs, self.replicas)
            spread = strategy.experimental_distribute_values_from_function(
                lambda replica: tf.constant(parts[replica.replica_id_in_sync_group])
            )
            return tf.nest.map_structure(_joined, *infer(spread))

        return call

    def compile_for_training(self, model: keras.Model, steps_at_once: int, **settings: Any) -> None:
        super().compile_for_training(model, steps_at_once, **settings)
        if steps_at_once == 1 or self.replicas == 1:
            return

        # Keras's own loop over several steps fails on a distributed iterator.
        @tf.function
        def steps(iterator: Any) -> None:
            for _ in tf.range(steps_at_once):
                self.strategy.run(model.train_step, args=(next(iterator),))

        def execution(iterator: Any) -> dict[str, Any]:
            steps(iterator)
            return model.get_metrics_result()

        model.train_function = execution


def _joined(*parts: tf.Tensor) -> np.ndarray:
    rows = np.concatenate([part.numpy() for part in parts])
    return rows.astype(np.float32) if parts[0].dtype == tf.bfloat16 else rows


def find(options: DeviceOptions) -> Devices:
    if options.multi_host:
        raise DeviceError("--multi_host is for JAX.\nOn TensorFlow, name the slice with --tpu.")
    if options.tpu or options.device == "tpu":
        kind, strategy = "tpu", _tpu_strategy(options.tpu or "local")
    else:
        kind, names = _local_devices(options)
        strategy = _mirrored(*names) if names[1:] else _single(names[0])
    return _StrategyDevices(kind, strategy.num_replicas_in_sync, strategy=strategy)


@functools.cache
def _mirrored(*names: str) -> tf.distribute.Strategy:
    """A second strategy in one process would reuse the first one's keys for its collectives."""
    return tf.distribute.MirroredStrategy(list(names))


def _single(name: str) -> tf.distribute.Strategy:
    if "CPU" in name and tf.config.list_logical_devices("GPU"):
        return tf.distribute.OneDeviceStrategy(name)
    return tf.distribute.get_strategy()


def _tpu_strategy(name: str) -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (ValueError, RuntimeError, ImportError, OSError, tf.errors.OpError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(
            f"TensorFlow cannot use the TPU {name!r}: {cause}\n"
            "Check its name and that it is running. On a TPU VM, use --device tpu with JAX, or "
            "--tpu local with tensorflow-tpu installed."
        ) from None


def _local_devices(options: DeviceOptions) -> tuple[str, list[str]]:
    if count := options.cpu_devices:
        # Too late in a process that has used TensorFlow; the count below says so.
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration()] * count,
            )
    wanted = "cpu" if count else options.device
    for kind in ("gpu", "cpu") if wanted == "auto" else (wanted,):
        names = [device.name for device in tf.config.list_logical_devices(kind.upper())]
        if len(names) >= (count or 1):
            return kind, names[:count]
    if count:
        raise DeviceError(
            "TensorFlow has already started with fewer CPU devices.\n"
            "Run the command in a process of its own."
        )
    raise DeviceError(
        'TensorFlow finds no GPU.\nRun: pip install "tensorflow[and-cuda]". '
        "To run on the CPU instead, leave out --device."
    )
