"""Builds a model's serving graph and exports it.

Keras must be running on TensorFlow.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.config.export import ExportOptions
from beam_pipeline.training import model_folder
from beam_pipeline.training.export import boxes, files, litert, scoring
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector.decode import BoxDecoder

_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


class Exported(NamedTuple):
    """A summary of a finished export, for the command to print."""

    # The size of the export in bytes.
    size: int
    # The path of the labels file.
    labels: str
    # The name, dtype and shape of the input and of each output, as text.
    input: str
    outputs: list[str]
    # None if the export was not scored.
    scores: scoring.Comparison | None


def export(options: ExportOptions, card: ModelCard) -> Exported:
    """Writes the model as a LiteRT file or a SavedModel, and returns a summary.

    With `--data`, a LiteRT file is scored first, and the export stops if it scores much lower than
    the model.
    """
    model = model_folder.load_model(options.model_dir, card)
    is_litert = options.format == "litert"
    # Phones take one image at a time, and their accelerators need static shapes.
    batch_size = 1 if is_litert else None
    shape = (batch_size, card.height, card.width, card.channels)
    archive = keras.export.ExportArchive()
    archive.track(model)
    serving = _serving_function(model, card, options)
    endpoint = archive.add_endpoint(_SIGNATURE, serving, [tf.TensorSpec(shape, tf.uint8, "images")])
    scores = None
    with tempfile.TemporaryDirectory() as scratch:
        archive.write_out(scratch, verbose=False)
        if is_litert:
            flatbuffer = litert.convert(scratch, options, card)
            file = files.append_extra_files(flatbuffer, card)
            if options.data:
                scores = scoring.compare(options, card, serving, file)
            labels = files.write_litert(options.output, file, card)
        else:
            labels = files.write_saved_model(options.output, Path(scratch), card)
    function = endpoint.get_concrete_function()
    entries = [storage.stat(options.output)] if is_litert else storage.walk(options.output)
    outputs = sorted(function.structured_outputs.items())
    return Exported(
        size=sum(entry.size for entry in entries if entry),
        labels=labels,
        input=_describe_tensor("images", function.inputs[0]),
        outputs=[_describe_tensor(name, tensor) for name, tensor in outputs],
        scores=scores,
    )


def _serving_function(
    model: keras.Model, card: ModelCard, options: ExportOptions
) -> Callable[[Any], Any]:
    """Returns the function to export, from a batch of uint8 images to its named outputs."""
    if card.kind == "classifier":
        name = "target" if card.target else "scores"
        return lambda images: {name: model(images, training=False)}
    limits = options.model_dump(include={"max_detections", "min_score"})
    decoder = BoxDecoder.for_model(card, model, **limits)

    def detect(images: Any) -> dict[str, Any]:
        predictions = model(images, training=False)
        detections = boxes.decode_batch(decoder, predictions)
        if options.metadata == "mediapipe":
            return {name: tf.cast(value, tf.float32) for name, value in detections.items()}
        return detections

    return detect


def _describe_tensor(name: str, tensor: Any) -> str:
    sides = ", ".join("batch" if side is None else str(side) for side in tensor.shape)
    return f"{name}, {tensor.dtype.name} [{sides}]"
