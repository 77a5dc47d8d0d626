"""Writes TensorBoard's event files, without TensorBoard or TensorFlow."""

import time
from collections import defaultdict
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from beam_pipeline import storage
from beam_pipeline.dataset import framing
from beam_pipeline.training import model_folder

_Field = descriptor_pb2.FieldDescriptorProto


def _build_event_class() -> Any:
    """Returns a protobuf message class with the wire format of an `Event` that holds scalars."""
    file = descriptor_pb2.FileDescriptorProto(name="event.proto", package="x")
    value = file.message_type.add(name="Value")
    value.field.add(name="tag", number=1, type=_Field.TYPE_STRING)
    value.field.add(name="simple_value", number=2, type=_Field.TYPE_FLOAT)
    summary = file.message_type.add(name="Summary")
    summary.field.add(name="value", number=1, type_name=".x.Value", label=_Field.LABEL_REPEATED)
    event = file.message_type.add(name="Event")
    event.field.add(name="wall_time", number=1, type=_Field.TYPE_DOUBLE)
    event.field.add(name="step", number=2, type=_Field.TYPE_INT64)
    event.field.add(name="summary", number=5, type_name=".x.Summary")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("x.Event"))


_Event = _build_event_class()


class EventFiles:
    """A writer of TensorBoard's event files.

    It never appends to a file, so that any storage can hold them.
    """

    def __init__(self, model_dir: str) -> None:
        self._folder = storage.join(model_dir, model_folder.TENSORBOARD)
        # The serialized events that are not written yet, by the name of their TensorBoard run.
        self._pending: dict[str, list[bytes]] = defaultdict(list)

    def add(self, step: int, values: dict[str, float]) -> None:
        """Buffers an event for each value, until the next `flush`.

        A name that starts with `val_` goes to the run `validation` without that prefix, so that it
        shares a chart with its training value.
        """
        for name, value in values.items():
            event = _Event(wall_time=time.time(), step=step)
            event.summary.value.add(tag=name.removeprefix("val_"), simple_value=value)
            run = "validation" if name.startswith("val_") else "train"
            self._pending[run].append(framing.frame_payload(event.SerializeToString()))

    def flush(self) -> None:
        """Writes the buffered events to a new file for each TensorBoard run."""
        for run, events in self._pending.items():
            name = f"events.out.tfevents.{time.time():.6f}.shardwright"
            storage.write(storage.join(self._folder, run, name), b"".join(events), replace=True)
        self._pending.clear()
