"""Keras on JAX: data parallelism over every device of every host."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np
import tensorflow as tf
from jax.experimental import multihost_utils

from beam_pipeline.config.training import DeviceOptions
from beam_pipeline.training.devices.base import DeviceError, Devices, Execution, Learner, Stepper

_FIXES = {
    "tpu": 'On a TPU VM, run: pip install "jax[tpu]". To run here instead, leave out --device.',
    "gpu": 'Run: pip install "jax[cuda12]". To run on the CPU instead, leave out --device.',
}


@dataclass
class _JaxDevices(Devices):
    distribution: Any = None

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.distribution.scope()

    def compiled(self, model: keras.Model) -> Callable[[Any], Any]:
        by_row = self.distribution.get_data_layout([None]).backend_layout

        def infer(trainable: Any, fixed: Any, inputs: Any) -> Any:
            return model.stateless_call(trainable, fixed, inputs, training=False)[0]

        jitted = jax.jit(infer, out_shardings=by_row)

        def call(inputs: Any) -> Any:
            outputs = jitted(
                [variable.value for variable in model.trainable_variables],
                [variable.value for variable in model.non_trainable_variables],
                jax.make_array_from_process_local_data(by_row, inputs),
            )
            return jax.tree.map(_own_rows, outputs)

        return call

    def stepper(self, learner: Learner, batches: tf.data.Dataset) -> Stepper:
        by_row = self.distribution.get_data_layout([None]).backend_layout
        return _JaxStepper(learner, batches, by_row)

    def gather(self, values: list[Any]) -> list[Any]:
        if self.hosts == 1:
            return values
        text = json.dumps(values).encode()
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
        return [value for row in rows for value in json.loads(row.tobytes())]


class _JaxStepper(Stepper):
    """Compiled ahead of time: `jit` compiles again whenever a variable's placement differs."""

    def __init__(self, learner: Learner, batches: tf.data.Dataset, by_row: Any) -> None:
        self._learner, self._batches, self._by_row = learner, batches.as_numpy_iterator(), by_row
        everywhere = jax.sharding.NamedSharding(by_row.mesh, jax.sharding.PartitionSpec())
        fixed = [variable for variable in learner.variables if not variable.trainable]
        self._groups = learner.trainable, fixed, learner.optimizer.variables
        values = [[variable.value for variable in group] for group in self._groups]
        self._state = jax.device_put(values, everywhere)
        self._batch = self._placed(next(self._batches))
        step = jax.jit(self._train_step, donate_argnums=0, out_shardings=everywhere)
        self._step = step.lower(self._state, self._batch).compile()

    def _train_step(self, state: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        trainable, fixed, moments = state

        def loss_of(weights: Any) -> tuple[Any, Any]:
            pairs = zip([*self._groups[0], *self._groups[1]], [*weights, *fixed], strict=True)
            with keras.StatelessScope(list(pairs), collect_losses=True) as scope:
                means = self._learner.measure(*batch)
            return means["loss"], (means, list(map(scope.get_current_value, self._groups[1])))

        gradients, (means, updated) = jax.grad(loss_of, has_aux=True)(trainable)
        trainable, moments = self._learner.optimizer.stateless_apply(moments, gradients, trainable)
        return [trainable, updated, moments], means

    def _placed(self, batch: Any) -> Any:
        return [jax.make_array_from_process_local_data(self._by_row, rows) for rows in batch]

    def run(self, steps: int) -> Execution:
        measured, waited = [], 0.0
        for _ in range(steps):
            self._state, means = self._step(self._state, self._batch)
            measured.append(means)
            asked, batch = time.monotonic(), next(self._batches)
            # While the devices are still at the last step, a slow batch costs nothing.
            waited += (time.monotonic() - asked) * means["loss"].is_ready()
            self._batch = self._placed(batch)
        return Execution({n: sum(float(each[n]) for each in measured) for n in means}, waited)

    def sync(self) -> None:
        for group, values in zip(self._groups, self._state, strict=True):
            for variable, value in zip(group, values, strict=True):
                variable.assign(value)


def _own_rows(array: jax.Array) -> np.ndarray:
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    rows = np.concatenate([np.asarray(shard.data) for shard in shards])
    return rows.astype(np.float32) if rows.dtype == jax.numpy.bfloat16 else rows


def find(options: DeviceOptions) -> Devices:
    # TensorFlow only reads here. It would take all of a GPU's memory if it saw one.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
    if options.cpu_devices:
        # Too late in a process that has used JAX; the count below says so.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    if options.multi_host:
        if not jax.distributed.is_initialized():
            _join_hosts()
        # Hosts must draw the same first weights, even for a model that is about to be loaded.
        keras.utils.set_random_seed(0)
    found = _devices("cpu" if options.cpu_devices else options.device)
    if options.cpu_devices:
        found = found if options.multi_host else found[: options.cpu_devices]
        if len(found) < options.cpu_devices:
            raise DeviceError(
                f"JAX has already started with {len(found)} CPU devices.\n"
                "Run the command in a process of its own."
            )
    mesh = keras.distribution.DeviceMesh((len(found),), ["batch"], found)
    return _JaxDevices(
        found[0].platform,
        len(found),
        jax.process_index(),
        jax.process_count(),
        keras.distribution.DataParallel(mesh, auto_shard_dataset=False),
    )


def _join_hosts() -> None:
    """On a TPU slice JAX finds the other hosts itself. Elsewhere the variables name them."""
    count, index = (os.environ.get(f"JAX_{name}") for name in ("NUM_PROCESSES", "PROCESS_ID"))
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
    # JAX has put in a handler that only takes note of SIGTERM. Python still knows the former one.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def _devices(kind: str) -> list[Any]:
    try:
        return jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        wanted = "device" if kind == "auto" else kind.upper()
        fix = _FIXES.get(kind, "Check JAX_PLATFORMS, and that no other process holds the device.")
        raise DeviceError(f"JAX finds no {wanted}: {cause}\n{fix}") from None
