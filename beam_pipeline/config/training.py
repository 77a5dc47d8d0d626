"""The options of the commands that run a model."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import Options, group
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import split_named

_training = group("Training")
_devices = group("Devices")
_model = group("Model")
_paths = group("Paths")
_answers = group("Answers")
_checkpoints = group("Checkpoints")

ALL_FOLDS = "all"
_SECONDS = {"s": 1, "m": 60, "h": 3600}

Augmentation = Literal["flip", "flip_vertical", "turn", "brightness", "crop"]
PixelRange = Literal["0..255", "0..1", "-1..1", "imagenet", "caffe"]


def _augmentations(value: Any) -> list[Any]:
    return [] if value == "none" else values.split_list(value)


def _split_name(value: Any) -> Any:
    return split_named(value) or value if isinstance(value, str) else value


def _fold(value: Any) -> Any:
    if value is None or value == ALL_FOLDS:
        return value
    if not str(value).isdecimal():
        raise ValueError(f"it must be a fold's number, from 0, or {ALL_FOLDS}")
    return int(value)


def steps_and_seconds(interval: str) -> tuple[float, float]:
    """Of an interval such as 500 or 10m. The one that it does not give is infinite."""
    if not (match := re.fullmatch(r"0*([1-9]\d*)([smh]?)", interval)):
        raise ValueError("it must be a number of steps, or a time such as 90s, 10m or 1h")
    number, unit = int(match[1]), match[2]
    return (math.inf, number * _SECONDS[unit]) if unit else (number, math.inf)


def _interval(value: str) -> str:
    steps_and_seconds(value)
    return value


Fold = Annotated[int | Literal["all"] | None, BeforeValidator(_fold)]
Interval = Annotated[str, BeforeValidator(str), AfterValidator(_interval)]
Augmentations = Annotated[tuple[Augmentation, ...], BeforeValidator(_augmentations)]
OneSize = Annotated[Size, BeforeValidator(values.parse_size), PlainSerializer(str)]
SplitName = Annotated[str, BeforeValidator(_split_name)]


def augment_option(default: str) -> Any:
    return _training(
        default,
        "Any of flip, flip_vertical, turn (by quarters), brightness and crop; or none. There is no "
        "flip by default where class names pair left with right.",
        metavar="LIST",
    )


class DeviceOptions(Options):
    """Where a model runs."""

    batch_size: int = _devices(
        16, "Images per step on each device; the whole batch is this many times the devices.", ge=1
    )
    device: Literal["auto", "cpu", "gpu", "tpu"] = _devices(
        "auto", "The kind of device. One that is named and absent is an error."
    )
    tpu: str | None = _devices(
        None,
        "Use TensorFlow's TPUStrategy: `local` on a TPU VM, else a name or a grpc:// address.",
        metavar="NAME",
        min_length=1,
    )
    backend: Literal["jax", "tensorflow"] | None = _devices(
        None, "Keras's backend. Default: KERAS_BACKEND, or jax."
    )
    precision: Literal["auto", "float32", "bfloat16"] = _devices(
        "auto", "What layers compute in; auto is bfloat16 on TPUs."
    )
    multi_host: bool = _devices(
        False, "Join the other hosts of a slice, which each run the same command."
    )
    cpu_devices: int | None = _devices(
        None, "Split the CPU into this many devices, to rehearse a TPU run.", ge=1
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

    backbone: str | None = _model(
        None,
        "A Keras application (EfficientNetB0, InceptionV3, ...), a keras-hub preset "
        "(hf://timm/resnet18.a1_in1k), or the path of a preset, a model or weights.",
        metavar="NAME",
        min_length=1,
    )
    weights: str | None = _model(
        None,
        "A weights file for the backbone, or none for random ones. Default: its pretrained ones.",
        metavar="PATH",
        min_length=1,
    )
    pixel_range: PixelRange | None = _model(
        None, "What the backbone expects, where it does not say so itself."
    )

    @model_validator(mode="after")
    def _weights_have_a_backbone(self) -> Self:
        if not self.backbone and (self.weights or self.pixel_range):
            raise ValueError("--weights and --pixel_range describe a --backbone. Name one.")
        return self


class TrainOptions(DeviceOptions):
    """What every kind of model takes."""

    data: values.Location = _paths(..., "The data set's folder, local or gs://.", metavar="DIR")
    model_dir: values.Location = _paths(
        ..., "Gets checkpoints, the model and its metrics.", metavar="DIR"
    )
    overwrite: bool = _paths(False, "Start afresh, in place of the run that --model_dir holds.")
    image_size: OneSize | None = _training(
        None,
        "224 or 320x240. Default: the data set's first size, or 224 where sizes vary.",
        metavar="SIZE",
    )
    fold: Fold = _training(
        None,
        "Validate on this fold, and train on the others. all trains a model for each.",
        metavar="N|all",
    )
    epochs: int = _training(10, "Passes over the training images.", ge=1)
    steps_per_epoch: int | None = _training(None, "Steps in an epoch. Default: one pass.", ge=1)
    learning_rate: float | None = _training(
        None,
        "The peak rate. Default: one that suits the model.",
        metavar="RATE",
        gt=0,
        allow_inf_nan=False,
    )
    warmup_epochs: float = _training(
        1, "The rate rises linearly for this long.", ge=0, allow_inf_nan=False
    )
    decay: float = _training(0.85, "After that it is multiplied by this in each epoch.", gt=0, le=1)
    weight_decay: float = _training(
        1e-4, "AdamW's weight decay.", metavar="RATE", ge=0, allow_inf_nan=False
    )
    augment: Augmentations = augment_option("flip")
    seed: int = _training(0, "For weights, order and augmentation.", ge=0, lt=2**31)
    steps_per_execution: int | None = _devices(
        None, "Steps per call to the devices. Default: 32 on TPUs, else 1.", ge=1
    )
    checkpoint_every: Interval = _checkpoints(
        "10m",
        "Steps, or a time such as 90s. There is also one after each epoch, and on SIGTERM.",
        metavar="STEPS|TIME",
    )
    keep: Literal["best", "last"] = _checkpoints(
        "last", "The epoch whose weights become the model."
    )
    patience: int | None = _checkpoints(
        None, "Stop after this many epochs that do not beat the best validation score.", ge=1
    )
    tensorboard: bool = _checkpoints(False, "Write event files to tensorboard/ in --model_dir.")


class ClassifierOptions(BackboneOptions, TrainOptions):
    fine_tune: bool = _model(False, "Train the backbone too, not only the head.")
    class_weights: bool = _model(False, "Weigh the loss so that every class counts the same.")
    dropout: float = _model(0.1, "The share of features dropped before the head.", ge=0, lt=1)


class VaeOptions(TrainOptions):
    latent_size: int = _model(64, "Numbers in an image's code.", ge=1)
    kl_weight: float = _model(1, "The weight of the KL term.", ge=0, allow_inf_nan=False)
    augment: Augmentations = augment_option("none")


class ModelOptions(DeviceOptions):
    model_dir: values.Location = _paths(
        ..., "The folder that `shardwright train` wrote.", metavar="DIR"
    )
    accept: values.StopNames = _answers(
        None, "Go on despite these stops. Each stop's message gives its name.", metavar="NAMES"
    )


class EvaluateOptions(ModelOptions):
    data: values.Location = _paths(..., "The data set's folder, local or gs://.", metavar="DIR")
    split: SplitName | None = _paths(
        None, "The split to score. Default: validation, or else test.", metavar="NAME"
    )
    report: values.Location | None = _paths(
        None, "Draw the scores and the worst mistakes on this page.", metavar="FILE.html"
    )
    as_json: bool = _answers(
        False, "Print the scores as JSON, and nothing else on standard output.", alias="json"
    )


class PredictOptions(ModelOptions):
    input: values.Location | None = _paths(
        None, "A photo or a folder of photos, as they are.", metavar="PHOTOS"
    )
    data: values.Location | None = _paths(None, "Or a data set's folder.", metavar="DIR")
    output: values.Location = _paths(
        ..., "A CSV file; for a detector, COCO results as JSON.", metavar="FILE"
    )
    split: SplitName = _paths("test", "The split to answer for.", metavar="NAME")
    label_format: Literal["name", "index"] = _answers(
        "name", "A classifier's answer: the class's name, or its label in the records."
    )
    scores: bool = _answers(False, "Add a column of probabilities for each class.")
    true_labels: bool = _answers(False, "Add the column true_label, from a labelled split.")
    verbatim: bool = _answers(
        False, "Put no ' before a name that a spreadsheet would take for a formula."
    )
    min_score: float | None = _answers(
        None,
        "The least score of a box that is kept, or of a label where an image may have several.",
        metavar="SCORE",
        ge=0,
        le=1,
    )
    draw: values.Location | None = _answers(
        None, "Draw a detector's boxes on the images, into this folder.", metavar="DIR"
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.input) == bool(self.data):
            raise ValueError("Give either --input, for photos, or --data, for a data set.")
        if self.input and (given := {"split", "true_labels"} & self.model_fields_set):
            raise ValueError(f"--{min(given)} is for --data, not --input. Leave it out.")
        return self
