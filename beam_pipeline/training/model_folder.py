"""Reads and writes the files of a model's folder, which is local or in a bucket.

Reading the model's card imports no heavy library.
"""

import json
import os
import tempfile
import zipfile
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from beam_pipeline import storage
from beam_pipeline.dataset.stats import FeatureMap
from beam_pipeline.errors import DataError, UsageError, check_version
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import fold_name
from beam_pipeline.training import backend

FORMAT_VERSION = 2
# The format of a regression model's card. Earlier releases would take the model for a classifier.
_FORMAT_WITH_TARGET = 3
CARD = "model.json"
MODEL = "model.keras"
CLASSES = "classes.txt"
METRICS = "metrics.json"
CURVES = "curves.png"
SAMPLES = "samples.png"
TRAINED_ON = "trained_on.npy"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
# The files of a finished run. The card is the first to be deleted and the last to be written, so a
# folder that has a card is complete.
RESULTS = (CARD, MODEL, CLASSES, METRICS, CURVES, SAMPLES, TRAINED_ON)


class Target(BaseModel):
    """The number that a regression model predicts, with its spread over the training images."""

    column: str
    mean: float
    std: float = Field(gt=0)


class TrainingData(BaseModel):
    """The version of the data set that a model trained on, and the view of it."""

    # None if an earlier release wrote the data set, and its version was too costly to derive.
    version: str | None
    # The version without the attached columns, if the data set had any.
    records_version: str | None = None
    # The splits, with any slices.
    splits: list[str]
    where: str | None
    # The number of training images. It is None for the parent of several folds' models.
    count: int | None


class ModelCard(BaseModel):
    """The content of `model.json`: all that `predict` and `export` need besides `model.keras`."""

    format_version: int = 1
    kind: Literal["classifier", "vae", "detector"]
    classes: list[str] = []
    # A classifier with a target has a regression head, and no classes.
    target: Target | None = None
    # None in the folders of earlier releases.
    data: TrainingData | None = None
    width: PositiveInt
    height: PositiveInt
    channels: int = 3
    # How an image of another shape is brought to this width and height.
    fit: Literal["crop", "pad", "stretch"] = "crop"
    # The share of each side, around the centre, that the model is shown outside training.
    crop_fraction: float = Field(1.0, gt=0, le=1)
    multi_label: bool = False
    label_offset: int = 0
    object_ids: list[int] = []
    backbone: str | None = None
    # The options with which the converter prepared the training images.
    pictures: dict[str, Any] = {}
    # The features that the model takes in place of images, if it was trained on a feature set.
    features: FeatureMap | None = None
    # After `--fold all`, the subfolders that hold the folds' models. This folder then has no model.
    members: list[Annotated[str, Field(pattern=r"^fold\d+$")]] = []
    # Settings that only one kind of model has, such as a detector's anchors.
    details: dict[str, Any] = {}

    @property
    def size(self) -> Size:
        """Returns the size of the images that the model takes."""
        return Size(self.width, self.height)

    @property
    def output_names(self) -> list[str]:
        """Returns the classes or, for a regression model, the name of its target's column."""
        return [self.target.column] if self.target else self.classes

    @property
    def input_field(self) -> str:
        """Returns the name of the batch field that the model takes as its input."""
        return "features" if self.features else "image"

    def reader_arguments(self) -> dict[str, Any]:
        """Returns the arguments of `open_reader` that give images as the model is scored on."""
        if self.features:
            return {}
        return {
            "image_size": self.size,
            "channels": self.channels,
            "fit": self.fit,
            "crop_fraction": self.crop_fraction,
        }

    @property
    def sees_whole_frames(self) -> bool:
        """Returns whether the model takes each whole image stretched, as MediaPipe gives it."""
        return self.fit == "stretch" and self.crop_fraction == 1

    @property
    def framing_flags(self) -> str:
        """Returns the flags that say how an image is brought to the model's size."""
        if self.crop_fraction == 1:
            return f"--fit {self.fit}"
        return f"--fit {self.fit} --crop_fraction {self.crop_fraction:g}"


def read_card(folder: str) -> ModelCard:
    """Returns a model's card, or raises `DataError` if it is missing or damaged."""
    path = storage.join(folder, CARD)
    if not storage.stat(path):
        subfolders = storage.children(folder, limit=1000).folders
        if CHECKPOINTS in subfolders or fold_name(0) in subfolders:
            raise DataError(
                f"{folder} has no {CARD}: its training has not finished.\n"
                "Wait for it, or run the same train command again."
            )
        raise DataError(
            f"{folder} has no {CARD}, so it holds no trained model.\n"
            "Give the folder that was the --model_dir of `shardwright train`."
        )
    try:
        fields = json.loads(storage.read(path))
        check_version(path, fields["format_version"], _FORMAT_WITH_TARGET)
        return ModelCard.model_validate(fields)
    except (ValidationError, ValueError, KeyError, TypeError):
        raise DataError(
            f"{path} is damaged, or not Shardwright's.\nRun the same train command again."
        ) from None


def write(folder: str, name: str, data: bytes) -> None:
    """Writes a file in the model's folder, and replaces any file of that name."""
    storage.write(storage.join(folder, name), data, replace=True)


def write_json(folder: str, name: str, value: Any) -> None:
    """Writes a value as a JSON file in the model's folder, and replaces any file of that name."""
    write(folder, name, json.dumps(value, indent=1).encode() + b"\n")


def class_lines(classes: list[str]) -> bytes:
    """Returns the content of a labels file, which has one line for each class.

    A line break in a name becomes a space. The card has the exact names.
    """
    return "".join(" ".join(name.splitlines()) + "\n" for name in classes).encode()


def save_model(folder: str, model: Any, card: ModelCard) -> None:
    """Saves the model and then its card.

    The model is saved in float32, so that it runs and exports anywhere.
    """
    with tempfile.TemporaryDirectory() as scratch:
        saved = os.path.join(scratch, "saved.keras")
        final = os.path.join(scratch, "final.keras")
        model.save(saved)
        _rewrite_policy(saved, final, "mixed_bfloat16", "float32")
        storage.copy(final, storage.join(folder, MODEL))
    save_card(folder, card)


def save_card(folder: str, card: ModelCard) -> None:
    """Writes `classes.txt` if the model has classes, and then `model.json`."""
    if card.classes:
        write(folder, CLASSES, class_lines(card.classes))
    version = _FORMAT_WITH_TARGET if card.target else FORMAT_VERSION
    content = card.model_dump(mode="json")
    content["format_version"] = version
    if card.data and not card.data.records_version:
        del content["data"]["records_version"]
    write_json(folder, CARD, content)


def _rewrite_policy(source: str, target: str, old: str, new: str) -> None:
    """Copies a `.keras` file with its layers' dtype policy changed from `old` to `new`.

    Mixed precision keeps float32 weights, so only the layers' settings need to change.
    """
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(target, "w") as rewritten:
        for name in original.namelist():
            data = original.read(name)
            if name == "config.json":
                data = data.replace(f'"{old}"'.encode(), f'"{new}"'.encode())
            rewritten.writestr(name, data)


def check_folds_can_be_averaged(folder: str, card: ModelCard) -> None:
    """Raises `UsageError` if the folder has a model for each fold and they cannot be averaged."""
    if card.members and card.kind != "classifier":
        raise UsageError(
            f"{folder} holds a {card.kind} for each fold, and only classifiers are averaged.\n"
            f"Name one, as in --model_dir {storage.join(folder, card.members[0])}"
        )


def load_model(folder: str, card: ModelCard) -> Any:
    """Returns the folder's Keras model, in float32.

    If the folder holds a model for each fold, the result is one model that gives the mean of their
    outputs.
    """
    import keras

    if not card.members:
        return _load_single_model(folder)
    members = [_load_single_model(storage.join(folder, name)) for name in card.members]
    for member, name in zip(members, card.members, strict=True):
        member.name = name
    inputs = keras.Input(members[0].input.shape[1:], dtype=members[0].input.dtype)
    mean = keras.layers.Average(dtype="float32")([member(inputs) for member in members])
    return keras.Model(inputs, mean)


def load_keras_file(path: str) -> Any:
    """Returns the model in a local `.keras` file.

    It is loaded in Keras's safe mode, in which the file can run no code of its own.
    """
    import keras

    with zipfile.ZipFile(path) as archive:
        if b'"module": "keras_hub' in archive.read("config.json"):
            backend.import_keras_hub("A model with a keras-hub backbone")
    return keras.saving.load_model(path, compile=False)


def _load_single_model(folder: str) -> Any:
    """Returns the model in `model.keras`, or raises `DataError` if Keras cannot load it."""
    path = storage.join(folder, MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(scratch, MODEL)
        storage.copy(path, copy, durable=False)
        try:
            return load_keras_file(copy)
        except (ValueError, TypeError, OSError, KeyError, zipfile.BadZipFile) as error:
            cause = " ".join(str(error).replace(copy, path).split())[:200]
            raise DataError(
                f"Cannot load {path}: {cause}\nRun the same train command again to rewrite it."
            ) from None
