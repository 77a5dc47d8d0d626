"""Defines the interface that the JAX and TensorFlow devices implement."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from beam_pipeline.errors import ShardwrightError
from beam_pipeline.training.data.reader import Reader

Batch = dict[str, np.ndarray]


class DeviceError(ShardwrightError):
    """An error for a device that was asked for and is not available."""


class EvaluationBatches(Protocol):
    """Padded batches that give each image once, from a data set or from loose image files."""

    @property
    def count(self) -> int:
        """Returns the number of images, on all hosts together."""

    def __iter__(self) -> Iterator[Batch]:
        """Returns this host's batches, in which the field `valid` is false for padding."""


@dataclass(frozen=True)
class Learner:
    """A model with the objective and the optimizer that train it."""

    model: keras.Model
    # The field of a batch that the model takes.
    input_field: str
    # The model's variables, in the order in which a checkpoint stores them.
    variables: list[keras.Variable]
    # It takes the model's outputs and the batch. It returns each row's "loss", and any other
    # metrics, by name.
    objective: Callable[..., dict[str, Any]]
    optimizer: keras.optimizers.Optimizer

    @property
    def trainable(self) -> list[keras.Variable]:
        """Returns the model's variables that the optimizer updates."""
        return [variable for variable in self.variables if variable.trainable]

    @property
    def state(self) -> list[keras.Variable]:
        """Returns all that a checkpoint stores: the model's variables, then the optimizer's."""
        return [*self.variables, *self.optimizer.variables]

    def measure(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Runs the model in training mode, and returns each metric's mean over the batch.

        The "loss" includes the model's own losses, such as those of regularizers.
        """
        values = self.objective(self.model(batch[self.input_field], training=True), batch)
        means = {name: keras.ops.mean(value) for name, value in values.items()}
        return means | {"loss": sum(self.model.losses, means["loss"])}


class StepTotals(NamedTuple):
    """The totals of several training steps."""

    # Each metric's sum over the steps.
    sums: dict[str, float]
    # The seconds that the devices waited for input.
    waited: float


class Stepper(abc.ABC):
    """A compiled training step, with the iterator of batches that feeds it."""

    @abc.abstractmethod
    def run(self, steps: int) -> StepTotals:
        """Trains for a number of steps, and returns their totals."""

    @abc.abstractmethod
    def sync(self) -> None:
        """Brings the Keras variables up to date.

        After `run`, call it before reading them.
        """


@dataclass
class Devices(abc.ABC):
    """The devices that a run uses, on all of its hosts."""

    # "cpu", "gpu" or "tpu".
    kind: str
    # The number of devices on all hosts together.
    replicas: int
    # The number of this host. A host is a process that reads data.
    host: int = 0
    hosts: int = 1

    @property
    def is_chief(self) -> bool:
        """Returns whether this is the one host that writes files."""
        return self.host == 0

    def reader_arguments(self, batch_per_device: int) -> dict[str, Any]:
        """Returns the arguments of `open_reader` that give this host its part of every batch."""
        batch_size = batch_per_device * self.replicas // self.hosts
        return {"batch_size": batch_size, "host": self.host, "hosts": self.hosts}

    @abc.abstractmethod
    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which new models are replicated on every device."""

    @abc.abstractmethod
    def compiled(self, model: keras.Model) -> Callable[[Any], Any]:
        """Returns a function that runs the model's inference on all devices.

        The function takes this host's batch and returns its outputs, as numpy arrays. It is
        compiled once, and follows the model's weights as they change.
        """

    @abc.abstractmethod
    def stepper(self, learner: Learner, batches: Reader) -> Stepper:
        """Returns a `Stepper` that runs the learner's compiled training step on `batches`."""

    def gather(self, values: list[Any]) -> list[Any]:
        """Returns the lists of all hosts, concatenated in the order of the hosts.

        Every host must call it, so it also serves as a barrier. The values must be serializable as
        JSON.
        """
        return values


def infer_batches(
    function: Callable[[Any], Any], batches: EvaluationBatches, field: str = "image"
) -> Iterator[tuple[Batch, Any]]:
    """Yields each batch with a compiled model's outputs for it, both without the padding rows."""
    for batch in batches:
        outputs = function(batch[field])
        valid = batch.pop("valid")
        yield keras.tree.map_structure(lambda array, valid=valid: array[valid], (batch, outputs))
