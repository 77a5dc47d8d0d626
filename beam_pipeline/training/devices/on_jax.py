"""Runs Keras on JAX, with data parallelism over every device of every host."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.training import backend
from beam_pipeline.training.data.reader import Reader
from beam_pipeline.training.devices.base import DeviceError, Devices, Learner, Stepper, StepTotals

_FIX_BY_DEVICE = {
    "tpu": 'On a TPU VM, run: pip install "jax[tpu]". To run here instead, leave out --device.',
    "gpu": 'Run: pip install "jax[cuda12]". To run on the CPU instead, leave out --device.',
}


@dataclass
class _JaxDevices(Devices):
    distribution: Any = None

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.distribution.scope()

    def compiled(self, model: keras.Model) -> Callable[[Any], Any]:
        """Returns a jitted function from this host's batch to the model's outputs for it."""
        row_sharding = self.distribution.get_data_layout([None]).backend_layout

        def infer(trainable: Any, non_trainable: Any, inputs: Any) -> Any:
            return model.stateless_call(trainable, non_trainable, inputs, training=False)[0]

        jitted = jax.jit(infer, out_shardings=row_sharding)

        def call(inputs: Any) -> Any:
            outputs = jitted(
                [variable.value for variable in model.trainable_variables],
                [variable.value for variable in model.non_trainable_variables],
                jax.make_array_from_process_local_data(row_sharding, inputs),
            )
            return jax.tree.map(_local_rows, outputs)

        return call

    def stepper(self, learner: Learner, batches: Reader) -> Stepper:
        row_sharding = self.distribution.get_data_layout([None]).backend_layout
        return _JaxStepper(learner, batches, row_sharding)

    def gather(self, values: list[Any]) -> list[Any]:
        """Returns the lists of all hosts, concatenated in the order of the hosts."""
        if self.hosts == 1:
            return values
        text = json.dumps(values).encode()
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        # All hosts must send the same length, and JSON allows trailing spaces.
        texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
        gathered = []
        for host_text in texts:
            gathered += json.loads(host_text.tobytes())
        return gathered


class _JaxStepper(Stepper):
    """A training step that is compiled ahead of time.

    A plain `jit` would compile again whenever a variable's placement differs.
    """

    def __init__(self, learner: Learner, batches: Reader, row_sharding: Any) -> None:
        self._learner = learner
        self._batches = _on_devices(batches, row_sharding)
        replicated = jax.sharding.NamedSharding(row_sharding.mesh, jax.sharding.PartitionSpec())
        non_trainable = [variable for variable in learner.variables if not variable.trainable]
        # `_state` holds the values of these variables, in the same three groups.
        self._groups = learner.trainable, non_trainable, learner.optimizer.variables
        values = [[variable.value for variable in group] for group in self._groups]
        self._state = jax.device_put(values, replicated)
        self._batch = next(self._batches)
        step = jax.jit(self._train_step, donate_argnums=0, out_shardings=replicated)
        self._step = step.lower(self._state, self._batch).compile()

    def _train_step(self, state: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        """Returns the state after training on one batch, and the batch's mean loss and metrics."""
        trainable, non_trainable, optimizer_state = state
        trainable_variables, non_trainable_variables, _ = self._groups

        def loss_of(weights: Any) -> tuple[Any, Any]:
            """Returns the loss, and a pair of the metrics and the new non-trainable values."""
            variables = [*trainable_variables, *non_trainable_variables]
            pairs = zip(variables, [*weights, *non_trainable], strict=True)
            with keras.StatelessScope(list(pairs), collect_losses=True) as scope:
                means = self._learner.measure(batch)
            updated = list(map(scope.get_current_value, non_trainable_variables))
            return means["loss"], (means, updated)

        gradients, (means, updated) = jax.grad(loss_of, has_aux=True)(trainable)
        optimizer = self._learner.optimizer
        trainable, optimizer_state = optimizer.stateless_apply(
            optimizer_state, gradients, trainable
        )
        return [trainable, updated, optimizer_state], means

    def run(self, steps: int) -> StepTotals:
        """Trains for `steps` steps, and returns the metrics' sums and the wait for data."""
        step_means = []
        waited = 0.0
        for _ in range(steps):
            self._state, means = self._step(self._state, self._batch)
            step_means.append(means)
            requested_at = time.monotonic()
            self._batch = next(self._batches)
            seconds = time.monotonic() - requested_at
            # A slow batch costs nothing while the devices are still busy with the last step.
            if means["loss"].is_ready():
                waited += seconds
        sums = {name: sum(float(step[name]) for step in step_means) for name in means}
        return StepTotals(sums, waited)

    def sync(self) -> None:
        for group, values in zip(self._groups, self._state, strict=True):
            for variable, value in zip(group, values, strict=True):
                variable.assign(value)


def _on_devices(batches: Reader, row_sharding: Any) -> Iterator[dict[str, Any]]:
    """Returns an iterator over the batches as global arrays."""
    if batches.in_graph:
        return _streamed_by_tensorflow(batches, row_sharding)
    return batches.open().to_jax(row_sharding)


def _streamed_by_tensorflow(batches: Reader, row_sharding: Any) -> Iterator[dict[str, Any]]:
    backend.import_tensorflow(f"Reading {batches.feed.source.name}")
    from beam_pipeline.training.data import read_errors, tf_data

    with read_errors.explaining_read_errors():
        for batch in tf_data.to_dataset(batches).as_numpy_iterator():
            yield jax.make_array_from_process_local_data(row_sharding, batch)


def _local_rows(array: jax.Array) -> np.ndarray:
    """Returns this host's rows of a sharded array, in order, with bfloat16 as float32."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    rows = np.concatenate([np.asarray(shard.data) for shard in shards])
    return rows.astype(np.float32) if rows.dtype == jax.numpy.bfloat16 else rows


def find_devices(options: DeviceOptions) -> Devices:
    """Returns the JAX devices that the options ask for, or raises `DeviceError`.

    With `--multi_host`, it first connects to the other hosts.
    """
    if options.cpu_devices:
        # This fails in a process that has already used JAX. The check below reports that.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    if options.multi_host:
        if not jax.distributed.is_initialized():
            _join_hosts()
        # Hosts must draw the same first weights, even for a model that is about to be loaded.
        keras.utils.set_random_seed(0)
    devices = _list_devices("cpu" if options.cpu_devices else options.device)
    if options.cpu_devices:
        if not options.multi_host:
            devices = devices[: options.cpu_devices]
        if len(devices) < options.cpu_devices:
            raise DeviceError(
                f"JAX has already started with {len(devices)} CPU devices.\n"
                "Run the command in a process of its own."
            )
    mesh = keras.distribution.DeviceMesh((len(devices),), ["batch"], devices)
    return _JaxDevices(
        kind=devices[0].platform,
        replicas=len(devices),
        host=jax.process_index(),
        hosts=jax.process_count(),
        distribution=keras.distribution.DataParallel(mesh, auto_shard_dataset=False),
    )


def _join_hosts() -> None:
    """Connects this process to the other hosts.

    On a TPU slice, JAX finds them itself. Elsewhere, environment variables name them.
    """
    count = os.environ.get("JAX_NUM_PROCESSES")
    index = os.environ.get("JAX_PROCESS_ID")
    try:
        jax.distributed.initialize(
            num_processes=int(count) if count else None, process_id=int(index) if index else None
        )
    except (ValueError, RuntimeError) as error:
        raise DeviceError(
            f"JAX cannot join the other hosts: {error}\n"
            "Start the command on every host of the slice. Off a TPU slice, set "
            "JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        ) from None
    # JAX has installed a native handler that only takes note of SIGTERM. Python still remembers the
    # previous handler, so this puts it back.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def _list_devices(kind: str) -> list[Any]:
    """Returns JAX's devices of a kind, or raises `DeviceError` if it finds none."""
    try:
        return jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        wanted = "device" if kind == "auto" else kind.upper()
        fix = _FIX_BY_DEVICE.get(
            kind, "Check JAX_PLATFORMS, and that no other process holds the device."
        )
        raise DeviceError(f"JAX finds no {wanted}: {cause}\n{fix}") from None
