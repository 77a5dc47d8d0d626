"""The network: uint8 images to a row of four box deltas and the class logits for each anchor."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import keras_hub
import numpy as np

from beam_pipeline.config.detector import DetectorOptions
from beam_pipeline.errors import UsageError
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.models.backbones import Backbone, load_backbone
from beam_pipeline.training.models.detector import anchors
from beam_pipeline.training.models.detector.anchors import BACKBONE_LEVEL, MIN_LEVEL

_RETINANET = "retinanet"
# The score that every anchor starts with, from the paper.
_PRIOR = 0.01


def build(
    options: DetectorOptions, size: Size, classes: int, box_sides: Sequence[float]
) -> keras.Model:
    # The pyramid adds each level to the one below, so the sides must halve evenly.
    right, below = (-side % 2**BACKBONE_LEVEL for side in size)
    backbone = load_backbone(options, Size(size.width + right, size.height + below))
    _check_pyramid(backbone)
    if backbone.pretrained:
        _freeze(backbone.model, options.freeze)
    generator = anchors.fitted_generator(box_sides)
    pyramid = keras_hub.models.RetinaNetBackbone(
        backbone.model,
        generator.min_level,
        generator.max_level,
        use_p5=False,
        image_shape=backbone.model.inputs[0].shape[1:],
    )
    retinanet = keras_hub.models.RetinaNetObjectDetector(
        pyramid,
        classes,
        bounding_box_format="xyxy",
        anchor_generator=generator,
        pre_logits_num_conv_layers=options.head_layers,
        name=_RETINANET,
        compile=False,
    )
    # Never used. keras-hub makes one on loading, and Keras warns if the file has none for it.
    retinanet.optimizer = keras.optimizers.Adam()
    # keras-hub gives the prior to the box head, and the background then swamps the first epochs.
    _start_at(retinanet.box_head, 0)
    _start_at(retinanet.classification_head, math.log(_PRIOR / (1 - _PRIOR)))

    images = keras.Input((size.height, size.width, 3), dtype="uint8", name="images")
    pixels = backbone.preprocess(images)
    if right or below:
        pixels = keras.layers.ZeroPadding2D(((0, below), (0, right)))(pixels)
    heads = retinanet(pixels)
    joined = keras.layers.Concatenate(dtype="float32", name="predictions")
    return keras.Model(images, joined([heads["bbox_regression"], heads["cls_logits"]]))


def anchors_of(model: keras.Model) -> np.ndarray:
    _, height, width, _ = model.input_shape
    return anchors.anchor_corners(model.get_layer(_RETINANET).anchor_generator, height, width)


def _check_pyramid(backbone: Backbone) -> None:
    levels = getattr(backbone.model, "pyramid_outputs", {})
    side = backbone.model.inputs[0].shape[1]
    for level in range(MIN_LEVEL, BACKBONE_LEVEL + 1):
        if f"P{level}" not in levels or levels[f"P{level}"].shape[1] != side // 2**level:
            raise UsageError(
                f"--backbone {backbone.name} has no feature pyramid of strides 8, 16 and 32.\n"
                "Name a keras-hub preset that has, such as hf://timm/resnet18.a1_in1k."
            )


def _freeze(encoder: Any, which: str) -> None:
    # A detector's batches are too small to estimate these statistics from.
    frozen = [each for each in encoder.layers if isinstance(each, keras.layers.BatchNormalization)]
    if which == "all":
        frozen = encoder.layers
    elif which == "early" and "P2" in encoder.pyramid_outputs:
        frozen += keras.Model(encoder.inputs, encoder.pyramid_outputs["P2"]).layers
    for layer in frozen:
        layer.trainable = False


def _start_at(head: Any, value: float) -> None:
    kernel, bias = head.prediction_layer.get_weights()
    head.prediction_layer.set_weights([kernel / 50, np.full_like(bias, value)])
