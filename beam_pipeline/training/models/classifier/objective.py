"""Computes a classifier's training loss and accuracy, for plain or mixed labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops


@dataclass(frozen=True, eq=False)
class Objective:
    """A function from a batch's logits and the batch to each row's "loss" and "accuracy".

    After `mixup` or `cutmix`, a label is a row of class shares, and a prediction is right by the
    share that agrees with it. Smoothing and class weights change only the loss.
    """

    multi_label: bool
    label_smoothing: float = 0.0
    class_weights: np.ndarray | None = None

    def __call__(self, logits: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """Returns each row's loss and accuracy."""
        labels = batch["label"]
        if len(labels.shape) == 1:
            shares = ops.one_hot(labels, logits.shape[-1], dtype="float32")
        else:
            shares = ops.cast(labels, "float32")
        if self.multi_label:
            return self._with_several_labels(logits, shares)
        return self._with_one_label(logits, shares)

    def _weighted(self, shares: Any) -> Any:
        if self.class_weights is None:
            return shares
        return shares * self.class_weights.astype("float32")

    def _with_one_label(self, logits: Any, shares: Any) -> dict[str, Any]:
        """Gives a mixed row the losses of its two labels, each by its share and its weight."""
        targets = self._weighted(shares)
        # The smoothed part keeps the row's weight. With the weights of the classes that it goes
        # to, every image would pull towards the rarest class.
        spread = ops.mean(targets, axis=1, keepdims=True)
        targets += self.label_smoothing * (spread - targets)
        predictions = ops.one_hot(ops.argmax(logits, axis=1), logits.shape[-1], dtype="float32")
        return {
            "loss": -ops.sum(targets * ops.log_softmax(logits), axis=1),
            "accuracy": ops.sum(shares * predictions, axis=1),
        }

    def _with_several_labels(self, logits: Any, shares: Any) -> dict[str, Any]:
        """Treats each class as a choice of two. A row has the mean weight of its labels, or 1."""
        targets = shares + self.label_smoothing * (0.5 - shares)
        losses = ops.mean(ops.binary_crossentropy(targets, logits, from_logits=True), axis=1)
        total_share = ops.sum(shares, axis=1)
        total_weight = ops.sum(self._weighted(shares), axis=1)
        weights = ops.where(total_share > 0, total_weight / total_share, 1.0)
        return {"loss": losses * weights, "accuracy": ops.where(logits > 0, shares, 1 - shares)}
