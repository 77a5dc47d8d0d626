"""Defines the options of `shardwright train detector`."""

from typing import Literal, Self

from pydantic import model_validator

from beam_pipeline.config.base import group
from beam_pipeline.config.training import BackboneOptions, TrainOptions

_model = group("Model")
_devices = group("Devices")

# Boxes below this score are dropped, as in the evaluation of the RetinaNet paper.
MIN_SCORE = 0.05


class DetectorOptions(BackboneOptions, TrainOptions):
    """The options of `shardwright train detector`."""

    backbone: str = _model(
        "hf://timm/resnet18.a1_in1k",
        "The pretrained network to build on. Give a keras-hub preset or its folder, such as "
        "hf://timm/mobilenetv3_small_100.lamb_in1k or hf://timm/efficientnet_lite0.ra_in1k, or a "
        "Keras application, such as MobileNetV3Small.",
        metavar="NAME",
        min_length=1,
    )
    freeze: Literal["none", "early", "all"] = _model(
        "early",
        "Which layers of a pretrained backbone keep their weights during training. early means "
        "the first layers, up to a stride of 4 pixels.",
    )
    pyramid_width: int = _model(
        256,
        "The number of channels in the feature pyramid and the heads. Fewer channels make a "
        "smaller and faster model, and 64 suits a phone.",
        ge=1,
        le=1024,
    )
    head_layers: int = _model(
        0,
        "The number of convolutions in each head before its output layer. The RetinaNet paper "
        "uses 4, which is slow on a phone.",
        ge=0,
        le=8,
    )
    batch_size: int = _devices(
        8,
        "The number of images that each device gets in one step. The global batch is this times "
        "the number of devices.",
        ge=1,
    )

    @model_validator(mode="after")
    def _refuse_mixing(self) -> Self:
        if self.augment.mixes:
            raise ValueError(
                "mixup and cutmix make one image of two, so they cannot carry a detector's boxes. "
                "Leave them out of --augment."
            )
        return self
