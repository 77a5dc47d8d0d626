"""The exported graph. Keras must be running on TensorFlow."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.config.export import ExportOptions
from beam_pipeline.training import model_folder
from beam_pipeline.training.devices.connection import explaining_read_errors
from beam_pipeline.training.export import files, litert, scoring
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector.decode import BoxDecoder

_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


class Exported(NamedTuple):
    size: int
    labels: str
    input: str
    outputs: list[str]
    scores: scoring.Comparison | None


def export(options: ExportOptions, card: ModelCard) -> Exported:
    model = model_folder.load_model(options.model_dir, card)
    for_phones = options.format == "litert"
    # Phones take one image at a time, and their accelerators need static shapes.
    shape = (1 if for_phones else None, card.height, card.width, card.channels)
    archive = keras.export.ExportArchive()
    archive.track(model)
    serving = _serving(model, card, options)
    endpoint = archive.add_endpoint(_SIGNATURE, serving, [tf.TensorSpec(shape, tf.uint8, "images")])
    scores = None
    with tempfile.TemporaryDirectory() as scratch, explaining_read_errors():
        archive.write_out(scratch, verbose=False)
        if for_phones:
            file = files.with_companions(litert.converted(scratch, options, card), card)
            if options.data:
                scores = scoring.compare(options, card, serving, file)
            labels = files.write_litert(options.output, file, card)
        else:
            labels = files.write_saved_model(options.output, Path(scratch), card)
    function = endpoint.get_concrete_function()
    entries = [storage.stat(options.output)] if for_phones else storage.walk(options.output)
    return Exported(
        size=sum(entry.size for entry in entries if entry),
        labels=labels,
        input=_described("images", function.inputs[0]),
        outputs=[_described(*item) for item in sorted(function.structured_outputs.items())],
        scores=scores,
    )


def _serving(model: keras.Model, card: ModelCard, options: ExportOptions) -> Callable[[Any], Any]:
    if card.kind == "classifier":
        return lambda images: {"scores": model(images, training=False)}
    limits = options.model_dump(include={"max_detections", "min_score"})
    decoder = BoxDecoder.of(card, model, **limits)

    def detect(images: Any) -> dict[str, Any]:
        predictions = model(images, training=False)
        found = decoder.batch(predictions)
        if options.metadata == "mediapipe":
            return {name: tf.cast(value, tf.float32) for name, value in found.items()}
        return found

    return detect


def _described(name: str, tensor: Any) -> str:
    sides = ", ".join("batch" if side is None else str(side) for side in tensor.shape)
    return f"{name}, {tensor.dtype.name} [{sides}]"
