"""Writes the metadata that MediaPipe's tasks read: TensorFlow Lite's `ModelMetadata` 1.2.

MediaPipe's own metadata writers cannot be imported from its wheel, so this module builds the
flatbuffer itself. A flatbuffer table is written here as a dict from field number to value.
"""

from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from beam_pipeline.training.export.files import LABELS
from beam_pipeline.training.model_folder import ModelCard

_Table = dict[int, Any]
# MediaPipe's name for each output of a detector's signature, in the order that MediaPipe expects.
_DETECTOR_OUTPUTS = {
    "boxes": "location",
    "classes": "category",
    "scores": "score",
    "count": "number of detections",
}


class _Byte(NamedTuple):
    """A field of one byte: the value of an enum, or the kind of a union's value."""

    value: int


# These are `Content` tables: field 0 is the kind of the properties, and field 1 the properties.
_FEATURES: _Table = {0: _Byte(1), 1: {}}
_RGB_IMAGE: _Table = {0: _Byte(2), 1: {0: _Byte(1)}}
# A box is four edges, as fractions of the image. The array gives the indices of its left, top,
# right and bottom edge.
_BOXES: _Table = {0: _Byte(3), 1: {0: np.array([1, 0, 3, 2], "uint32"), 1: _Byte(1)}}
# The labels file names either the positions along a tensor's axis, or the tensor's values.
_LABELS_OF_AN_AXIS = _Byte(2)
_LABELS_OF_VALUES = _Byte(3)


def add_metadata(model: Any, card: ModelCard) -> None:
    """Adds MediaPipe's metadata to LiteRT's `ModelT`, and puts a detector's outputs in its order.

    The metadata refers to the labels file, which the caller must append to the serialized model.
    """
    inputs = [_tensor_metadata("image", _RGB_IMAGE)]
    if card.kind == "classifier":
        outputs = [_tensor_metadata("score", _FEATURES, _LABELS_OF_AN_AXIS)]
    else:
        signature_outputs = model.signatureDefs[0].outputs
        indices = {output.name.decode(): output.tensorIndex for output in signature_outputs}
        model.subgraphs[0].outputs = [indices[name] for name in _DETECTOR_OUTPUTS]
        outputs = [
            _tensor_metadata(_DETECTOR_OUTPUTS["boxes"], _BOXES),
            _tensor_metadata(_DETECTOR_OUTPUTS["classes"], _FEATURES, _LABELS_OF_VALUES),
            _tensor_metadata(_DETECTOR_OUTPUTS["scores"], _FEATURES),
            _tensor_metadata(_DETECTOR_OUTPUTS["count"], _FEATURES),
        ]
    subgraph = {2: inputs, 3: outputs}
    # The fields are the model's name, its subgraphs, and the oldest parser that can read it.
    metadata = {0: card.kind, 3: [subgraph], 7: "1.2.0"}
    builder = flatbuffers.Builder()
    builder.Finish(_build(builder, metadata), b"M001")

    buffer = schema.BufferT()
    buffer.data = np.frombuffer(builder.Output(), np.uint8)
    entry = schema.MetadataT()
    entry.name = "TFLITE_METADATA"
    entry.buffer = len(model.buffers)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or ()), entry]


def _tensor_metadata(name: str, content: _Table, labels: _Byte | None = None) -> _Table:
    table: _Table = {0: name, 3: content}
    if labels:
        # Field 6 lists the associated files, each with its name and its kind.
        table[6] = [{0: LABELS, 2: labels}]
    return table


def _build(builder: Any, value: Any) -> int:
    """Writes a string, array, list or table to the builder, and returns its offset.

    Everything that a table or a list refers to must be built before it.
    """
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_build(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    fields: dict[int, _Byte | int] = {}
    for number, field in value.items():
        if isinstance(field, _Byte):
            fields[number] = field
        else:
            fields[number] = _build(builder, field)
    builder.StartObject(max(fields, default=-1) + 1)
    for number, field in fields.items():
        if isinstance(field, _Byte):
            builder.PrependUint8Slot(number, field.value, 0)
        else:
            builder.PrependUOffsetTRelativeSlot(number, field, 0)
    return builder.EndObject()
