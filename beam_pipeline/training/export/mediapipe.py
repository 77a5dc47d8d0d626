"""The metadata that MediaPipe's tasks read: TensorFlow Lite's `ModelMetadata`, version 1.2.

MediaPipe's own writers do not import from its wheel. A table here is a dict by field number.
"""

from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from beam_pipeline.training.export.files import LABELS
from beam_pipeline.training.model_folder import ModelCard

_Table = dict[int, Any]
# By the signature's names, in MediaPipe's order.
_DETECTOR_OUTPUTS = {
    "boxes": "location",
    "classes": "category",
    "scores": "score",
    "count": "number of detections",
}


class _Byte(NamedTuple):
    """An enum's value, or the kind of a union's."""

    value: int


_FEATURES: _Table = {0: _Byte(1), 1: {}}
_RGB_IMAGE: _Table = {0: _Byte(2), 1: {0: _Byte(1)}}
# Edges, as shares of the image. The order gives the places of left, top, right and bottom.
_BOXES: _Table = {0: _Byte(3), 1: {0: np.array([1, 0, 3, 2], "uint32"), 1: _Byte(1)}}
_LABELS_OF_AN_AXIS, _LABELS_OF_VALUES = _Byte(2), _Byte(3)


def describe(model: Any, card: ModelCard) -> None:
    """Changes LiteRT's `ModelT`, which must later get the labels appended."""
    graph: _Table = {2: [_tensor("image", _RGB_IMAGE)]}
    if card.kind == "classifier":
        graph[3] = [_tensor("score", _FEATURES, _LABELS_OF_AN_AXIS)]
    else:
        places = {each.name.decode(): each.tensorIndex for each in model.signatureDefs[0].outputs}
        model.subgraphs[0].outputs = [places[name] for name in _DETECTOR_OUTPUTS]
        location, category, *others = _DETECTOR_OUTPUTS.values()
        graph[3] = [_tensor(location, _BOXES), _tensor(category, _FEATURES, _LABELS_OF_VALUES)]
        graph[3] += [_tensor(name, _FEATURES) for name in others]
    builder = flatbuffers.Builder()
    builder.Finish(_built(builder, {0: card.kind, 3: [graph], 7: "1.2.0"}), b"M001")
    buffer, entry = schema.BufferT(), schema.MetadataT()
    buffer.data = np.frombuffer(builder.Output(), np.uint8)
    entry.name, entry.buffer = "TFLITE_METADATA", len(model.buffers)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or ()), entry]


def _tensor(name: str, content: _Table, labels: _Byte | None = None) -> _Table:
    return {0: name, 3: content} | ({6: [{0: LABELS, 2: labels}]} if labels else {})


def _built(builder: Any, value: Any) -> int:
    """The value's offset. What a table or a list refers to must be built before it."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_built(builder, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    fields = {n: v if isinstance(v, _Byte) else _built(builder, v) for n, v in value.items()}
    builder.StartObject(max(fields, default=-1) + 1)
    for number, field in fields.items():
        if isinstance(field, _Byte):
            builder.PrependUint8Slot(number, field.value, 0)
        else:
            builder.PrependUOffsetTRelativeSlot(number, field, 0)
    return builder.EndObject()
