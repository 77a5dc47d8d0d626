"""TFRecord, the default."""

import contextlib
import re
from typing import IO

from beam_pipeline.dataset import example, framing
from beam_pipeline.dataset.containers import Framing, ShardFormat, tfds

# The fifth byte of a record: its length's upper half is zero, and an Example starts with 0x0a.
_MAYBE_A_RECORD = re.compile(rb"\0(?=\0\0\0....\n)", re.DOTALL)
_BEFORE_MATCH, _PATTERN_BYTES, _SCAN_BYTES = 4, 13, 2**14


def _find(stream: IO[bytes], offset: int) -> None:
    """The next place where both checksums hold."""
    stream.seek(offset)
    while len(window := stream.read(_SCAN_BYTES)) >= _PATTERN_BYTES:
        for match in _MAYBE_A_RECORD.finditer(window, _BEFORE_MATCH):
            start = stream.seek(offset + match.start() - _BEFORE_MATCH)
            with contextlib.suppress(framing.FramingError):
                next(framing.read_payloads(stream))
                stream.seek(start)
                return
        offset = stream.seek(offset + len(window) - _PATTERN_BYTES + 1)


FRAMING = Framing(
    lambda features, schema: framing.frame(example.serialize(features)),
    framing.checked_payload,
    framing.read_payloads,
    _find,
)
FORMAT = ShardFormat(FRAMING, tfds.side_files)
