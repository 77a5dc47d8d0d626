"""Builds the detector's network: a backbone, a feature pyramid, and heads for boxes and classes."""

import math
from typing import Any, NamedTuple

import keras
from keras import layers

from beam_pipeline.config.detector import DetectorOptions
from beam_pipeline.errors import UsageError
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.models.backbones import Backbone, batch_normalizations
from beam_pipeline.training.models.detector import anchors
from beam_pipeline.training.models.detector.anchors import BACKBONE_LEVEL, MIN_LEVEL

# The prefix of the last layers' names. An export keeps these layers in floats, because quantizing
# them to 256 levels costs 0.06 of AP50.
PREDICTIONS = "predictions"
_BACKBONE_LEVELS = range(MIN_LEVEL, BACKBONE_LEVEL + 1)
# Every anchor starts with a score of 0.01, as in the paper.
_PRIOR_LOGIT = math.log(0.01 / 0.99)


class RetinaNet(NamedTuple):
    """A detector's Keras model, with the layers that a checkpoint stores."""

    model: keras.Model
    # All layers that have weights, in the order in which a checkpoint stores them.
    parts: list[keras.Layer]


def build(
    options: DetectorOptions, backbone: Backbone, size: Size, classes: int, max_level: int
) -> RetinaNet:
    """Builds a RetinaNet on the backbone, and freezes a pretrained backbone as the options ask.

    The model takes uint8 images. For each anchor it gives a row of four box deltas and then a logit
    for each class.
    """
    outputs = {f"P{level}": _require_feature_map(backbone, level) for level in _BACKBONE_LEVELS}
    encoder = keras.Model(backbone.model.inputs[0], outputs, name="backbone")
    if backbone.pretrained:
        _freeze(backbone, options.freeze)
    images = keras.Input((size.height, size.width, 3), dtype="uint8", name="images")
    pixels = backbone.preprocess(images)
    padded_size = anchors.padded(size)
    if padded_size != size:
        padding = (0, padded_size.height - size.height), (0, padded_size.width - size.width)
        pixels = layers.ZeroPadding2D(padding)(pixels)
    maps = encoder(pixels)
    levels, pyramid = _build_pyramid(
        [maps[name] for name in outputs], options.pyramid_width, max_level
    )
    deltas, box_head = _build_head("deltas", levels, 4, 0, options)
    logits, class_head = _build_head("logits", levels, classes, _PRIOR_LOGIT, options)
    joined = layers.Concatenate(dtype="float32", name=PREDICTIONS)([deltas, logits])
    return RetinaNet(keras.Model(images, joined), [encoder, *pyramid, *box_head, *class_head])


def _find_feature_map(model: keras.Model, level: int) -> Any:
    """Returns the model's feature map at a level's stride, or None if it has none."""
    sides = tuple(side // 2**level for side in model.inputs[0].shape[1:3] if side)
    # A keras-hub backbone names its feature maps. In any other, the last one of this size is taken.
    named_output = getattr(model, "pyramid_outputs", {}).get(f"P{level}")
    layer_outputs = [layer.output for layer in reversed(model.layers)]
    candidates: list[Any] = [named_output, *layer_outputs]
    for output in candidates:
        if not isinstance(output, keras.KerasTensor):
            continue
        if output.ndim == 4 and output.shape[1:3] == sides:
            return output
    return None


def _require_feature_map(backbone: Backbone, level: int) -> Any:
    """Returns the backbone's feature map at a level, or raises `UsageError` if it has none."""
    feature_map = _find_feature_map(backbone.model, level)
    if feature_map is None:
        raise UsageError(
            f"--backbone {backbone.name} has no feature pyramid of strides 8, 16 and 32.\n"
            "Name a ResNet, a MobileNet or an EfficientNet, such as hf://timm/resnet18.a1_in1k."
        )
    return feature_map


def _freeze(backbone: Backbone, which: str) -> None:
    """Freezes the backbone's batch normalization, and its "early" or "all" layers if so asked."""
    model = backbone.model
    # Batch normalization is always frozen: a detector's batches are too small for its statistics.
    frozen = model.layers if which == "all" else batch_normalizations(model)
    if which == "early":
        early_map = _find_feature_map(model, MIN_LEVEL - 1)
        if early_map is not None:
            frozen += keras.Model(model.inputs, early_map).layers
    for layer in frozen:
        layer.trainable = False


def _build_pyramid(
    maps: list[Any], width: int, max_level: int
) -> tuple[list[Any], list[keras.Layer]]:
    """Returns the feature pyramid's levels, the finest first, and the layers that have weights."""

    def convolution(side: int, stride: int = 1) -> keras.Layer:
        return layers.Conv2D(width, side, stride, "same", kernel_initializer="variance_scaling")

    laterals = [convolution(1) for _ in maps]
    smoothing = [convolution(3) for _ in maps]
    coarser = [convolution(3, 2) for _ in range(BACKBONE_LEVEL, max_level)]
    merged = [lateral(feature_map) for lateral, feature_map in zip(laterals, maps, strict=True)]
    for index in reversed(range(len(maps) - 1)):
        merged[index] = layers.Add()([merged[index], layers.UpSampling2D()(merged[index + 1])])
    levels = [smooth(feature_map) for smooth, feature_map in zip(smoothing, merged, strict=True)]
    for index, halve in enumerate(coarser):
        previous = levels[-1]
        if index > 0:
            previous = layers.ReLU()(previous)
        levels.append(halve(previous))
    return levels, [*laterals, *smoothing, *coarser]


def _build_head(
    name: str,
    levels: list[Any],
    values_per_anchor: int,
    initial_value: float,
    options: DetectorOptions,
) -> tuple[Any, list[keras.Layer]]:
    """Returns a row of values for each anchor of every level, and the layers that compute them.

    All levels share the layers. Before training, the values are close to `initial_value`.
    """
    prefix = f"{PREDICTIONS}_{name}"
    # An initializer draws its seed when it is made, so moving this line would change the weights.
    last_initializer = keras.initializers.RandomNormal(stddev=0.001)
    head = [
        layers.Conv2D(
            options.pyramid_width,
            3,
            1,
            "same",
            activation="relu",
            kernel_initializer="random_normal",
        )
        for _ in range(options.head_layers)
    ]
    last_layer = layers.Conv2D(
        anchors.PER_POSITION * values_per_anchor,
        kernel_size=3,
        padding="same",
        name=prefix,
        kernel_initializer=last_initializer,
        bias_initializer=keras.initializers.Constant(initial_value),
    )
    head.append(last_layer)
    rows = []
    for index, maps in enumerate(levels):
        for layer in head:
            maps = layer(maps)
        rows.append(layers.Reshape((-1, values_per_anchor), name=f"{prefix}_{index}")(maps))
    return layers.Concatenate(axis=1, name=f"{prefix}_joined")(rows), head
