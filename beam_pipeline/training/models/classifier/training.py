"""Implements `shardwright train classifier`."""

import functools
import logging
from typing import Any

import keras
import numpy as np
from keras import layers

from beam_pipeline.config.training import ClassifierOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.training import splits
from beam_pipeline.training.devices.base import infer_batches
from beam_pipeline.training.loop.epochs import Validate
from beam_pipeline.training.loop.fit import fit
from beam_pipeline.training.loop.run import TrainingRun, start
from beam_pipeline.training.model_folder import ModelCard, Target
from beam_pipeline.training.models.backbones import batch_normalizations, load_backbone, pooled
from beam_pipeline.training.models.classifier import regression
from beam_pipeline.training.models.classifier.metrics import ClassificationMetrics
from beam_pipeline.training.models.classifier.objective import Objective

_log = logging.getLogger(__name__)
_Run = TrainingRun[ClassifierOptions]

# The default learning rates: for a whole network from random weights, for a head on frozen
# features, and for a pretrained backbone that is trained further.
_RATE_FROM_SCRATCH = 2e-3
_RATE_FOR_HEAD = 1e-2
_RATE_FOR_FINE_TUNING = 2e-4
# A squared error has no bound on its gradient, so a regression head takes smaller steps.
_MAX_RATE_FOR_REGRESSION = 3e-3
_SMALL_NETWORK_WIDTHS = (24, 48, 96, 128, 192)


def train(options: ClassifierOptions) -> dict[str, Any]:
    """Trains a classifier on images or features, writes its folder, and returns its metrics.

    If the data set has a numeric target, the classifier gets a regression head.
    """
    with start(options, "classifier") as run:
        target = None
        if run.stats.target_column:
            _check_flags_suit_target(options)
            target = _measure_target(run)
        else:
            _check_labels(run)
        channels = 3 if options.backbone else run.stats.channels
        card = run.card(
            channels=channels,
            features=run.stats.feature_map,
            crop_fraction=options.crop_fraction,
            target=target,
        )
        fields = [card.input_field, "target" if target else "label"]
        reading = {"fields": fields, "labelled_only": True}
        if card.features:
            _check_flags_suit_features(options)
            # Features are not flipped by default.
            batches = run.training_data(augment=options.augment.without("flip"), **reading)
            inputs = keras.Input(card.features.shape, dtype=card.features.dtype, name="features")
            features = pooled(inputs)
            learning_rate = _RATE_FOR_HEAD
        else:
            batches = run.training_data(channels=channels, **reading)
            inputs = keras.Input((card.height, card.width, channels), dtype="uint8", name="image")
            features, learning_rate = _build_features(run, inputs)
        features = layers.Dropout(options.dropout)(features)
        # A head that starts from zeros sends no random gradients back into pretrained weights.
        head = layers.Dense(
            len(card.output_names), kernel_initializer="zeros", dtype="float32", name="logits"
        )
        if target:
            # The head works in standard deviations from the mean, whatever the target's unit.
            to_target = layers.Rescaling(target.std, target.mean, dtype="float32", name="target")
            model = keras.Model(inputs, to_target(head(features)), name="regression")
            return fit(
                run,
                model,
                card,
                batches,
                functools.partial(regression.objective, target),
                _regression_validator(run, model, card),
                learning_rate=min(learning_rate, _MAX_RATE_FOR_REGRESSION),
            )
        logits = head(features)
        activation = "sigmoid" if card.multi_label else "softmax"
        probabilities = layers.Activation(activation, dtype="float32", name="probabilities")(logits)
        model = keras.Model(inputs, logits)
        class_weights = _class_weights(run) if options.class_weights else None
        objective = Objective(card.multi_label, options.label_smoothing, class_weights)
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
    is_set = {
        "backbone": options.backbone,
        "fine_tune": options.fine_tune,
        "image_size": options.image_size,
        "crop_fraction": options.crop_fraction != 1,
    }
    for name, value in is_set.items():
        if value:
            raise UsageError(
                f"{options.data} holds features, and --{name} is for images.\nLeave it out."
            )
    for_images = options.augment.without("mixup")
    if "augment" in options.model_fields_set and for_images:
        raise UsageError(
            f"{options.data} holds features, and --augment {for_images} is for images.\n"
            "Leave it out. Only mixup works on features."
        )


def _check_flags_suit_target(options: ClassifierOptions) -> None:
    is_set = {
        "--class_weights": options.class_weights,
        "--label_smoothing": options.label_smoothing,
        "--augment mixup or cutmix": options.augment.mixes,
    }
    for flag, value in is_set.items():
        if value:
            raise UsageError(
                f"{options.data} has a numeric target, and {flag} is for classes.\nLeave it out."
            )


def _measure_target(run: _Run) -> Target:
    """Returns the target's mean and spread over the training images, which must differ in it."""
    column = run.stats.target_column or ""
    name = manifest.published_name(run.stats.target_key or "")
    values = run.view.table([name])[name].drop_null().to_numpy().astype(np.float32)
    if not len(values) or values.min() == values.max():
        raise DataError(
            f"The training images of {run.options.data} do not have two different values of "
            f"{column}, so there is nothing to learn.\nCheck that column, and any --where."
        )
    _warn_of_unlabelled(run, "have no target, and are left out")
    return Target(column=column, mean=values.mean(dtype=float), std=values.std(dtype=float))


def _warn_of_unlabelled(run: _Run, consequence: str) -> None:
    views = [run.view]
    if run.validation:
        views.append(run.validation.view)
    for view in views:
        count = view.unlabelled()
        if count:
            _log.warning("%d images of %s %s.", count, "+".join(view.splits), consequence)


def _check_labels(run: _Run) -> None:
    """Raises `DataError` if there are no training labels, or only one class to choose from.

    It logs a warning for images without a label, and for classes that a view leaves out.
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
    if run.view.is_view and not counts.all():
        absent = [name for name, count in zip(stats.classes, counts, strict=True) if not count]
        _log.warning(
            "The model cannot learn %d of the classes, such as %r, which have no training image.",
            len(absent),
            absent[0],
        )
    treatment = "count as having none of the classes" if stats.multi_label else "are left out"
    _warn_of_unlabelled(run, f"have no label, and {treatment}")


def _class_counts(run: _Run) -> np.ndarray:
    """Returns the number of training images of each class."""
    counts = splits.totals(run.view).class_counts
    return np.array([counts.get(name, 0) for name in run.stats.classes])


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


def _class_weights(run: _Run) -> np.ndarray:
    """Returns a weight for each class, with which all classes count equally.

    The weights in `stats.json` are not used, because they also count a fold that is held out.
    """
    counts = _class_counts(run)
    return counts[counts > 0].mean() / np.maximum(counts, 1)


def _validator(run: _Run, model: keras.Model, card: ModelCard) -> Validate:
    """Returns a function that scores the model on the validation split, over all hosts."""
    batches = run.validation_data(fields=[card.input_field, "label"], **card.reader_arguments())
    compiled = run.devices.compiled(model)

    def validate() -> dict[str, Any]:
        metrics = ClassificationMetrics(len(run.stats.classes), run.stats.multi_label)
        for batch, logits in infer_batches(compiled, batches, card.input_field):
            metrics.add(batch["label"], logits)
        return metrics.merged(run.devices.gather([metrics.state()])).scores()

    return validate


def _regression_validator(run: _Run, model: keras.Model, card: ModelCard) -> Validate:
    """Returns a function that scores a regression model on the validation split, over all hosts."""
    batches = run.validation_data(fields=[card.input_field, "target"], **card.reader_arguments())
    compiled = run.devices.compiled(model)

    def validate() -> dict[str, Any]:
        assert card.target
        pairs = []
        for batch, predictions in infer_batches(compiled, batches, card.input_field):
            pairs += regression.pairs_of(batch, predictions)
        return regression.scores(run.devices.gather(pairs), card.target)

    return validate
