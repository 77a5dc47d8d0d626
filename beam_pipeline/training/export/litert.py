"""Converts a SavedModel to a LiteRT file, with quantization, named outputs and metadata."""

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
from beam_pipeline.training.data.reader import open_reader
from beam_pipeline.training.export import mediapipe
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector.network import PREDICTIONS

_log = logging.getLogger(__name__)

_IMAGES_TO_CALIBRATE = 200


def convert(saved_model: str, options: ExportOptions, card: ModelCard) -> bytes:
    """Returns the SavedModel as a LiteRT flatbuffer, quantized as the options ask."""
    images = []
    if options.data and options.quantize == "full_int8":
        images = _calibration_images(options.data, card)
    with _explaining_converter_errors(options.model_dir):
        converter = _converter(saved_model)
        if options.quantize != "none":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if options.quantize == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if images:
            data = _convert_to_integers(saved_model, converter, images)
        else:
            data = converter.convert()
    model = flatbuffer_utils.read_model_from_bytearray(data)
    # Each output tensor takes its name from the signature.
    for output in model.signatureDefs[0].outputs:
        model.subgraphs[0].tensors[output.tensorIndex].name = output.name
    if options.metadata == "mediapipe":
        mediapipe.add_metadata(model, card)
    return flatbuffer_utils.convert_object_to_bytearray(model)


def _converter(saved_model: str) -> Any:
    """Returns a LiteRT converter for the default serving signature of a SavedModel."""
    signature = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    return tf.lite.TFLiteConverter.from_saved_model(saved_model, [signature])


def _calibration_images(data: str, card: ModelCard) -> list[np.ndarray]:
    """Returns batches of one image each, from the training splits if the data set has any."""
    stats = files.read_stats(data)
    has_only_held_out_splits = all(name in (VALIDATION, TEST) for name in stats.splits)
    if has_only_held_out_splits:
        names = list(stats.splits)
    else:
        names, _ = splits.for_training(data, stats, None)
    batches = open_reader(
        data, names, 1, training=True, fields=["image"], workers=0, **card.reader_arguments()
    )
    count = min(_IMAGES_TO_CALIBRATE, batches.count)
    _log.info("Calibrating on %d images of %s.", count, data)
    return [batch["image"] for batch in itertools.islice(batches, count)]


def _convert_to_integers(saved_model: str, converter: Any, images: list[np.ndarray]) -> bytes:
    """Returns the model with int8 weights and activations, with ranges calibrated on the images.

    A detector's last layers and its decoding stay in floats. Only the quantization debugger can
    leave nodes out, so it does the conversion.
    """
    float_nodes = _nodes_to_keep_in_floats(saved_model)
    converter.representative_dataset = lambda: ([image] for image in images)
    debugger = tf.lite.experimental.QuantizationDebugger(
        converter=converter,
        debug_dataset=converter.representative_dataset,
        debug_options=tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=float_nodes),
    )
    return debugger.get_nondebug_quantized_model()


def _nodes_to_keep_in_floats(saved_model: str) -> list[str]:
    """Returns the nodes of a detector's last layers and all after them.

    A classifier has none.
    """
    float_model = _converter(saved_model).convert()
    graph = flatbuffer_utils.read_model_from_bytearray(float_model).subgraphs[0]
    tensor_names = [tensor.name.decode() for tensor in graph.tensors]
    nodes = []
    for operator in graph.operators:
        nodes += [tensor_names[index] for index in operator.outputs]
    last_layers = [name for name in nodes if f"/{PREDICTIONS}" in name]
    if not last_layers:
        return []
    decoding_start = nodes.index(last_layers[-1]) + 1
    return last_layers + nodes[decoding_start:]


@contextlib.contextmanager
def _explaining_converter_errors(model_dir: str) -> Iterator[None]:
    """Mutes the converter's logs within the block, and turns any error into a `DataError`."""
    try:
        with backend.native_logs_muted(), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # The converter's exception class is not public.
        cause = " ".join(str(error).split())[-300:]
        raise DataError(
            f"LiteRT cannot run the model in {model_dir}: {cause}\n"
            "Train on another --backbone, or export with --format saved_model."
        ) from None
