"""The options of the commands that run a model."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainSerializer, model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import Options, option
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import split_named

Augmentation = Literal["flip", "flip_vertical", "turn", "brightness", "crop"]
PixelRange = Literal["0..255", "0..1", "-1..1", "imagenet", "caffe"]


def _augmentations(value: Any) -> list[Any]:
    return [] if value == "none" else values.split_list(value)


def _split_name(value: Any) -> Any:
    return split_named(value) or value if isinstance(value, str) else value


Augmentations = Annotated[tuple[Augmentation, ...], BeforeValidator(_augmentations)]
OneSize = Annotated[Size, BeforeValidator(values.parse_size), PlainSerializer(str)]
SplitName = Annotated[str, BeforeValidator(_split_name)]


def augment_option(default: str) -> Any:
    return option(
        default,
        "Any of flip, flip_vertical, turn (by quarters), brightness and crop; or none.",
        group="Training",
        metavar="LIST",
    )


class DeviceOptions(Options):
    """Where a model runs."""

    batch_size: int = option(
        16,
        "Images per step on each device; the whole batch is this many times the devices.",
        group="Devices",
        ge=1,
    )
    device: Literal["auto", "cpu", "gpu", "tpu"] = option(
        "auto", "The kind of device. One that is named and absent is an error.", group="Devices"
    )
    tpu: str | None = option(
        None,
        "Use TensorFlow's TPUStrategy: `local` on a TPU VM, else a name or a grpc:// address.",
        group="Devices",
        metavar="NAME",
        min_length=1,
    )
    backend: Literal["jax", "tensorflow"] | None = option(
        None, "Keras's backend. Default: KERAS_BACKEND, or jax.", group="Devices"
    )
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "What layers compute in; auto is bfloat16 on TPUs.", group="Devices"
    )
    multi_host: bool = option(
        False, "Join the other hosts of a slice, which each run the same command.", group="Devices"
    )
    cpu_devices: int | None = option(
        None, "Split the CPU into this many devices, to rehearse a TPU run.", group="Devices", ge=1
    )

    @model_validator(mode="after")
    def _one_way_to_the_devices(self) -> Self:
        if self.tpu and self.backend == "jax":
            raise ValueError("--tpu NAME runs on TensorFlow. For JAX, use --device tpu.")
        if self.tpu and self.device not in ("auto", "tpu"):
            raise ValueError(f"--tpu and --device {self.device} contradict each other.")
        if self.cpu_devices and (self.tpu or self.device not in ("auto", "cpu")):
            raise ValueError("--cpu_devices runs on the CPU, so it cannot go with a TPU or a GPU.")
        return self


class BackboneOptions(Options):
    """A pretrained network to build on."""

    backbone: str | None = option(
        None,
        "A Keras application (EfficientNetB0, InceptionV3, ...), a keras-hub preset "
        "(hf://timm/resnet18.a1_in1k), or the path of a preset, a model or weights.",
        group="Model",
        metavar="NAME",
        min_length=1,
    )
    weights: str | None = option(
        None,
        "A weights file for the backbone, or none for random ones. Default: its pretrained ones.",
        group="Model",
        metavar="PATH",
        min_length=1,
    )
    pixel_range: PixelRange | None = option(
        None, "What the backbone expects, where it does not say so itself.", group="Model"
    )

    @model_validator(mode="after")
    def _weights_have_a_backbone(self) -> Self:
        if not self.backbone and (self.weights or self.pixel_range):
            raise ValueError("--weights and --pixel_range describe a --backbone. Name one.")
        return self


class TrainOptions(DeviceOptions):
    """What every kind of model takes."""

    data: values.Location = option(
        ..., "The data set's folder, local or gs://.", group="Paths", metavar="DIR"
    )
    model_dir: values.Location = option(
        ..., "Gets checkpoints, the model and its metrics.", group="Paths", metavar="DIR"
    )
    overwrite: bool = option(
        False, "Start afresh, in place of the run that --model_dir holds.", group="Paths"
    )
    image_size: OneSize | None = option(
        None,
        "224 or 320x240. Default: the data set's first size, or 224 where sizes vary.",
        group="Training",
        metavar="SIZE",
    )
    fold: int | None = option(
        None, "Validate on this fold, and train on the others.", group="Training", ge=0
    )
    epochs: int = option(10, "Passes over the training images.", group="Training", ge=1)
    steps_per_epoch: int | None = option(
        None, "Steps in an epoch. Default: one pass.", group="Training", ge=1
    )
    learning_rate: float | None = option(
        None,
        "The peak rate. Default: one that suits the model.",
        group="Training",
        metavar="RATE",
        gt=0,
        allow_inf_nan=False,
    )
    warmup_epochs: float = option(
        1, "The rate rises linearly for this long.", group="Training", ge=0, allow_inf_nan=False
    )
    decay: float = option(
        0.85, "After that it is multiplied by this in each epoch.", group="Training", gt=0, le=1
    )
    weight_decay: float = option(
        1e-4, "AdamW's weight decay.", group="Training", metavar="RATE", ge=0, allow_inf_nan=False
    )
    augment: Augmentations = augment_option("flip")
    seed: int = option(0, "For weights, order and augmentation.", group="Training", ge=0, lt=2**31)
    steps_per_execution: int | None = option(
        None, "Steps per call to the devices. Default: 32 on TPUs, else 1.", group="Devices", ge=1
    )


class ClassifierOptions(BackboneOptions, TrainOptions):
    fine_tune: bool = option(False, "Train the backbone too, not only the head.", group="Model")
    class_weights: bool = option(
        False, "Weigh the loss so that every class counts the same.", group="Model"
    )
    dropout: float = option(
        0.1, "The share of features dropped before the head.", group="Model", ge=0, lt=1
    )


class VaeOptions(TrainOptions):
    latent_size: int = option(64, "Numbers in an image's code.", group="Model", ge=1)
    kl_weight: float = option(
        1, "The weight of the KL term.", group="Model", ge=0, allow_inf_nan=False
    )
    augment: Augmentations = augment_option("none")


class PredictOptions(DeviceOptions):
    model_dir: values.Location = option(
        ..., "The folder that `shardwright train` wrote.", group="Paths", metavar="DIR"
    )
    data: values.Location = option(
        ..., "The data set's folder, local or gs://.", group="Paths", metavar="DIR"
    )
    output: values.Location = option(
        ..., "A CSV file; for a detector, COCO results as JSON.", group="Paths", metavar="FILE"
    )
    split: SplitName = option("test", "The split to answer for.", group="Paths", metavar="NAME")
    label_format: Literal["name", "index"] = option(
        "name",
        "A classifier's answer: the class's name, or its label in the records.",
        group="Answers",
    )
    scores: bool = option(False, "Add a column of probabilities for each class.", group="Answers")
    verbatim: bool = option(
        False,
        "Put no ' before a name that a spreadsheet would take for a formula.",
        group="Answers",
    )
    min_score: float | None = option(
        None,
        "The least score of a box that is kept, or of a label where an image may have several.",
        group="Answers",
        metavar="SCORE",
        ge=0,
        le=1,
    )
    draw: values.Location | None = option(
        None,
        "Draw a detector's boxes on the images, into this folder.",
        group="Answers",
        metavar="DIR",
    )
