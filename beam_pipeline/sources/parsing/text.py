"""Text files, as editors and spreadsheets on any system save them."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from typing import IO

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.storage.local import explained

LONGEST_LINE = 4_000_000

# Whether a stream is UTF-8 shows only at its first accent, which may be gigabytes in.
_ELSE_WINDOWS = "shardwright-windows-1252"
codecs.register_error(
    _ELSE_WINDOWS,
    lambda e: (e.object[e.start : e.end].decode("cp1252", "replace"), e.end),  # type: ignore[union-attr]
)


def _as_text(stream: IO[bytes]) -> IO[str]:
    """Every kind of line end reads as a newline."""
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, _ELSE_WINDOWS)


def decode(data: bytes) -> str:
    return _as_text(io.BytesIO(data)).read()


@contextlib.contextmanager
def opened(path: str) -> Iterator[IO[str]]:
    with storage.open_stream(path) as stream, explained("read", path):
        yield _as_text(stream)


def lines(path: str) -> Iterator[str]:
    with opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), start=1):
            if len(line) > LONGEST_LINE:
                raise DataError(
                    f"{path}, line {number}: it is over {LONGEST_LINE:,} characters long.\n"
                    "Put each row on a line of its own."
                )
            # Files that were joined with `cat` have a byte order mark at each seam.
            yield line.lstrip("\ufeff")
