"""The TFRecord container, which is the default."""

import contextlib
import re
from typing import IO

from beam_pipeline.dataset import example, framing
from beam_pipeline.dataset.containers import Framing, ShardFormat, tfds
from beam_pipeline.sample.schema import Schema

# Matches at what may be the fifth byte of a record. The upper four bytes of a record's length are
# zero, four bytes of checksum follow, and an Example starts with the byte 0x0a.
_MAYBE_A_RECORD = re.compile(rb"\0(?=\0\0\0....\n)", re.DOTALL)
# How many of a record's bytes come before the match.
_BYTES_BEFORE_MATCH = 4
# How many of a record's first bytes must be in the window for the pattern to match.
_PATTERN_BYTES = 13
_WINDOW_BYTES = 2**14


def _serialize(features: example.Features, schema: Schema) -> bytes:
    """Returns the features as a serialized `tf.train.Example` in TFRecord framing."""
    return framing.frame_payload(example.serialize(features))


def _seek_to_record(stream: IO[bytes], offset: int) -> None:
    """Moves the stream to the first position from `offset` on where both checksums are right."""
    stream.seek(offset)
    while True:
        window = stream.read(_WINDOW_BYTES)
        window_length = len(window)
        if window_length < _PATTERN_BYTES:
            return
        for match in _MAYBE_A_RECORD.finditer(window, _BYTES_BEFORE_MATCH):
            start = stream.seek(offset + match.start() - _BYTES_BEFORE_MATCH)
            with contextlib.suppress(framing.FramingError):
                next(framing.read_payloads(stream))
                stream.seek(start)
                return
        # The windows overlap, so that a record that starts near the end of one is not missed.
        offset = stream.seek(offset + window_length - _PATTERN_BYTES + 1)


FRAMING = Framing(
    serialize_record=_serialize,
    payload=framing.checked_payload,
    payloads=framing.read_payloads,
    find=_seek_to_record,
)
FORMAT = ShardFormat(framing=FRAMING, side_files=tfds.side_files)
