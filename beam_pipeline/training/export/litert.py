"""From a SavedModel to LiteRT's file: quantized, with named outputs, and with metadata."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.tools import flatbuffer_utils

from beam_pipeline.config.export import ExportOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TEST, VALIDATION
from beam_pipeline.training import backend, splits
from beam_pipeline.training.data import files
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.export import mediapipe
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector.network import PREDICTIONS

_log = logging.getLogger(__name__)

_IMAGES_TO_CALIBRATE = 200


def converted(saved_model: str, options: ExportOptions, card: ModelCard) -> bytes:
    images = []
    if options.data and options.quantize == "full_int8":
        images = _calibration_images(options.data, card)
    with _explained(options.model_dir):
        converter = _converter(saved_model)
        if options.quantize != "none":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if options.quantize == "float16":
            converter.target_spec.supported_types = [tf.float16]
        data = _in_integers(saved_model, converter, images) if images else converter.convert()
    model = flatbuffer_utils.read_model_from_bytearray(data)
    for output in model.signatureDefs[0].outputs:
        model.subgraphs[0].tensors[output.tensorIndex].name = output.name
    if options.metadata == "mediapipe":
        mediapipe.describe(model, card)
    return flatbuffer_utils.convert_object_to_bytearray(model)


def _converter(saved_model: str) -> Any:
    signature = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    return tf.lite.TFLiteConverter.from_saved_model(saved_model, [signature])


def _calibration_images(data: str, card: ModelCard) -> list[np.ndarray]:
    stats = files.read_stats(data)
    held_out = all(name in (VALIDATION, TEST) for name in stats.splits)
    names = list(stats.splits) if held_out else splits.for_training(data, stats, None)[0]
    batches = load(data, names, 1, training=True, fields=["image"], **card.reading())
    count = min(_IMAGES_TO_CALIBRATE, batches.count)
    _log.info("Calibrating on %d images of %s.", count, data)
    return [batch["image"] for batch in itertools.islice(batches.as_numpy_iterator(), count)]


def _in_integers(saved_model: str, converter: Any, images: list[np.ndarray]) -> bytes:
    """A detector's last layers and its decoding stay in floats, which only the debugger allows."""
    in_floats = _converter(saved_model).convert()
    graph = flatbuffer_utils.read_model_from_bytearray(in_floats).subgraphs[0]
    names = [tensor.name.decode() for tensor in graph.tensors]
    steps = [names[place] for step in graph.operators for place in step.outputs]
    last_layers = [name for name in steps if f"/{PREDICTIONS}" in name]
    spared = last_layers and last_layers + steps[steps.index(last_layers[-1]) + 1 :]
    converter.representative_dataset = lambda: ([image] for image in images)
    debugger = tf.lite.experimental.QuantizationDebugger(
        converter=converter,
        debug_dataset=converter.representative_dataset,
        debug_options=tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=spared),
    )
    return debugger.get_nondebug_quantized_model()


@contextlib.contextmanager
def _explained(model_dir: str) -> Iterator[None]:
    try:
        with backend.native_logs_muted(), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # Its class is not public.
        cause = " ".join(str(error).split())[-300:]
        raise DataError(
            f"LiteRT cannot run the model in {model_dir}: {cause}\n"
            "Train on another --backbone, or export with --format saved_model."
        ) from None
