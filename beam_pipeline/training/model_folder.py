"""A model's folder, local or gs://. Reading its card imports no heavy library."""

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

FORMAT_VERSION = 2
CARD = "model.json"
MODEL = "model.keras"
CLASSES = "classes.txt"
METRICS = "metrics.json"
CURVES = "curves.png"
SAMPLES = "samples.png"
TRAINED_ON = "trained_on.npy"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
# The card goes first when they are deleted, and last when they are written.
RESULTS = (CARD, MODEL, CLASSES, METRICS, CURVES, SAMPLES, TRAINED_ON)


class ModelCard(BaseModel):
    """`model.json`: all that predict and export need beside `model.keras`."""

    format_version: int = 1
    kind: Literal["classifier", "vae", "detector"]
    classes: list[str] = []
    width: PositiveInt
    height: PositiveInt
    channels: int = 3
    # How an image of another shape is brought to this one.
    fit: Literal["crop", "pad", "stretch"] = "crop"
    multi_label: bool = False
    label_offset: int = 0
    object_ids: list[int] = []
    backbone: str | None = None
    # The options with which the converter prepared the training images.
    pictures: dict[str, Any] = {}
    # What the model takes in place of images.
    features: FeatureMap | None = None
    # The folders of the folds' models, where this one has none of its own.
    members: list[Annotated[str, Field(pattern=r"^fold\d+$")]] = []
    # Whatever else one kind of model needs.
    details: dict[str, Any] = {}

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)

    @property
    def field(self) -> str:
        """Of a batch, the one that the model takes."""
        return "features" if self.features else "image"

    def reading(self) -> dict[str, Any]:
        """The arguments of `load` that give images as the model takes them."""
        if self.features:
            return {}
        return {"image_size": self.size, "channels": self.channels, "fit": self.fit}


def read_card(folder: str) -> ModelCard:
    path = storage.join(folder, CARD)
    if not storage.stat(path):
        if {CHECKPOINTS, fold_name(0)} & set(storage.children(folder, limit=1000).folders):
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
        check_version(path, fields["format_version"], FORMAT_VERSION)
        return ModelCard.model_validate(fields)
    except (ValidationError, ValueError, KeyError, TypeError):
        raise DataError(
            f"{path} is damaged, or not Shardwright's.\nRun the same train command again."
        ) from None


def write(folder: str, name: str, data: bytes) -> None:
    storage.write(storage.join(folder, name), data, replace=True)


def write_json(folder: str, name: str, value: Any) -> None:
    write(folder, name, json.dumps(value, indent=1).encode() + b"\n")


def class_lines(classes: list[str]) -> bytes:
    """One line for each class, even for a name with a line break. The card has exact names."""
    return "".join(" ".join(name.splitlines()) + "\n" for name in classes).encode()


def save_model(folder: str, model: Any, card: ModelCard) -> None:
    """Saves it in float32, so that it runs and exports anywhere."""
    with tempfile.TemporaryDirectory() as scratch:
        saved, final = (os.path.join(scratch, f"{name}.keras") for name in ("saved", "final"))
        model.save(saved)
        _rewrite_policy(saved, final, "mixed_bfloat16", "float32")
        storage.copy(final, storage.join(folder, MODEL))
    save_card(folder, card)


def save_card(folder: str, card: ModelCard) -> None:
    if card.classes:
        write(folder, CLASSES, class_lines(card.classes))
    write_json(folder, CARD, card.model_dump(mode="json") | {"format_version": FORMAT_VERSION})


def _rewrite_policy(source: str, target: str, old: str, new: str) -> None:
    """Mixed precision keeps float32 weights, so only the layers' settings differ."""
    with zipfile.ZipFile(source) as before, zipfile.ZipFile(target, "w") as after:
        for name in before.namelist():
            data = before.read(name)
            if name == "config.json":
                data = data.replace(f'"{old}"'.encode(), f'"{new}"'.encode())
            after.writestr(name, data)


def check_one_answer(folder: str, card: ModelCard) -> None:
    if card.members and card.kind != "classifier":
        raise UsageError(
            f"{folder} holds a {card.kind} for each fold, and only classifiers are averaged.\n"
            f"Name one, as in --model_dir {storage.join(folder, card.members[0])}"
        )


def load_model(folder: str, card: ModelCard) -> Any:
    """In float32. Of several folds, one model that gives the mean of their probabilities."""
    import keras

    if not card.members:
        return _load(folder)
    members = [_load(storage.join(folder, name)) for name in card.members]
    for member, name in zip(members, card.members, strict=True):
        member.name = name
    inputs = keras.Input(members[0].input.shape[1:], dtype=members[0].input.dtype)
    mean = keras.layers.Average(dtype="float32")([member(inputs) for member in members])
    return keras.Model(inputs, mean)


def _load(folder: str) -> Any:
    """In Keras's safe mode: a model file runs no code of its own."""
    import keras

    path = storage.join(folder, MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(scratch, MODEL)
        storage.copy(path, copy, durable=False)
        try:
            return keras.saving.load_model(copy, compile=False)
        except (ValueError, TypeError, OSError, KeyError, zipfile.BadZipFile) as error:
            cause = " ".join(str(error).replace(copy, path).split())[:200]
            raise DataError(
                f"Cannot load {path}: {cause}\nRun the same train command again to rewrite it."
            ) from None
