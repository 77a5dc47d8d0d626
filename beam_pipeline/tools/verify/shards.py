"""Reads one shard from end to end."""

from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from beam_pipeline import storage
from beam_pipeline.dataset import containers, example, framing, keys, layout, side_files
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.storage.crc import Crc32c
from beam_pipeline.tools.verify.contents import Contents
from beam_pipeline.tools.verify.rows import ShardRows, difference


class ShardResult(NamedTuple):
    problems: list[str]
    # None if it is damaged.
    contents: Contents | None = None


class _Damaged(Exception):
    pass


def check(
    folder: str, shard: Shard, stats: Stats, rows: ShardRows | None, decode: bool
) -> ShardResult:
    try:
        return _check(folder, shard, stats, rows, decode)
    except (_Damaged, framing.FramingError) as error:
        return ShardResult([f"{shard.path}: {error}"])


def _check(
    folder: str, shard: Shard, stats: Stats, rows: ShardRows | None, decode: bool
) -> ShardResult:
    path = storage.join(folder, shard.path)
    if (entry := storage.stat(path)) is None:
        raise _Damaged("missing")
    if entry.size != shard.bytes:
        if storage.is_gzipped(path):
            raise _Damaged("stored with Content-Encoding: gzip; upload it again without that")
        cut = "cut short: " if entry.size < shard.bytes else ""
        raise _Damaged(f"{cut}{entry.size:,} bytes, not {shard.bytes:,}")
    container, lengths, contents, offset = containers.of(path), list[int](), Contents(), 0
    # A file that is just its frames is summed as it is read.
    crc = Crc32c() if shard.frames is None else None
    if not crc and (found := storage.checksum(path)) != shard.crc32c:
        raise _Damaged(f"its checksum is {found}, not {shard.crc32c}")
    expected, mismatch = rows.in_order() if rows is not None else None, None
    with containers.open_records(path, shard.record_bytes) as stream:
        for payload in container.framing.payloads(stream):
            if crc:
                crc.update(framing.frame(payload))
            place, offset = (offset, stream.tell() - offset), stream.tell()
            lengths.append(len(payload))
            try:
                record = Record(example.parse(payload))
                contents.add(record, shard.split, shard.size == next(iter(stats.sizes)))
                if expected and not mismatch:
                    mismatch = difference(next(expected, None), record, place, shard, stats)
                if decode:
                    _decode(record, stats)
            except (DecodeError, AttributeError, LookupError, OSError, TypeError, ValueError) as e:
                raise _Damaged(f"record {len(lengths)} does not decode ({e})") from None
    if len(lengths) != shard.count:
        raise _Damaged(f"{len(lengths):,} records, not {shard.count:,}")
    if crc and crc.hex() != shard.crc32c:
        raise _Damaged(f"its checksum is {crc.hex()}, not {shard.crc32c}")
    if expected and not mismatch and (row := next(expected, None)):
        mismatch = f"{layout.MANIFEST}: {row['id']} has no record in {shard.path}"
    wrong_index = shard.index and _check_index(folder, shard.index, lengths)
    return ShardResult(list(filter(None, [mismatch, wrong_index])), contents)


def _check_index(folder: str, index: str, lengths: list[int]) -> str | None:
    path = storage.join(folder, index)
    if not storage.stat(path):
        return f"{index}: missing"
    if storage.read(path) != side_files.record_index(lengths):
        return f"{index}: it does not match its shard"
    return None


def _decode(record: Record, stats: Stats) -> None:
    if features := stats.feature_map:
        np.frombuffer(record.values(keys.FEATURES)[0], features.dtype).reshape(features.shape)
        return
    from beam_pipeline.encoding.image.encode import decode_stored

    height, width, _ = decode_stored(record.image, stats.image_format, stats.channels).shape
    if record.values(keys.WIDTH) + record.values(keys.HEIGHT) not in ([], [width, height]):
        raise ValueError(f"its image is {width}x{height}, which is not the size that it states")
