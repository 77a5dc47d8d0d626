"""Where an exported model and its labels go. This module imports no heavy library."""

import io
import logging
import re
import zipfile
from pathlib import Path

from beam_pipeline import stops, storage
from beam_pipeline.config.export import ExportOptions
from beam_pipeline.errors import OutputError, UsageError
from beam_pipeline.training import model_folder
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)

LABELS = "labels.txt"
_GRAPH = "saved_model.pb"
# Where a SavedModel keeps files that TensorFlow itself does not read.
_EXTRAS = "assets.extra"
_LITERT_MARK = b"TFL3"


def check(options: ExportOptions, card: ModelCard) -> None:
    if card.kind == "vae":
        raise UsageError(
            f"{options.model_dir} holds a VAE, and export takes a classifier or a detector.\n"
            f"Load its {model_folder.MODEL} with Keras."
        )
    if card.features:
        raise UsageError(
            f"The model in {options.model_dir} takes features, and an export takes images.\n"
            f"Train on the images, with --backbone {card.features.backbone}."
        )
    if options.metadata == "mediapipe" and card.channels != 3:
        raise UsageError(
            f"MediaPipe gives RGB, and the model in {options.model_dir} takes {card.channels} "
            "channels.\nTrain with a --backbone, or on a set with --channels 3."
        )
    if card.kind != "detector":
        for name in sorted({"max_detections", "min_score"} & options.model_fields_set):
            raise UsageError(f"--{name} is for a detector, not a {card.kind}.\nLeave it out.")
    if options.quantize == "full_int8" and re.search("(?i)mobilenet_?v3", card.backbone or ""):
        _log.warning(
            "MobileNetV3 loses much in full_int8. --quantize int8 is as small, and does not."
        )
    _check_output(options.output, options.format == "litert")
    is_stretched = options.metadata == "mediapipe" and card.fit != "stretch"
    if is_stretched and not options.data and "unscored" not in options.accept:
        raise stops.stop(
            f"MediaPipe stretches each frame to {card.size}, and the model in {options.model_dir} "
            f"learnt with --fit {card.fit}, so the export may be much worse than the model.",
            stops.accepting("unscored", "If your frames have that shape, or to take the risk"),
            advice="To measure the loss, add --data with the model's data set. To avoid it, train "
            "on a set that was converted with --fit stretch.",
        )


def _check_output(path: str, litert: bool) -> None:
    """An earlier export is replaced, and nothing else is."""
    if entry := storage.stat(path):
        free = litert and (not entry.size or storage.read(path, 0, 8)[4:] == _LITERT_MARK)
    elif litert:
        free = not any(storage.children(path, limit=1)) and not Path(path).is_dir()
    else:
        free = not any(storage.children(path, limit=1)) or _holds_saved_model(path)
    if not free:
        kind, example = ("LiteRT", "model.tflite") if litert else ("SavedModel", "serving/1")
        raise OutputError(
            f"{path} is in the way, and is no earlier {kind} export.\n"
            f"Give --output a new name, such as {example}."
        )


def _holds_saved_model(folder: str) -> bool:
    """The labels are written first, so they also mark an export that was interrupted."""
    return any(storage.stat(storage.join(folder, n)) for n in (_GRAPH, f"{_EXTRAS}/{LABELS}"))


def _companions(card: ModelCard) -> dict[str, bytes]:
    return {
        LABELS: model_folder.class_lines(card.classes),
        model_folder.CARD: card.model_dump_json(indent=1).encode() + b"\n",
    }


def with_companions(model: bytes, card: ModelCard) -> bytes:
    """Returns the whole LiteRT file, which carries the labels in a zip after the model."""
    buffer = io.BytesIO(model)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, data in _companions(card).items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def write_litert(path: str, file: bytes, card: ModelCard) -> str:
    """Writes the file with its labels beside it, and returns the path of the labels."""
    labels = f"{path.removesuffix('.tflite')}.{LABELS}"
    storage.write(labels, model_folder.class_lines(card.classes), replace=True)
    storage.write(path, file, replace=True)
    return labels


def write_saved_model(folder: str, local: Path, card: ModelCard) -> str:
    """Returns the path of the labels. The graph goes last, since its presence says "ready"."""
    storage.delete(storage.join(folder, _GRAPH))
    for name, data in _companions(card).items():
        storage.write(storage.join(folder, _EXTRAS, name), data, replace=True)
    for file in sorted(filter(Path.is_file, local.rglob("*")), key=lambda f: f.name == _GRAPH):
        storage.copy(str(file), storage.join(folder, file.relative_to(local).as_posix()))
    return storage.join(folder, _EXTRAS, LABELS)
