"""Runs Keras on TensorFlow, with TPUStrategy for `--tpu` and MirroredStrategy for local devices."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.training.data import tf_data
from beam_pipeline.training.data.read_errors import explaining_read_errors
from beam_pipeline.training.data.reader import Reader
from beam_pipeline.training.devices.base import DeviceError, Devices, Learner, Stepper, StepTotals


@dataclass
class _StrategyDevices(Devices):
    """The devices of a TensorFlow strategy.

    One process drives them all, so there is one host.
    """

    strategy: Any = None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Enters the strategy's scope, and turns tf.data's errors into Shardwright's."""
        with self.strategy.scope(), explaining_read_errors():
            yield

    def compiled(self, model: keras.Model) -> Callable[[Any], Any]:
        """Returns a function that splits a batch among the replicas and joins their outputs."""
        strategy = self.strategy

        @tf.function(autograph=False)
        def infer(inputs: Any) -> Any:
            outputs = strategy.run(lambda rows: model(rows, training=False), args=(inputs,))
            return strategy.experimental_local_results(outputs)

        def call(inputs: Any) -> Any:
            parts = np.split(inputs, self.replicas)
            per_replica = strategy.experimental_distribute_values_from_function(
                lambda replica: tf.constant(parts[replica.replica_id_in_sync_group])
            )
            return tf.nest.map_structure(_concatenate_replicas, *infer(per_replica))

        return call

    def stepper(self, learner: Learner, batches: Reader) -> Stepper:
        return _StrategyStepper(learner, tf_data.to_dataset(batches), self.strategy)


class _StrategyStepper(Stepper):
    def __init__(self, learner: Learner, batches: tf.data.Dataset, strategy: Any) -> None:
        self._learner = learner
        self._strategy = strategy
        self._batches = iter(strategy.experimental_distribute_dataset(batches))
        traced = tf.function(self._steps, autograph=False)
        self._execute = traced.get_concrete_function(self._batches, tf.TensorSpec([], tf.int32))

    def _train_step(self, batch: Any) -> dict[str, Any]:
        """Trains on one replica's batch, and returns that batch's mean loss and metrics."""
        learner = self._learner
        with tf.GradientTape() as tape:
            means = learner.measure(batch)
            # The optimizer adds the replicas' gradients up.
            replica_loss = means["loss"] / self._strategy.num_replicas_in_sync
        learner.optimizer.apply(tape.gradient(replica_loss, learner.trainable), learner.trainable)
        return means

    def _steps(self, batches: Any, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Runs `count` steps in one graph, and returns the metrics' sums and the seconds waited."""

        def one_step(done: Any, sums: Any, waited: Any) -> tuple[Any, ...]:
            """Trains on the next batch, and returns the new step count, sums and waiting time."""
            requested_at = tf.timestamp()
            with tf.control_dependencies([requested_at]):
                batch = next(batches)
            with tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True)):
                waited += tf.timestamp() - requested_at
            means = self._strategy.run(self._train_step, args=(batch,))
            # This assignment runs only while the function is traced.
            self._metric_names = list(means)
            reduced = [self._strategy.reduce("mean", mean, None) for mean in means.values()]
            return done + 1, sums + tf.stack(reduced), waited

        # The number of metrics is not known yet, so the sums start as one zero, which broadcasts.
        _, sums, waited = tf.while_loop(
            cond=lambda done, *_: done < count,
            body=one_step,
            loop_vars=(0, tf.zeros([1]), tf.zeros([], tf.float64)),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([])),
            parallel_iterations=1,
        )
        return sums, waited

    def run(self, steps: int) -> StepTotals:
        sums, waited = self._execute(self._batches, tf.constant(steps))
        sums_by_name = dict(zip(self._metric_names, sums.numpy().tolist(), strict=True))
        return StepTotals(sums_by_name, float(waited))

    def sync(self) -> None:
        """Does nothing, because TensorFlow updates the variables in place."""


def _concatenate_replicas(*parts: tf.Tensor) -> np.ndarray:
    rows = np.concatenate([part.numpy() for part in parts])
    return rows.astype(np.float32) if parts[0].dtype == tf.bfloat16 else rows


def find_devices(options: DeviceOptions) -> Devices:
    """Returns the TensorFlow devices that the options ask for, or raises `DeviceError`."""
    if options.multi_host:
        raise DeviceError("--multi_host is for JAX.\nOn TensorFlow, name the slice with --tpu.")
    if options.tpu or options.device == "tpu":
        kind = "tpu"
        strategy = _tpu_strategy(options.tpu or "local")
    else:
        kind, names = _local_devices(options)
        if len(names) > 1:
            strategy = _mirrored_strategy(*names)
        else:
            strategy = _single_device_strategy(names[0])
    return _StrategyDevices(kind, strategy.num_replicas_in_sync, strategy=strategy)


@functools.cache
def _mirrored_strategy(*names: str) -> tf.distribute.Strategy:
    """Returns the process's one strategy for these devices.

    It is cached, because a second strategy would reuse the first one's keys for its collectives.
    """
    return tf.distribute.MirroredStrategy(list(names))


def _single_device_strategy(name: str) -> tf.distribute.Strategy:
    if "CPU" in name and tf.config.list_logical_devices("GPU"):
        return tf.distribute.OneDeviceStrategy(name)
    return tf.distribute.get_strategy()


def _tpu_strategy(name: str) -> tf.distribute.Strategy:
    """Initializes the named TPU and returns its strategy, or raises `DeviceError`."""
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
            "--tpu local after installing requirements/tpu-strategy.txt."
        ) from None


def _local_devices(options: DeviceOptions) -> tuple[str, list[str]]:
    """Returns the kind and the names of the local devices to use."""
    count = options.cpu_devices
    if count:
        # This fails in a process that has already used TensorFlow. The check below reports that.
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration()] * count,
            )
    if count:
        kinds = ["cpu"]
    elif options.device == "auto":
        kinds = ["gpu", "cpu"]
    else:
        kinds = [options.device]
    for kind in kinds:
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
