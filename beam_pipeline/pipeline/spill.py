"""Keeps the large elements of a local run in a temporary file.

Beam's local runner keeps every element that has crossed a stage in memory until the run ends. So a
step writes a large element to the spill file, and gives Beam only a short reference to it.
"""

import contextlib
import os
import struct
import tempfile
import threading
import weakref

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_pipeline.pipeline.relay import Relay

_MIN_BYTES_TO_SPILL = 4096
# A reference starts with this byte, which no packed value starts with.
_REFERENCE_MARK = b"\0"
# The rest of a reference says where in the spill file the value lies.
_OFFSET_AND_LENGTH = struct.Struct("<QQ")
# The attribute of a pipeline through which all of its steps share one spill file.
_PIPELINE_ATTRIBUTE = "_shardwright_spill"


class _SpillFile:
    """An append-only temporary file, which is created on the first write."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._descriptor = -1
        self._size = 0

    def __call__(self, data: bytes) -> bytes:
        """Exchanges a value for a reference to it, or a reference for its value.

        One call does both, because a `Relay` carries a single function.
        """
        if data.startswith(_REFERENCE_MARK):
            offset, length = _OFFSET_AND_LENGTH.unpack(data[1:])
            return os.pread(self._descriptor, length, offset)
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor < 0:
                self._create()
            offset = self._size
            length = len(data)
            if os.pwrite(self._descriptor, data, offset) == length:
                self._size += length
                return _REFERENCE_MARK + _OFFSET_AND_LENGTH.pack(offset, length)
        # The disk has no room for the value, so it stays in memory.
        return data

    def _create(self) -> None:
        """Opens a nameless temporary file, which is closed when this object is collected."""
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)


class Spill:
    """A step's access to the spill file of its pipeline.

    On other runners, and in any process but the one that built the graph, nothing is spilled.
    """

    def __init__(self, pipeline: beam.Pipeline) -> None:
        if not hasattr(pipeline, _PIPELINE_ATTRIBUTE):
            can_spill = isinstance(pipeline.runner, FnApiRunner) and hasattr(os, "pread")
            spill_file = _SpillFile() if can_spill else None
            setattr(pipeline, _PIPELINE_ATTRIBUTE, Relay(spill_file))
        self._file: Relay = getattr(pipeline, _PIPELINE_ATTRIBUTE)

    def put(self, data: bytes) -> bytes:
        """Spills a large packed value and returns a reference, or returns the value unchanged."""
        if len(data) >= _MIN_BYTES_TO_SPILL and self._file.is_connected:
            return self._file.send(data)
        return data

    def get(self, element: bytes) -> bytes:
        """Returns the packed value for which `put` returned `element`."""
        if element.startswith(_REFERENCE_MARK):
            return self._file.send(element)
        return element
