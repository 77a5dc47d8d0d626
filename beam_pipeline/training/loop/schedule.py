"""Defines the schedule of the learning rate."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import ops


@dataclass
class WarmUpThenDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate that rises linearly to `peak`, then is multiplied by `decay` each epoch."""

    peak: float
    warmup_epochs: float
    decay: float
    steps_per_epoch: int

    def __call__(self, step: Any) -> Any:
        """Returns the learning rate for a step, counted from zero."""
        # Time is counted to the end of the step, so that the first step's rate is not zero.
        epoch = (ops.cast(step, "float32") + 1) / self.steps_per_epoch
        warmup_factor = 1.0
        if self.warmup_epochs:
            warmup_factor = ops.minimum(1.0, epoch / self.warmup_epochs)
        decay_factor = ops.power(self.decay, ops.maximum(0.0, epoch - self.warmup_epochs))
        return self.peak * warmup_factor * decay_factor

    def get_config(self) -> dict[str, Any]:
        """Returns the schedule's fields, from which Keras can rebuild it."""
        return dict(vars(self))
