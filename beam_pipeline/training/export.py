"""`shardwright export`. Keras must be running on TensorFlow."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from beam_pipeline import storage
from beam_pipeline.config.export import ExportOptions
from beam_pipeline.errors import DataError
from beam_pipeline.training import export_files, model_folder
from beam_pipeline.training.model_folder import ModelCard

_SIGNATURE = "serving_default"


class Exported(NamedTuple):
    size: int
    labels: str
    input: str
    outputs: list[str]


def export(options: ExportOptions, card: ModelCard) -> Exported:
    model = model_folder.load_model(options.model_dir)
    litert = options.format == "litert"
    # Phones take one image at a time, and their accelerators need static shapes.
    shape = (1 if litert else None, card.height, card.width, card.channels)
    archive = keras.export.ExportArchive()
    archive.track(model)
    endpoint = archive.add_endpoint(
        _SIGNATURE, _serving(model, card, options), [tf.TensorSpec(shape, tf.uint8, "images")]
    )
    with tempfile.TemporaryDirectory() as scratch:
        archive.write_out(scratch, verbose=False)
        if litert:
            labels = export_files.write_litert(options.output, _converted(scratch, options), card)
        else:
            labels = export_files.write_saved_model(options.output, Path(scratch), card)
    function = endpoint.get_concrete_function()
    entries = [storage.stat(options.output)] if litert else storage.walk(options.output)
    return Exported(
        sum(entry.size for entry in entries if entry),
        labels,
        _described("images", function.inputs[0]),
        [_described(*item) for item in sorted(function.structured_outputs.items())],
    )


def _serving(model: keras.Model, card: ModelCard, options: ExportOptions) -> Callable[[Any], Any]:
    if card.kind == "classifier":
        return lambda images: {"scores": model(images, training=False)}
    from beam_pipeline.training.models.detector import network
    from beam_pipeline.training.models.detector.decode import BoxDecoder

    anchors = network.anchors_of(model)
    decoder = BoxDecoder(anchors, card.size, options.max_detections, options.min_score)
    return lambda images: decoder.batch(model(images, training=False))


def _converted(saved_model: str, options: ExportOptions) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(saved_model, [_SIGNATURE])
    if options.quantize != "none":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if options.quantize == "float16":
        converter.target_spec.supported_types = [tf.float16]
    try:
        return converter.convert()
    except Exception as error:  # Its class is not public.
        cause = " ".join(str(error).split())[-300:]
        raise DataError(
            f"LiteRT cannot run the model in {options.model_dir}: {cause}\n"
            "Train on another --backbone, or export with --format saved_model."
        ) from None


def _described(name: str, tensor: Any) -> str:
    sides = ", ".join("batch" if side is None else str(side) for side in tensor.shape)
    return f"{name}, {tensor.dtype.name} [{sides}]"
