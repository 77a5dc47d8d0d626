"""What a backend's devices must do."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from beam_pipeline.errors import ShardwrightError

Batch = dict[str, np.ndarray]


class DeviceError(ShardwrightError):
    """A device that was asked for is not there."""


@dataclass
class Devices(abc.ABC):
    """`replicas` counts the devices of all hosts. A host is a process that reads data."""

    kind: str
    replicas: int
    host: int = 0
    hosts: int = 1

    @property
    def is_chief(self) -> bool:
        """Whether this is the one host that writes files."""
        return self.host == 0

    def reading(self, batch_per_device: int) -> dict[str, Any]:
        """The arguments of `load` that give this host its part of every batch."""
        batch_size = batch_per_device * self.replicas // self.hosts
        return {"batch_size": batch_size, "host": self.host, "hosts": self.hosts}

    @abc.abstractmethod
    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Models that are made in it live on every device."""

    @abc.abstractmethod
    def compiled(self, model: keras.Model) -> Callable[[Any], Any]:
        """Inference on all devices, from this host's batch to its outputs, as numpy arrays.

        It is compiled once, and follows the model's weights as they change.
        """

    def compile_for_training(self, model: keras.Model, steps_at_once: int, **settings: Any) -> None:
        model.compile(steps_per_execution=steps_at_once, **settings)

    def gather(self, values: list[Any]) -> list[Any]:
        """The lists of all hosts, joined in order. Every host must call it. Values fit JSON."""
        return values


def answers(
    function: Callable[[Any], Any], dataset: tf.data.Dataset, field: str = "image"
) -> Iterator[tuple[Batch, Any]]:
    """Each evaluation batch and a compiled model's outputs for it, without the padding rows."""
    for batch in dataset.as_numpy_iterator():
        outputs = function(batch[field])
        rows = batch.pop("valid")
        yield keras.tree.map_structure(lambda array, rows=rows: array[rows], (batch, outputs))
