"""Keeps large elements of a local run in a temporary file.

Beam's local runner holds every element that has crossed a stage until the run ends.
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

_SMALLEST_TO_SPILL = 4096
# No packed value starts as a reference does. Its offset and its length follow.
_MARK, _PLACE = b"\0", struct.Struct("<QQ")
_ATTRIBUTE = "_shardwright_spill"


class _File:
    def __init__(self) -> None:
        self._lock, self._descriptor, self._size = threading.Lock(), -1, 0

    def __call__(self, data: bytes) -> bytes:
        """Exchanges a value for a reference to it, or a reference for its value."""
        if data.startswith(_MARK):
            offset, length = _PLACE.unpack(data[1:])
            return os.pread(self._descriptor, length, offset)
        # Where there is no room for it, it stays in memory.
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor < 0:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            if os.pwrite(self._descriptor, data, self._size) == len(data):
                self._size += len(data)
                return _MARK + _PLACE.pack(self._size - len(data), len(data))
        return data


class Spill:
    """In any other process than the caller's, and on other runners, it changes nothing."""

    def __init__(self, pipeline: beam.Pipeline) -> None:
        if not hasattr(pipeline, _ATTRIBUTE):
            is_local = isinstance(pipeline.runner, FnApiRunner) and hasattr(os, "pread")
            setattr(pipeline, _ATTRIBUTE, Relay(_File() if is_local else None))
        self._file: Relay = getattr(pipeline, _ATTRIBUTE)

    def put(self, data: bytes) -> bytes:
        is_spilled = len(data) >= _SMALLEST_TO_SPILL and self._file.is_connected
        return self._file.send(data) if is_spilled else data

    def get(self, element: bytes) -> bytes:
        return self._file.send(element) if element.startswith(_MARK) else element
