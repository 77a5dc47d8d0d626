"""Makes a staged file of the byte ranges of a planned shard."""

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

_CHUNK = 16 * 2**20
# From a bucket, spans up to this length are read many at once.
_SHORT = 2**17

# The bytes of a span from one offset in it to another.
_Read = Callable[[int, int], bytes]


def stage_shard(
    transaction: Transaction, plan: ShardPlan, kinds: RecordKinds | None = None
) -> list[Shard | StagedFile]:
    staged, index = _adopt(transaction, plan) or _copy(transaction, plan, kinds)
    container = containers.of(plan.path)
    index_name = layout.index_path(plan.path) if plan.indexed else None
    shard = Shard(
        path=plan.path,
        split=plan.split,
        size=plan.size,
        count=plan.records,
        bytes=staged.size,
        crc32c=staged.crc32c,
        index=index_name,
        frames=plan.bytes if container.write or container.trailer else None,
    )
    return [shard, staged, *([transaction.stage(index_name, index)] if index_name else [])]


def _adopt(transaction: Transaction, plan: ShardPlan) -> tuple[StagedFile, bytes] | None:
    if not (old := plan.same_as):
        return None
    source, index = plan.spans[0], b""
    if plan.indexed:
        its_index = source.path.removesuffix(old.path) + layout.index_path(old.path)
        if not storage.stat(its_index):
            return None
        index = storage.read(its_index)
    if not (path := transaction.adopt(plan.path, source.path, source.version)):
        return None
    return StagedFile(name=plan.path, path=path, size=old.bytes, crc32c=old.crc32c), index


def _copy(
    transaction: Transaction, plan: ShardPlan, kinds: RecordKinds | None
) -> tuple[StagedFile, bytes]:
    """Every byte is checked on its way through, so a published shard is whole."""
    container, lengths = containers.of(plan.path), list[int]()
    payloads = container.framing.payloads

    def write(file: Any) -> None:
        lengths.clear()
        if container.write and kinds:
            each = (_parsed(span, read, payloads) for span, read in _readers(plan.spans))
            container.write(file, itertools.chain.from_iterable(each), kinds)
            return
        for span, read in _readers(plan.spans):
            copy = functools.partial(_pass_on, span, read, file)
            if span.crc and not plan.indexed:
                _check_whole(span, copy)
            elif container.add_checksums:
                for piece in _parsed(span, read, container.add_checksums):
                    file.write(piece)
            else:
                lengths.extend(map(len, _parsed(span, copy, payloads)))
        file.write(container.trailer)

    staged = transaction.stage_written(plan.path, write)
    return staged, side_files.record_index(lengths) if plan.indexed else b""


def _readers(spans: list[Span]) -> Iterator[tuple[Span, _Read]]:
    def read(span: Span, start: int, end: int) -> bytes:
        return containers.read(span.path, span.start + start, span.start + end, span.version)

    def read_ahead(span: Span) -> tuple[Span, _Read]:
        data = read(span, 0, span.length)
        return span, lambda start, end: data[start:end]

    for is_short, group in itertools.groupby(spans, _is_short):
        if is_short:
            yield from storage.parallel_map(read_ahead, group)
        else:
            yield from ((span, functools.partial(read, span)) for span in group)


def _is_short(span: Span) -> bool:
    return span.length <= _SHORT and storage.is_remote(span.path)


def _pass_on(span: Span, read: _Read, target: IO[bytes], start: int, end: int) -> bytes:
    chunk = read(start, end)
    if len(chunk) != end - start:
        raise span.damaged()
    target.write(chunk)
    return chunk


def _chunk_size(span: Span) -> int:
    return min(span.length, _CHUNK if storage.is_remote(span.path) else 2**20)


def _check_whole(span: Span, read: _Read) -> None:
    own, step = Crc32c(), _chunk_size(span)
    for start in range(0, span.length, step):
        own.update(read(start, min(span.length, start + step)))
    if own.hex() != span.crc:
        raise span.damaged()


def _parsed(
    span: Span, read: _Read, parse: Callable[[IO[bytes]], Iterator[bytes]]
) -> Iterator[bytes]:
    """Yields what `parse` makes of a span's frames, each of which it checks."""
    stream = io.BufferedReader(RangeReader(read, span.length), _chunk_size(span))
    try:
        yield from parse(stream)
    except framing.FramingError:
        raise span.damaged() from None
    if stream.tell() != span.length:
        raise span.damaged()
