"""The learning rate: a linear warm-up, then exponential decay."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import ops


@dataclass
class WarmUpThenDecay(keras.optimizers.schedules.LearningRateSchedule):
    peak: float
    warmup_epochs: float
    decay: float
    steps_per_epoch: int

    def __call__(self, step: Any) -> Any:
        # Counted from the end of the step, so that the first one already learns.
        epoch = (ops.cast(step, "float32") + 1) / self.steps_per_epoch
        rise = ops.minimum(1.0, epoch / self.warmup_epochs) if self.warmup_epochs else 1.0
        fall = ops.power(self.decay, ops.maximum(0.0, epoch - self.warmup_epochs))
        return self.peak * rise * fall

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))
