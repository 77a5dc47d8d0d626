"""Copies the numeric fields of a batch to the devices of JAX or PyTorch.

Each framework is imported only when it is asked for.
"""

from typing import Any, Protocol

import numpy as np

from beam_pipeline.errors import UsageError
from beam_pipeline.reading.feed import Feed


class Transfer(Protocol):
    """A way to put arrays on devices."""

    def send(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Returns the arrays on the devices. It runs on a thread, ahead of their use."""

    def hand_over(self, sent: dict[str, Any]) -> None:
        """Prepares the result of `send` for use on the calling thread."""


class JaxTransfer:
    """Makes each host's rows a part of global JAX arrays.

    Raises a `UsageError` if the sharding does not give this process exactly one host's rows.
    """

    def __init__(self, feed: Feed, sharding: Any) -> None:
        import jax

        if sharding is None:
            # In this order, the global batch has the rows of host 0 first.
            devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
            mesh = jax.sharding.Mesh(np.array(devices), ("batch",))
            sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
            _check_hosts(feed, jax.process_count())
        elif not isinstance(sharding, jax.sharding.Sharding):
            raise UsageError(f"sharding must be a jax.sharding.Sharding, not {sharding!r}.")
        self._jax = jax
        self._sharding = sharding
        # A sharding over this process's own devices gets this host's rows alone.
        self._hosts = 1 if sharding.is_fully_addressable else feed.hosts
        if not sharding.is_fully_addressable:
            _check_hosts(feed, self._groups_of_processes())
        self._batch_size = feed.batch_size
        self._check_rows(feed.batch_size)

    def _sharding_for(self, axes: int) -> Any:
        """Returns the sharding without the axes that a field with fewer of them lacks."""
        sharding = self._sharding
        if not isinstance(sharding, self._jax.sharding.NamedSharding):
            return sharding
        spec = self._jax.sharding.PartitionSpec(*sharding.spec[:axes])
        return self._jax.sharding.NamedSharding(
            sharding.mesh, spec, memory_kind=sharding.memory_kind
        )

    def _row_parts(self) -> tuple[int, int]:
        """Returns into how many parts the global batch is cut, and how many this process holds."""
        sharding = self._sharding_for(1)
        row_ranges = sharding.devices_indices_map((sharding.num_devices,))
        starts = {device: index[0].start for device, index in row_ranges.items()}
        own_starts = {starts[device] for device in sharding.addressable_devices}
        return len(set(starts.values())), len(own_starts)

    def _groups_of_processes(self) -> int:
        """Returns the number of hosts. Processes that hold the same rows count as one."""
        parts, own_parts = self._row_parts()
        return parts // own_parts

    def _check_rows(self, rows: int) -> None:
        _, own_parts = self._row_parts()
        is_short = rows < self._batch_size
        if is_short and (self._hosts > 1 or rows % own_parts):
            raise UsageError(
                f"The last batch has {rows} rows, which the devices cannot share.\n"
                "Pass pad=True, and leave out the rows whose `valid` is false."
            )
        if rows % own_parts:
            raise UsageError(
                f"A batch of {rows} rows cannot be divided among this host's {own_parts} devices.\n"
                f"Choose a batch_size that is a multiple of {own_parts}."
            )

    def send(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Returns a global array for each field."""
        sent = {}
        for name, values in arrays.items():
            if len(values) != self._batch_size:
                self._check_rows(len(values))
            self._check_integers_fit(name, values)
            global_shape = (len(values) * self._hosts, *values.shape[1:])
            sharding = self._sharding_for(values.ndim)
            sent[name] = self._jax.make_array_from_process_local_data(
                sharding, values, global_shape
            )
        return sent

    def _check_integers_fit(self, name: str, values: np.ndarray) -> None:
        """Raises `UsageError` where JAX would silently cut 64-bit integers down to 32 bits."""
        dtype = self._jax.dtypes.canonicalize_dtype(values.dtype)
        if dtype.kind in "iu" and dtype != values.dtype and (values.astype(dtype) != values).any():
            raise UsageError(
                f"The values of {name!r} do not fit in JAX's {dtype}.\n"
                "Leave that field out of `fields`, or set JAX_ENABLE_X64=1."
            )

    def hand_over(self, sent: dict[str, Any]) -> None:
        """Does nothing, because JAX orders its own work."""


def _check_hosts(feed: Feed, hosts: int) -> None:
    """Raises `UsageError` unless the feed gives this process its own part of `hosts` parts."""
    import jax

    is_one_for_each_process = hosts == jax.process_count()
    is_other_host = is_one_for_each_process and feed.host != jax.process_index()
    if feed.hosts == hosts and not is_other_host:
        return
    advice = f"Pass hosts={hosts}, and the same host in all processes that hold the same rows."
    if is_one_for_each_process:
        advice = "Pass host=jax.process_index() and hosts=jax.process_count()."
    if jax.process_count() == 1:
        advice += " For several hosts, call jax.distributed.initialize() first."
    raise UsageError(
        f"These batches are for host {feed.host} of {feed.hosts}, but this is JAX's process "
        f"{jax.process_index()} of {jax.process_count()}.\n{advice}"
    )


class TorchTransfer:
    """Makes PyTorch tensors on one device.

    For CUDA, the copy goes through pinned memory on a stream of its own, so that it overlaps the
    training step.
    """

    def __init__(self, device: Any) -> None:
        import torch

        self._torch = torch
        # This fails at once for a device that is not there. It also resolves "cuda" to the calling
        # thread's current device, which another thread would not know.
        self._device = torch.empty(0, device=device).device
        self._stream = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)

    def send(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Returns a tensor for each field, once the copies are complete.

        A field that holds an array for each row becomes a list of tensors.
        """
        if self._stream is None:
            return {name: self._copy(values) for name, values in arrays.items()}
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            tensors = {name: self._copy(values) for name, values in arrays.items()}
        self._stream.synchronize()
        return tensors

    def _copy(self, values: np.ndarray) -> Any:
        if values.dtype.hasobject:
            return [self._copy(row) for row in values]
        # PyTorch's losses take classes as int64.
        if values.dtype == np.int32:
            values = values.astype(np.int64)
        tensor = self._torch.from_numpy(values)
        if self._stream is None:
            return tensor.to(self._device)
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def hand_over(self, sent: dict[str, Any]) -> None:
        """Keeps CUDA from reusing the tensors' memory while the caller's stream still reads it."""
        if self._stream is None:
            return
        stream = self._torch.cuda.current_stream(self._device)
        for field in sent.values():
            tensors = field if isinstance(field, list) else [field]
            for tensor in tensors:
                tensor.record_stream(stream)
