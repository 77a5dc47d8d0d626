"""Reads shards and trains on them. It needs a data set's folder, and no Beam."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tensorflow as tf

    from beam_pipeline.reading.source import Folders

__all__ = ["load"]


def load(
    folder: "Folders",
    split: str | Sequence[str] = "train",
    batch_size: int = 32,
    image_size: int | str | tuple[int, int] | None = None,
    **options: Any,
) -> "tf.data.Dataset":
    """Batches of static shape from one or more splits, each a dict of tensors.

    With `training`, the default for `train` and folds, they are shuffled and never end. Otherwise
    each record comes once, in order, and `valid` is false for the rows that fill the last batch.
    `batch_size` is for this host. `image_size` is 224, "320x240" or (width, height).
    `as_supervised` gives what Keras takes: (image, label), and a weight too when evaluating.
    `pad=False` leaves the last batch short instead, which Keras's metrics need.
    The result has `steps_per_epoch`, the same on every host; `count`, its images on all hosts;
    `classes` and `class_weights`. docs/reading.md has the other options, such as `start_step`.
    """
    from beam_pipeline.training import backend

    backend.require("load()", ["tensorflow"])
    # Only now: importing TensorFlow also imports Keras, which fixes its backend.
    from beam_pipeline.training.data import reader

    return reader.load(folder, split, batch_size, image_size, **options)
