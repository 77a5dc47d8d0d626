"""Implements `shardwright train classifier`."""

import logging
from collections import Counter
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from beam_pipeline.config.training import ClassifierOptions
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.training.devices.base import infer_batches
from beam_pipeline.training.loop.epochs import Validate
from beam_pipeline.training.loop.fit import fit
from beam_pipeline.training.loop.run import TrainingRun, start
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.backbones import batch_normalizations, load_backbone, pooled
from beam_pipeline.training.models.classifier.metrics import ClassificationMetrics

_log = logging.getLogger(__name__)
_Run = TrainingRun[ClassifierOptions]

# The default learning rates: for a whole network from random weights, for a head on frozen
# features, and for a pretrained backbone that is trained further.
_RATE_FROM_SCRATCH = 2e-3
_RATE_FOR_HEAD = 1e-2
_RATE_FOR_FINE_TUNING = 2e-4
_SMALL_NETWORK_WIDTHS = (24, 48, 96, 128, 192)


def train(options: ClassifierOptions) -> dict[str, Any]:
    """Trains a classifier on images or features, writes its folder, and returns its metrics."""
    with start(options, "classifier") as run:
        _check_labels(run)
        channels = 3 if options.backbone else run.stats.channels
        card = run.card(channels=channels, features=run.stats.feature_map)
        if card.features:
            _check_flags_suit_features(options)
            batches = run.training_data(as_supervised=True, augment=())
            inputs = keras.Input(card.features.shape, dtype=card.features.dtype, name="features")
            features = pooled(inputs)
            learning_rate = _RATE_FOR_HEAD
        else:
            batches = run.training_data(as_supervised=True, channels=channels)
            inputs = keras.Input((card.height, card.width, channels), dtype="uint8", name="image")
            features, learning_rate = _build_features(run, inputs)
        features = layers.Dropout(options.dropout)(features)
        # A head that starts from zeros sends no random gradients back into pretrained weights.
        head = layers.Dense(
            len(card.classes), kernel_initializer="zeros", dtype="float32", name="logits"
        )
        logits = head(features)
        activation = "sigmoid" if card.multi_label else "softmax"
        probabilities = layers.Activation(activation, dtype="float32", name="probabilities")(logits)
        model = keras.Model(inputs, logits)
        if options.class_weights:
            batches = _with_class_weights(batches, run)
        objective = _multi_label_objective if card.multi_label else _single_label_objective
        return fit(
            run,
            model,
            card,
            batches,
            objective,
            _validator(run, model, card),
            learning_rate=learning_rate,
            judged_by="accuracy",
            saved=keras.Model(inputs, probabilities, name="classifier"),
        )


def _check_flags_suit_features(options: ClassifierOptions) -> None:
    for name in ("augment", "backbone", "fine_tune", "image_size"):
        if name in options.model_fields_set and getattr(options, name):
            raise UsageError(
                f"{options.data} holds features, and --{name} is for images.\nLeave it out."
            )


def _check_labels(run: _Run) -> None:
    """Raises `DataError` if there are no training labels, or only one class to choose from.

    It logs a warning for each split that has images without a label.
    """
    stats = run.stats
    data = run.options.data
    counts = _class_counts(run)
    if not counts.any():
        other_kind = "detector" if stats.max_objects else "vae"
        raise DataError(
            f"The training images of {data} have no labels.\n"
            f"Convert class folders or a table of labels, or use `shardwright train {other_kind}`."
        )
    if len(stats.classes) < 2 and not stats.multi_label:
        raise DataError(
            f"{data} has one class, {stats.classes[0]!r}, so there is nothing to tell apart.\n"
            "Convert the folder that holds the class folders."
        )
    for name in filter(None, [*run.train_splits, run.validation_split]):
        split = stats.splits[name]
        if split.unlabelled:
            treatment = (
                "count as having none of the classes" if stats.multi_label else "are left out"
            )
            _log.warning(
                "%d images of %s have no label, and %s.", split.unlabelled, name, treatment
            )


def _class_counts(run: _Run) -> np.ndarray:
    """Returns the number of training images of each class."""
    counts: Counter[str] = Counter()
    for name in run.train_splits:
        counts.update(run.stats.splits[name].class_counts)
    return np.array([counts[name] for name in run.stats.classes])


def _build_features(run: _Run, images: Any) -> tuple[Any, float]:
    """Returns a feature vector for each image, and the learning rate that suits its network."""
    if not run.options.backbone:
        return _small_network(images), _RATE_FROM_SCRATCH
    backbone = load_backbone(run.options, run.size, run.checkpoint.begun_in)
    if not backbone.pretrained:
        return pooled(backbone(images)), _RATE_FROM_SCRATCH
    backbone.model.trainable = run.options.fine_tune
    if not run.options.fine_tune:
        return pooled(backbone(images)), _RATE_FOR_HEAD
    # These layers stay frozen. A short run's batches would move their statistics away from those
    # that the weights were trained with.
    for layer in batch_normalizations(backbone.model):
        layer.trainable = False
    # Adam's steps do not depend on scale, so larger inputs let the new head learn at its own
    # rate while the backbone moves slowly.
    boost = layers.Rescaling(_RATE_FOR_HEAD / _RATE_FOR_FINE_TUNING)
    return boost(pooled(backbone(images))), _RATE_FOR_FINE_TUNING


def _small_network(images: Any) -> Any:
    """Returns the pooled features of a small convolutional network that it builds on `images`."""
    maps = layers.Rescaling(1 / 127.5, -1)(images)
    for width in _SMALL_NETWORK_WIDTHS:
        maps = layers.Conv2D(width, 3, strides=2, padding="same", use_bias=False)(maps)
        # Unlike batch normalization, group normalization is right from the first step, and on any
        # number of devices.
        maps = layers.ReLU()(layers.GroupNormalization(groups=4)(maps))
    return pooled(maps)


def _single_label_objective(logits: Any, labels: Any, weights: Any = 1.0) -> dict[str, Any]:
    losses = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    is_correct = ops.equal(ops.argmax(logits, axis=1), labels)
    return {"loss": losses * weights, "accuracy": ops.cast(is_correct, "float32")}


def _multi_label_objective(logits: Any, labels: Any, weights: Any = 1.0) -> dict[str, Any]:
    losses = ops.binary_crossentropy(ops.cast(labels, "float32"), logits, from_logits=True)
    is_correct = ops.equal(logits > 0, labels > 0)
    return {"loss": ops.mean(losses, axis=1) * weights, "accuracy": ops.cast(is_correct, "float32")}


def _with_class_weights(batches: tf.data.Dataset, run: _Run) -> tf.data.Dataset:
    """Returns the batches with a weight for each image, so that all classes count equally.

    An image with several labels gets the mean of their weights. The weights in `stats.json` are not
    used, because they also count a fold that is held out.
    """
    counts = _class_counts(run)
    weights = tf.constant(counts[counts > 0].mean() / np.maximum(counts, 1), tf.float32)

    def weigh(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, ...]:
        if not run.stats.multi_label:
            return images, labels, tf.gather(weights, labels)
        flags = tf.cast(labels, tf.float32)
        total_weight = tf.reduce_sum(flags * weights, axis=1)
        label_count = tf.reduce_sum(flags, axis=1)
        return images, labels, tf.where(label_count > 0, total_weight / label_count, 1.0)

    return batches.map(weigh)


def _validator(run: _Run, model: keras.Model, card: ModelCard) -> Validate:
    """Returns a function that scores the model on the validation split, over all hosts."""
    batches = run.validation_data(fields=[card.input_field, "label"], **card.load_arguments())
    compiled = run.devices.compiled(model)

    def validate() -> dict[str, Any]:
        metrics = ClassificationMetrics(len(run.stats.classes), run.stats.multi_label)
        for batch, logits in infer_batches(compiled, batches, card.input_field):
            metrics.add(batch["label"], logits)
        return metrics.merged(run.devices.gather([metrics.state()])).scores()

    return validate
