"""A model's folder, local or gs://. Reading its card imports no heavy library."""

import json
import os
import tempfile
import zipfile
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from beam_pipeline import storage
from beam_pipeline.errors import DataError, check_version
from beam_pipeline.sample.geometry import Size

FORMAT_VERSION = 1
CARD = "model.json"
MODEL = "model.keras"
CLASSES = "classes.txt"
METRICS = "metrics.json"
CURVES = "curves.png"
SAMPLES = "samples.png"
CHECKPOINTS = "checkpoints"
# The card goes first when they are deleted, and last when they are written.
RESULTS = (CARD, MODEL, CLASSES, METRICS, CURVES, SAMPLES)


class ModelCard(BaseModel):
    """`model.json`: all that predict and export need beside `model.keras`."""

    format_version: int = FORMAT_VERSION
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
    # Whatever else one kind of model needs.
    details: dict[str, Any] = {}

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)

    def reading(self) -> dict[str, Any]:
        """The arguments of `load` that give images as the model takes them."""
        return {"image_size": self.size, "channels": self.channels, "fit": self.fit}


def read_card(folder: str) -> ModelCard:
    path = storage.join(folder, CARD)
    if not storage.stat(path):
        if CHECKPOINTS in storage.children(folder, limit=1000).folders:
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
    """Saves it without its optimizer, and in float32, so that it runs and exports anywhere."""
    with tempfile.TemporaryDirectory() as scratch:
        saved, final = (os.path.join(scratch, f"{name}.keras") for name in ("saved", "final"))
        training_state = getattr(model, "optimizer", None), model.compiled
        model.optimizer, model.compiled = None, False
        try:
            model.save(saved)
        finally:
            model.optimizer, model.compiled = training_state
        _rewrite_policy(saved, final, "mixed_bfloat16", "float32")
        storage.copy(final, storage.join(folder, MODEL))
    if card.classes:
        write(folder, CLASSES, class_lines(card.classes))
    write_json(folder, CARD, card.model_dump(mode="json"))


def _rewrite_policy(source: str, target: str, old: str, new: str) -> None:
    """Mixed precision keeps float32 weights, so only the layers' settings differ."""
    with zipfile.ZipFile(source) as before, zipfile.ZipFile(target, "w") as after:
        for name in before.namelist():
            data = before.read(name)
            if name == "config.json":
                data = data.replace(f'"{old}"'.encode(), f'"{new}"'.encode())
            after.writestr(name, data)


def load_model(folder: str) -> Any:
    """In float32, and in Keras's safe mode: a model file runs no code of its own."""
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
