"""Checks an export's options, and writes the exported model with its labels.

This module imports no heavy library.
"""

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
_GRAPH_FILE = "saved_model.pb"
# Where a SavedModel keeps files that TensorFlow itself does not read.
_EXTRAS_FOLDER = "assets.extra"
# Bytes 4 to 8 of every LiteRT file.
_LITERT_IDENTIFIER = b"TFL3"


def check(options: ExportOptions, card: ModelCard) -> None:
    """Raises an error, or stops to ask, if the model cannot be exported with these options."""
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
    if options.metadata == "mediapipe" and card.target:
        raise UsageError(
            f"The model in {options.model_dir} predicts a number, and MediaPipe has no task for "
            "that.\nLeave out --metadata."
        )
    if options.metadata == "mediapipe" and card.channels != 3:
        raise UsageError(
            f"MediaPipe gives RGB, and the model in {options.model_dir} takes {card.channels} "
            "channels.\nTrain with a --backbone, or on a set with --channels 3."
        )
    if card.kind != "detector":
        for name in ("max_detections", "min_score"):
            if name in options.model_fields_set:
                raise UsageError(f"--{name} is for a detector, not a {card.kind}.\nLeave it out.")
    if options.quantize == "full_int8" and re.search("(?i)mobilenet_?v3", card.backbone or ""):
        _log.warning(
            "MobileNetV3 loses much accuracy in full_int8. --quantize int8 gives a file that is as "
            "small, without that loss."
        )
    _check_output(options.output, options.format == "litert")
    is_stretched = options.metadata == "mediapipe" and not card.sees_whole_frames
    if is_stretched and not options.data and "unscored" not in options.accept:
        raise stops.stop(
            f"MediaPipe stretches each frame to {card.size}, and the model in {options.model_dir} "
            f"learnt with {card.framing_flags}, so the export may be much worse than the model.",
            stops.accepting("unscored", "If your frames have that shape, or to take the risk"),
            advice="To measure the loss, add --data with the model's data set. To avoid it, train "
            "without --crop_fraction, on a set that was converted with --fit stretch.",
        )


def _check_output(path: str, is_litert: bool) -> None:
    """Raises `OutputError` if the export would replace anything but an earlier export."""
    if _is_replaceable(path, is_litert):
        return
    kind = "LiteRT" if is_litert else "SavedModel"
    example = "model.tflite" if is_litert else "serving/1"
    raise OutputError(
        f"{path} is in the way, and is not an earlier {kind} export.\n"
        f"Give --output a new name, such as {example}."
    )


def _is_replaceable(path: str, is_litert: bool) -> bool:
    """Returns whether `path` is absent, empty or an earlier export of the same format.

    A LiteRT file never replaces a folder, and a SavedModel never replaces a file.
    """
    file = storage.stat(path)
    if file:
        if not is_litert:
            return False
        return not file.size or storage.read(path, 0, 8)[4:] == _LITERT_IDENTIFIER
    has_children = any(storage.children(path, limit=1))
    if is_litert:
        return not has_children and not Path(path).is_dir()
    return not has_children or _holds_saved_model(path)


def _holds_saved_model(folder: str) -> bool:
    """Returns whether the folder holds an earlier export, finished or not.

    The labels are written first, so they also mark an export that was interrupted.
    """
    markers = (_GRAPH_FILE, f"{_EXTRAS_FOLDER}/{LABELS}")
    return any(storage.stat(storage.join(folder, name)) for name in markers)


def _extra_files(card: ModelCard) -> dict[str, bytes]:
    return {
        LABELS: model_folder.class_lines(card.output_names),
        model_folder.CARD: card.model_dump_json(indent=1).encode() + b"\n",
    }


def append_extra_files(model: bytes, card: ModelCard) -> bytes:
    """Returns the whole LiteRT file: the model, and then a zip of its labels and its card."""
    buffer = io.BytesIO(model)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, data in _extra_files(card).items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def write_litert(path: str, file: bytes, card: ModelCard) -> str:
    """Writes the LiteRT file with a labels file next to it, and returns the labels file's path."""
    labels = f"{path.removesuffix('.tflite')}.{LABELS}"
    storage.write(labels, model_folder.class_lines(card.output_names), replace=True)
    storage.write(path, file, replace=True)
    return labels


def write_saved_model(folder: str, local: Path, card: ModelCard) -> str:
    """Copies a local SavedModel to `folder` with its labels and card, and returns the labels' path.

    The graph file is written last, because its presence says that the model is ready.
    """
    storage.delete(storage.join(folder, _GRAPH_FILE))
    for name, data in _extra_files(card).items():
        storage.write(storage.join(folder, _EXTRAS_FOLDER, name), data, replace=True)
    local_files = [path for path in local.rglob("*") if path.is_file()]
    graph_last = sorted(local_files, key=lambda file: file.name == _GRAPH_FILE)
    for file in graph_last:
        storage.copy(str(file), storage.join(folder, file.relative_to(local).as_posix()))
    return storage.join(folder, _EXTRAS_FOLDER, LABELS)
