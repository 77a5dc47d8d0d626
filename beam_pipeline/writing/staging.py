"""Writes a planned shard as a staged file, by copying byte ranges and verifying them."""

import functools
import io
import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

from beam_pipeline import storage
from beam_pipeline.dataset import containers, framing, layout, side_files
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.containers import RecordKinds
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.encoding.parts import Span
from beam_pipeline.storage.crc import Crc32c
from beam_pipeline.storage.range_reader import RangeReader
from beam_pipeline.writing.shards import ShardPlan
from beam_pipeline.writing.transaction import Transaction

# How many bytes are read at a time.
_REMOTE_CHUNK_BYTES = 16 * 2**20
_LOCAL_CHUNK_BYTES = 2**20
# Spans in a bucket that are no longer than this are read whole, many at a time.
_SHORT_SPAN_BYTES = 2**17

# Reads a span's bytes between two offsets, which count from the start of the span.
_Read = Callable[[int, int], bytes]


def stage_shard(
    transaction: Transaction, plan: ShardPlan, kinds: RecordKinds | None = None
) -> list[Shard | StagedFile]:
    """Stages one shard, and returns its `Shard`, its `StagedFile`, and that of its index, if any.

    `kinds` is needed for a container that declares the types of its records, such as Parquet.
    Raises DataError if a part or a shard that it copies from is damaged.
    """
    staged, index = _adopt(transaction, plan) or _copy(transaction, plan, kinds)
    container = containers.of(plan.path)
    index_name = layout.index_path(plan.path) if plan.indexed else None
    # The records' bytes are recorded separately only if the file is not just those records.
    has_other_bytes = container.write or container.trailer
    shard = Shard(
        path=plan.path,
        split=plan.split,
        size=plan.size,
        count=plan.records,
        bytes=staged.size,
        crc32c=staged.crc32c,
        index=index_name,
        frames=plan.bytes if has_other_bytes else None,
    )
    results: list[Shard | StagedFile] = [shard, staged]
    if index_name:
        results.append(transaction.stage(index_name, index))
    return results


def _adopt(transaction: Transaction, plan: ShardPlan) -> tuple[StagedFile, bytes] | None:
    """Stages an unchanged shard of the base without reading it.

    Returns the staged file and the bytes of its index, or None if the shard must be copied.
    """
    old = plan.same_as
    if not old:
        return None
    source = plan.spans[0]
    index = b""
    if plan.indexed:
        old_index_path = source.path.removesuffix(old.path) + layout.index_path(old.path)
        if not storage.stat(old_index_path):
            return None
        index = storage.read(old_index_path)
    path = transaction.adopt(plan.path, source.path, source.version)
    if not path:
        return None
    return StagedFile(name=plan.path, path=path, size=old.bytes, crc32c=old.crc32c), index


def _copy(
    transaction: Transaction, plan: ShardPlan, kinds: RecordKinds | None
) -> tuple[StagedFile, bytes]:
    """Writes a shard from its spans, and returns the staged file and the bytes of its index.

    Every byte is verified on its way through, so a published shard is intact.
    """
    container = containers.of(plan.path)
    parse_payloads = container.framing.payloads
    payload_lengths: list[int] = []

    def write(file: Any) -> None:
        """Writes the shard's records to `file`, and verifies them on the way."""
        # The transaction may call this function twice.
        payload_lengths.clear()
        if container.write and kinds:
            # This container has a file format of its own, so each record is written again.
            payloads = itertools.chain.from_iterable(
                _parse_span(span, read, parse_payloads) for span, read in _readers(plan.spans)
            )
            container.write(file, payloads, kinds)
            return
        for span, read in _readers(plan.spans):
            # Whatever is read through this function is also written to the shard.
            read_and_copy = functools.partial(_read_and_copy, span, read, file)
            if span.crc and not plan.indexed:
                _verify_checksum(span, read_and_copy)
            elif container.add_checksums:
                for record in _parse_span(span, read, container.add_checksums):
                    file.write(record)
            else:
                payload_lengths.extend(map(len, _parse_span(span, read_and_copy, parse_payloads)))
        file.write(container.trailer)

    staged = transaction.stage_written(plan.path, write)
    index = side_files.record_index(payload_lengths) if plan.indexed else b""
    return staged, index


def _readers(spans: list[Span]) -> Iterator[tuple[Span, _Read]]:
    """Yields each span with a function that reads it. Short remote spans are read ahead."""

    def read(span: Span, start: int, end: int) -> bytes:
        return containers.read(span.path, span.start + start, span.start + end, span.version)

    def read_ahead(span: Span) -> tuple[Span, _Read]:
        data = read(span, 0, span.length)
        return span, lambda start, end: data[start:end]

    for is_short, group in itertools.groupby(spans, _is_short):
        if is_short:
            yield from storage.parallel_map(read_ahead, group)
        else:
            for span in group:
                yield span, functools.partial(read, span)


def _is_short(span: Span) -> bool:
    return span.length <= _SHORT_SPAN_BYTES and storage.is_remote(span.path)


def _read_and_copy(span: Span, read: _Read, target: IO[bytes], start: int, end: int) -> bytes:
    chunk = read(start, end)
    if len(chunk) != end - start:
        raise span.damaged()
    target.write(chunk)
    return chunk


def _chunk_size(span: Span) -> int:
    limit = _REMOTE_CHUNK_BYTES if storage.is_remote(span.path) else _LOCAL_CHUNK_BYTES
    return min(span.length, limit)


def _verify_checksum(span: Span, read: _Read) -> None:
    """Reads a whole span, and raises DataError if it does not have the checksum `span.crc`."""
    checksum = Crc32c()
    chunk_size = _chunk_size(span)
    for start in range(0, span.length, chunk_size):
        checksum.update(read(start, min(span.length, start + chunk_size)))
    if checksum.hex() != span.crc:
        raise span.damaged()


def _parse_span(
    span: Span, read: _Read, parse: Callable[[IO[bytes]], Iterator[bytes]]
) -> Iterator[bytes]:
    """Yields what `parse` makes of each record in a span. Raises DataError if one is damaged."""
    stream = io.BufferedReader(RangeReader(read, span.length), _chunk_size(span))
    try:
        yield from parse(stream)
    except framing.FramingError:
        raise span.damaged() from None
    if stream.tell() != span.length:
        raise span.damaged()
