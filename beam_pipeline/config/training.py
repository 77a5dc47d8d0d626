"""Defines the options of the commands that train or run a model."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, model_validator

from beam_pipeline.config import augmentations, values
from beam_pipeline.config.augmentations import AugmentOption
from beam_pipeline.config.base import ACCEPT_HELP, Options, group
from beam_pipeline.dataset.slices import parse_slice
from beam_pipeline.sample.geometry import Size

_training = group("Training")
_devices = group("Devices")
_model = group("Model")
_paths = group("Paths")
_predictions = group("Predictions")
_checkpoints = group("Checkpoints")

# The value of --fold that trains one model for each fold.
ALL_FOLDS = "all"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}

PixelRange = Literal["0..255", "0..1", "-1..1", "imagenet", "caffe"]


def _parse_split_name(value: Any) -> Any:
    """Returns a split, with any slice, under its standard name. So "val" becomes "validation"."""
    if not isinstance(value, str):
        return value
    return str(parse_slice(value))


def _parse_fold(value: Any) -> Any:
    if value is None or value == ALL_FOLDS:
        return value
    if not str(value).isdecimal():
        raise ValueError(f"it must be a fold's number, from 0, or {ALL_FOLDS}")
    return int(value)


def steps_and_seconds(interval: str) -> tuple[float, float]:
    """Parses an interval such as "500" or "10m" into a number of steps and a number of seconds.

    An interval gives only one of the two, and the other is infinite. Raises ValueError if the text
    is neither form.
    """
    match = re.fullmatch(r"0*([1-9]\d*)([smh]?)", interval)
    if not match:
        raise ValueError("it must be a number of steps, or a time such as 90s, 10m or 1h")
    number = int(match[1])
    unit = match[2]
    if unit:
        return math.inf, number * _SECONDS_PER_UNIT[unit]
    return number, math.inf


def _check_interval(value: str) -> str:
    steps_and_seconds(value)
    return value


Fold = Annotated[int | Literal["all"] | None, BeforeValidator(_parse_fold)]
Interval = Annotated[str, BeforeValidator(str), AfterValidator(_check_interval)]
OneSize = Annotated[Size, BeforeValidator(values.parse_size), PlainSerializer(str)]
SplitName = Annotated[str, BeforeValidator(_parse_split_name)]
SplitNames = Annotated[tuple[SplitName, ...], BeforeValidator(values.split_list)]


def where_option(action: str) -> Any:
    """Returns the field for `--where`. `action` says what the command does with the images."""
    return _paths(
        None,
        f"{action} only the images for which this SQL condition on the manifest's columns is "
        'true, as in "score > 5".',
        metavar="SQL",
        min_length=1,
    )


def augment_option(default: str) -> Any:
    """Returns the field for `--augment`, whose default depends on the kind of model."""
    return _training(
        default,
        "The random changes to make to the training images. Give none, or any of "
        f"{', '.join(augmentations.NAMES)}. Parameters follow a name after a colon, as in "
        "resized_crop:scale=0.35..1,flip. Images are not flipped by default if the class names "
        "come in left and right pairs, or if the data set has a numeric target.",
        metavar="LIST",
    )


class DeviceOptions(Options):
    """The options that say on which devices a model runs, and how."""

    batch_size: int = _devices(
        16,
        "The number of images that each device gets in one step. The global batch is this times "
        "the number of devices.",
        ge=1,
    )
    device: Literal["auto", "cpu", "gpu", "tpu"] = _devices(
        "auto",
        "The kind of device to run on. auto uses the accelerators that are present, or else the "
        "CPU. It is an error to name a kind that is not present.",
    )
    tpu: str | None = _devices(
        None,
        "Run on a TPU with TensorFlow's TPUStrategy. Give `local` on a TPU VM, and otherwise the "
        "TPU's name or grpc:// address. To use a TPU with JAX, pass --device tpu instead.",
        metavar="NAME",
        min_length=1,
    )
    backend: Literal["jax", "tensorflow"] | None = _devices(
        None,
        "The framework that Keras runs on. By default, it is the one in the environment variable "
        "KERAS_BACKEND, or else jax.",
    )
    precision: Literal["auto", "float32", "bfloat16"] = _devices(
        "auto",
        "The number type in which the layers compute. auto means bfloat16 on TPUs, and float32 "
        "elsewhere.",
    )
    multi_host: bool = _devices(
        False,
        "Run together with the other hosts of a TPU slice. Each host must run the same command.",
    )
    cpu_devices: int | None = _devices(
        None, "Divide the CPU into this many devices, to rehearse a TPU run without a TPU.", ge=1
    )
    workers: int | None = _devices(
        None,
        "The number of processes that decode and augment images on each host. 0 uses threads "
        "only. By default, the number is chosen to suit the machine.",
        ge=0,
    )

    @model_validator(mode="after")
    def _check_device_flags_agree(self) -> Self:
        """Raises ValueError if `--tpu`, `--device`, `--backend` and `--cpu_devices` conflict."""
        if self.tpu and self.backend == "jax":
            raise ValueError("--tpu NAME runs on TensorFlow. For JAX, use --device tpu.")
        if self.tpu and self.device not in ("auto", "tpu"):
            raise ValueError(f"--tpu and --device {self.device} contradict each other.")
        if self.cpu_devices and (self.tpu or self.device not in ("auto", "cpu")):
            raise ValueError("--cpu_devices runs on the CPU, so it cannot go with a TPU or a GPU.")
        return self


class BackboneOptions(Options):
    """The options that choose a pretrained network to build on."""

    backbone: str | None = _model(
        None,
        "The pretrained network to build on. Give the name of a Keras application, such as "
        "EfficientNetB0, or a keras-hub preset, such as hf://timm/resnet18.a1_in1k. You can also "
        "give the path of a preset's folder, a .keras model or a weights file.",
        metavar="NAME",
        min_length=1,
    )
    weights: str | None = _model(
        None,
        "A file of weights to load into the backbone. Give none to start from random weights. By "
        "default, the backbone has its pretrained weights.",
        metavar="PATH",
        min_length=1,
    )
    pixel_range: PixelRange | None = _model(
        None,
        "The pixel values that the backbone expects as its input. You need this only for a "
        "backbone that does not declare them.",
    )

    @model_validator(mode="after")
    def _check_backbone_is_named(self) -> Self:
        if not self.backbone and (self.weights or self.pixel_range):
            raise ValueError("--weights and --pixel_range describe a --backbone. Name one.")
        return self


class TrainOptions(DeviceOptions):
    """The options of `shardwright train` that every kind of model takes."""

    data: values.Location = _paths(
        ..., "The data set's folder, local or in a bucket.", metavar="DIR"
    )
    model_dir: values.Location = _paths(
        ..., "The folder to write the checkpoints, the model and its metrics to.", metavar="DIR"
    )
    split: SplitNames = _paths(
        None,
        "The splits to train on. Add a slice to use part of a split, as in train[:10%]. By "
        "default, it is train, or the folds if the data set has folds.",
        metavar="LIST",
    )
    where: str | None = where_option("Train and validate on")
    overwrite: bool = _paths(
        False, "Start from scratch, and replace the run that --model_dir holds."
    )
    image_size: OneSize | None = _training(
        None,
        "The model's input size, such as 224 or 320x240. By default, it is the data set's first "
        "stored size, or 224 if its images vary in size.",
        metavar="SIZE",
    )
    fold: Fold = _training(
        None,
        "Validate on the fold with this number, and train on the others. Give all to train one "
        "model for each fold.",
        metavar="N|all",
    )
    epochs: int = _training(10, "The number of passes over the training images.", ge=1)
    steps_per_epoch: int | None = _training(
        None,
        "The number of steps in an epoch. By default, an epoch is one pass over the images.",
        ge=1,
    )
    learning_rate: float | None = _training(
        None,
        "The learning rate at its peak, which is the end of the warm-up. By default, it is chosen "
        "to suit the model.",
        metavar="RATE",
        gt=0,
        allow_inf_nan=False,
    )
    warmup_epochs: float = _training(
        1,
        "The number of epochs in the warm-up, during which the learning rate rises linearly to "
        "its peak.",
        ge=0,
        allow_inf_nan=False,
    )
    decay: float = _training(
        0.85,
        "After the warm-up, the learning rate is multiplied by this factor for each epoch.",
        gt=0,
        le=1,
    )
    weight_decay: float = _training(
        1e-4, "The weight decay of the AdamW optimizer.", metavar="RATE", ge=0, allow_inf_nan=False
    )
    augment: AugmentOption = augment_option("flip")
    seed: int = _training(
        0,
        "The seed for the initial weights, the order of the images and the augmentation.",
        ge=0,
        lt=2**31,
    )
    steps_per_execution: int | None = _devices(
        None,
        "The number of training steps that the devices run for each call from Python. By default, "
        "it is 32 on TPUs, and 1 elsewhere.",
        ge=1,
    )
    checkpoint_every: Interval = _checkpoints(
        "10m",
        "How often to save a checkpoint: a number of steps, or a time such as 90s. A checkpoint "
        "is also saved after each epoch, and on SIGTERM.",
        metavar="STEPS|TIME",
    )
    keep: Literal["best", "last"] = _checkpoints(
        "last",
        "Which weights become the final model: those of the epoch with the best validation score, "
        "or those of the last epoch.",
    )
    patience: int | None = _checkpoints(
        None, "Stop after this many epochs without a better validation score.", ge=1
    )
    tensorboard: bool = _checkpoints(
        False, "Write event files for TensorBoard to the folder tensorboard/ in --model_dir."
    )


class ClassifierOptions(BackboneOptions, TrainOptions):
    """The options of `shardwright train classifier`."""

    fine_tune: bool = _model(
        False, "Train the backbone too. Without this, only the head on top of it is trained."
    )
    class_weights: bool = _model(
        False,
        "Give images of rare classes more weight in the loss, so that every class counts the same.",
    )
    dropout: float = _model(
        0.1,
        "The share of the features that are set to zero at random before the head, during "
        "training.",
        ge=0,
        lt=1,
    )
    label_smoothing: float = _training(
        0,
        "The share of each training label that is spread evenly over all classes, such as 0.1.",
        metavar="SHARE",
        ge=0,
        lt=1,
    )
    crop_fraction: float = _training(
        1,
        "Outside training, show the model only this share of each side of an image, around the "
        "centre. 0.875 is usual after training with resized_crop.",
        metavar="SHARE",
        gt=0,
        le=1,
    )


class VaeOptions(TrainOptions):
    """The options of `shardwright train vae`."""

    latent_size: int = _model(
        64, "The length of the code into which the model compresses each image.", ge=1
    )
    kl_weight: float = _model(
        1,
        "The weight of the KL divergence in the loss. A lower weight favours exact "
        "reconstructions.",
        ge=0,
        allow_inf_nan=False,
    )
    augment: AugmentOption = augment_option("none")


class ModelOptions(DeviceOptions):
    """The options that `evaluate` and `predict` share."""

    model_dir: values.Location = _paths(
        ..., "The folder that `shardwright train` wrote.", metavar="DIR"
    )
    accept: values.StopNames = _predictions(None, ACCEPT_HELP, metavar="NAMES")


class EvaluateOptions(ModelOptions):
    """The options of `shardwright evaluate`."""

    data: values.Location = _paths(
        ..., "The data set's folder, local or in a bucket.", metavar="DIR"
    )
    split: SplitName | None = _paths(
        None,
        "The split to score. Add a slice to use part of it, as in train[90%:]. By default, it is "
        "validation, or test if there is no validation split.",
        metavar="NAME",
    )
    where: str | None = where_option("Score")
    unseen_only: bool = _paths(False, "Leave out the images that the model trained on.")
    report: values.Location | None = _paths(
        None,
        "An HTML file to write, which shows the scores and the worst mistakes.",
        metavar="FILE.html",
    )
    as_json: bool = _predictions(
        False, "Print the scores as JSON, and nothing else on standard output.", alias="json"
    )


class PredictOptions(ModelOptions):
    """The options of `shardwright predict`."""

    input: values.Location | None = _paths(
        None,
        "An image file, or a folder of images, to run the model on. They need not be converted "
        "first.",
        metavar="PHOTOS",
    )
    data: values.Location | None = _paths(
        None, "A data set to run the model on. Give either this or --input.", metavar="DIR"
    )
    output: values.Location = _paths(
        ...,
        "The file to write the predictions to. It is a CSV file, except that a detector writes "
        "JSON in COCO's format for results.",
        metavar="FILE",
    )
    split: SplitName = _paths(
        "test",
        "The split of --data to run the model on. Add a slice to use part of it, as in test[:100].",
        metavar="NAME",
    )
    where: str | None = where_option("Predict for")
    label_format: Literal["name", "index"] = _predictions(
        "name",
        "How a classifier's prediction is written: as the class's name, or as its label number in "
        "the records.",
    )
    scores: bool = _predictions(
        False, "Add a column for each class, which holds the probability of that class."
    )
    true_labels: bool = _predictions(
        False,
        "Add the data set's own answers, in a column named true_label or true_target. This needs "
        "a labelled split.",
    )
    verbatim: bool = _predictions(
        False,
        "Write names exactly as they are. By default, a name that a spreadsheet would read as a "
        "formula gets a ' in front.",
    )
    min_score: float | None = _predictions(
        None,
        "Leave out a detector's boxes, or a multi-label classifier's labels, that score lower "
        "than this. By default, it is 0.05 for boxes, 0.3 for the boxes that --draw shows, and "
        "0.5 for labels.",
        metavar="SCORE",
        ge=0,
        le=1,
    )
    draw: values.Location | None = _predictions(
        None,
        "A folder in which to write the images with a detector's boxes drawn on them.",
        metavar="DIR",
    )

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        """Raises ValueError unless exactly one of `--input` and `--data` is given.

        It also refuses `--split`, `--where` and `--true_labels` with `--input`.
        """
        if bool(self.input) == bool(self.data):
            raise ValueError("Give either --input, for image files, or --data, for a data set.")
        if self.input:
            for name in ("split", "where", "true_labels"):
                if name in self.model_fields_set:
                    raise ValueError(f"--{name} is for --data, not --input. Leave it out.")
        return self
