"""Reads the spans of a planned shard, and verifies their bytes.

A long span is read piece by piece. Short spans, which dropped and moved records leave behind, are
read together, so that they do not cost a request each.
"""

import bisect
import contextlib
import functools
import io
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Self

from beam_pipeline import storage
from beam_pipeline.dataset import containers, framing
from beam_pipeline.encoding.parts import Span
from beam_pipeline.errors import DataError
from beam_pipeline.storage.crc import Crc32c
from beam_pipeline.storage.range_reader import RangeReader

# How many bytes are read at a time.
_REMOTE_CHUNK_BYTES = 16 * 2**20
_LOCAL_CHUNK_BYTES = 2**20
# Spans that are no longer than this are read together, up to the second number of bytes at a time.
_SHORT_SPAN_BYTES = 2**17
_SHORT_SPANS_AT_ONCE = 2**21
# One read covers two spans if the gap between them is at most this many times the second's length.
_LONGEST_GAP = 4


@dataclass(frozen=True)
class Stretch:
    """The bytes of one or more spans, end to end."""

    spans: list[Span]
    length: int
    # Reads the bytes between two offsets, which count from the start of the first span.
    read: Callable[[int, int], bytes]
    chunk_size: int

    @property
    def crc(self) -> str:
        """Returns the CRC32C of all the bytes if it is known, and otherwise ""."""
        return self.spans[0].crc if len(self.spans) == 1 else ""

    def copying_to(self, target: IO[bytes]) -> Self:
        """Returns a stretch that also writes to `target` whatever is read from it."""

        def read_and_copy(start: int, end: int) -> bytes:
            chunk = self.read(start, end)
            if len(chunk) != end - start:
                raise self._damaged(start)
            target.write(chunk)
            return chunk

        return replace(self, read=read_and_copy)

    def verify_crc(self) -> None:
        """Reads all the bytes, and raises DataError if they do not have the checksum `crc`."""
        checksum = Crc32c()
        for start in range(0, self.length, self.chunk_size):
            checksum.update(self.read(start, min(self.length, start + self.chunk_size)))
        if checksum.hex() != self.crc:
            raise self._damaged(0)

    def verify_frames(self) -> list[int]:
        """Reads all the bytes as TFRecord frames, and returns the lengths of their payloads.

        Raises DataError if a record is damaged.
        """
        lengths: list[int] = []
        verified = 0
        unverified = b""
        with contextlib.suppress(framing.FramingError):
            for start in range(0, self.length, self.chunk_size):
                unverified += self.read(start, min(self.length, start + self.chunk_size))
                count_before = len(lengths)
                # If this raises an error, the lengths before the damage are still added.
                lengths += framing.checked_lengths(unverified)
                whole_bytes = _framed_bytes(lengths[count_before:])
                verified += whole_bytes
                unverified = unverified[whole_bytes:]
        if verified != self.length:
            raise self._damaged(_framed_bytes(lengths) + 1)
        return lengths

    def parse(self, parse: Callable[[IO[bytes]], Iterator[bytes]]) -> Iterator[bytes]:
        """Yields what `parse` makes of each record. Raises DataError if one is damaged."""
        stream = io.BufferedReader(RangeReader(self.read, self.length), self.chunk_size)
        try:
            yield from parse(stream)
        except framing.FramingError:
            raise self._damaged(stream.tell()) from None
        if stream.tell() != self.length:
            raise self._damaged(stream.tell())

    def _damaged(self, bytes_read: int) -> DataError:
        """Returns the error for the span in which reading stopped after this many bytes."""
        ends = list(itertools.accumulate(span.length for span in self.spans))
        return self.spans[bisect.bisect_left(ends, bytes_read)].damaged()


def _framed_bytes(payload_lengths: list[int]) -> int:
    return sum(payload_lengths) + framing.OVERHEAD * len(payload_lengths)


def stretches(spans: list[Span]) -> Iterator[Stretch]:
    """Yields stretches that hold the bytes of all spans, in order."""
    short: list[Span] = []
    short_bytes = 0
    for span in spans:
        length = span.end - span.start
        if short and (length > _SHORT_SPAN_BYTES or short_bytes > _SHORT_SPANS_AT_ONCE):
            yield _read_together(short)
            short = []
            short_bytes = 0
        if length > _SHORT_SPAN_BYTES:
            limit = _REMOTE_CHUNK_BYTES if storage.is_remote(span.path) else _LOCAL_CHUNK_BYTES
            yield Stretch([span], length, functools.partial(_read, span), min(length, limit))
        else:
            short.append(span)
            short_bytes += length
    if short:
        yield _read_together(short)


def _read(span: Span, start: int, end: int) -> bytes:
    return containers.read(span.path, span.start + start, span.start + end, span.version)


def _read_together(spans: list[Span]) -> Stretch:
    """Reads short spans into memory, with one read for those that lie near each other."""
    neighbourhoods: list[list[Span]] = []
    last = None
    for span in sorted(spans):
        if last and last.path == span.path and span.start - last.end <= _LONGEST_GAP * span.length:
            neighbourhoods[-1].append(span)
        else:
            neighbourhoods.append([span])
        last = span

    is_remote = any(map(storage.is_remote, {span.path for span in spans}))
    map_reads = storage.parallel_map if is_remote else map
    data_by_span: dict[Span, bytes] = {}
    for pieces in map_reads(_read_neighbours, neighbourhoods):
        data_by_span |= pieces
    data = b"".join(map(data_by_span.__getitem__, spans))
    return Stretch(spans, len(data), lambda start, end: data[start:end], len(data))


def _read_neighbours(spans: list[Span]) -> dict[Span, bytes]:
    """Returns the bytes of spans that follow one another in one file, from a single read."""
    first = spans[0]
    length = max(map(operator.attrgetter("end"), spans)) - first.start
    data = _read(first, 0, length)
    if len(data) != length:
        raise first.damaged()
    return {span: data[span.start - first.start : span.end - first.start] for span in spans}
