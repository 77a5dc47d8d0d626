"""`shardwright train classifier`, and its predictions."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from beam_pipeline.config.training import ClassifierOptions, PredictOptions
from beam_pipeline.errors import DataError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training.devices.base import Batch, answers
from beam_pipeline.training.loop.fit import Validate, fit
from beam_pipeline.training.loop.run import TrainingRun, start
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.backbones import load_backbone, pooled
from beam_pipeline.training.models.metrics import ClassificationMetrics
from beam_pipeline.training.models.predictions import write_predictions

_log = logging.getLogger(__name__)
_Run = TrainingRun[ClassifierOptions]

_RATE_FROM_SCRATCH, _RATE_OF_HEAD, _RATE_OF_FINE_TUNING = 2e-3, 1e-2, 2e-4
_SMALL_NETWORK_WIDTHS = (24, 48, 96, 128, 192)


def train(options: ClassifierOptions) -> dict[str, Any]:
    with start(options, "classifier") as run:
        run = _with_labelled_splits(run)
        card = run.card(channels=3 if options.backbone else run.stats.channels)
        batches = run.training_data(as_supervised=True, channels=card.channels)
        images = keras.Input((card.height, card.width, card.channels), dtype="uint8", name="image")
        features, learning_rate = _features(run, images)
        features = layers.Dropout(options.dropout)(features)
        # From zeros, the head sends no noise back into pretrained weights.
        head = layers.Dense(
            len(card.classes), kernel_initializer="zeros", dtype="float32", name="logits"
        )
        logits = head(features)
        activation = "sigmoid" if card.multi_label else "softmax"
        probabilities = layers.Activation(activation, dtype="float32", name="probabilities")(logits)
        model = keras.Model(images, logits)
        return fit(
            run,
            model,
            card,
            _weighted(batches, run) if options.class_weights else batches,
            batches.steps_per_epoch,
            _validator(run, model, card.channels),
            learning_rate=learning_rate,
            saved=keras.Model(images, probabilities, name="classifier"),
            **_objective(card.multi_label),
        )


def _with_labelled_splits(run: _Run) -> _Run:
    stats, data = run.stats, run.options.data
    counts = _class_counts(run)
    if not counts.any():
        other = "detector" if stats.max_objects else "vae"
        raise DataError(
            f"The training images of {data} have no labels.\n"
            f"Convert class folders or a table of labels, or use `shardwright train {other}`."
        )
    if len(stats.classes) < 2 and not stats.multi_label:
        raise DataError(
            f"{data} has one class, {stats.classes[0]!r}, so there is nothing to tell apart.\n"
            "Convert the folder that holds the class folders."
        )
    for name in filter(None, [*run.train_splits, run.validation_split]):
        split = stats.splits[name]
        if split.unlabelled == split.count and name == run.validation_split:
            _log.warning("%s has no labels, so the final scores are for the training images.", name)
            return dataclasses.replace(run, validation_split=None)
        if split.unlabelled:
            fate = "count as having none of the classes" if stats.multi_label else "are left out"
            _log.warning("%d images of %s have no label, and %s.", split.unlabelled, name, fate)
    return run


def _class_counts(run: _Run) -> np.ndarray:
    counts: Counter[str] = Counter()
    for name in run.train_splits:
        counts.update(run.stats.splits[name].class_counts)
    return np.array([counts[name] for name in run.stats.classes])


def _features(run: _Run, images: Any) -> tuple[Any, float]:
    """A vector for each image, and the learning rate that suits how it is made."""
    if not run.options.backbone:
        return _small_network(images), _RATE_FROM_SCRATCH
    backbone = load_backbone(run.options, run.size)
    if not backbone.pretrained:
        return pooled(backbone(images)), _RATE_FROM_SCRATCH
    backbone.model.trainable = run.options.fine_tune
    if not run.options.fine_tune:
        return pooled(backbone(images)), _RATE_OF_HEAD
    _freeze_batch_statistics(backbone.model)
    # Adam's steps do not depend on scale, so larger inputs let the new head learn at its own
    # rate while the backbone moves slowly.
    boost = layers.Rescaling(_RATE_OF_HEAD / _RATE_OF_FINE_TUNING)
    return boost(pooled(backbone(images))), _RATE_OF_FINE_TUNING


def _freeze_batch_statistics(model: keras.Model) -> None:
    """A short run's batches would move them away from what the weights were trained with."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
        elif isinstance(layer, keras.Model):
            _freeze_batch_statistics(layer)


def _small_network(images: Any) -> Any:
    maps = layers.Rescaling(1 / 127.5, -1)(images)
    for width in _SMALL_NETWORK_WIDTHS:
        maps = layers.Conv2D(width, 3, strides=2, padding="same", use_bias=False)(maps)
        # Unlike batch statistics, these are right from the first step, and on any device count.
        maps = layers.ReLU()(layers.GroupNormalization(groups=4)(maps))
    return pooled(maps)


def _objective(multi_label: bool) -> dict[str, Any]:
    if multi_label:
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        return {"loss": loss, "metrics": [keras.metrics.BinaryAccuracy("accuracy", threshold=0)]}
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return {"loss": loss, "metrics": [keras.metrics.SparseCategoricalAccuracy("accuracy")]}


def _weighted(batches: tf.data.Dataset, run: _Run) -> tf.data.Dataset:
    """Not the weights in stats.json, which count a fold that is held out."""
    counts = _class_counts(run)
    weights = tf.constant(counts[counts > 0].mean() / np.maximum(counts, 1), tf.float32)

    def weigh(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, ...]:
        if not run.stats.multi_label:
            return images, labels, tf.gather(weights, labels)
        held = tf.cast(labels, tf.float32)
        total, number = tf.reduce_sum(held * weights, axis=1), tf.reduce_sum(held, axis=1)
        return images, labels, tf.where(number > 0, total / number, 1.0)

    return batches.map(weigh)


def _validator(run: _Run, model: keras.Model, channels: int) -> Validate:
    batches = run.validation_data(fields=["image", "label"], channels=channels)
    compiled = run.devices.compiled(model)

    def validate() -> dict[str, Any]:
        metrics = ClassificationMetrics(len(run.stats.classes), run.stats.multi_label)
        for batch, logits in answers(compiled, batches):
            metrics.add(batch["label"], logits)
        return metrics.merged(run.devices.gather([metrics.state()])).scores()

    return validate


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    names = card.classes
    if options.label_format == "index":
        names = [str(index + card.label_offset) for index in range(len(names))]
    separator = ";" if any(" " in name for name in names) else " "
    least = 0.5 if options.min_score is None else options.min_score

    def cells(_: Batch, probabilities: np.ndarray) -> Iterator[list[str]]:
        for row in probabilities:
            chosen = np.flatnonzero(row >= least) if card.multi_label else [row.argmax()]
            label = separator.join(names[index] for index in chosen)
            yield [label, *(f"{score:.6g}" for score in row if options.scores)]

    score_columns = [f"score_{name}" for name in names if options.scores]
    write_predictions(options, card, progress, ["label", *score_columns], cells)
