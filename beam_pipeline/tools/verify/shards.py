"""Verifies one shard by reading it from end to end."""

from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from beam_pipeline import storage
from beam_pipeline.dataset import containers, example, framing, keys, layout, side_files
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.storage.crc import Crc32c
from beam_pipeline.tools.verify.contents import Contents
from beam_pipeline.tools.verify.rows import ShardRows, find_mismatch

# Parsing or decoding a damaged record can raise any of these errors.
_BAD_RECORD_ERRORS = (DecodeError, AttributeError, LookupError, OSError, TypeError, ValueError)


class ShardResult(NamedTuple):
    """The problems that were found in one shard, and a tally of its records."""

    problems: list[str]
    # None if the shard is missing or damaged.
    contents: Contents | None = None


class _DamagedShardError(Exception):
    pass


def check(
    folder: str, shard: Shard, stats: Stats, rows: ShardRows | None, decode: bool
) -> ShardResult:
    """Checks a shard's size, checksum, records and index file, and returns the problems.

    The records are compared with `rows`, unless that is None. With `decode`, each record's image or
    features are decoded too.
    """
    try:
        return _check(folder, shard, stats, rows, decode)
    except (_DamagedShardError, framing.FramingError) as error:
        return ShardResult([f"{shard.path}: {error}"])


def _check(
    folder: str, shard: Shard, stats: Stats, rows: ShardRows | None, decode: bool
) -> ShardResult:
    """Does the work of `check`, but raises an error if the shard itself is damaged.

    The result holds the shard's contents, and any mismatch with the manifest or the index file.
    """
    path = storage.join(folder, shard.path)
    _check_size(path, shard)
    container = containers.of(path)
    # If the file holds nothing but framed records, its checksum is computed while they are read.
    running_crc = None
    if shard.frames is None:
        running_crc = Crc32c()
    else:
        _check_checksum(storage.checksum(path), shard)

    is_first_size = shard.size == next(iter(stats.sizes), None)
    expected_rows = rows.in_order() if rows is not None else None
    contents = Contents()
    lengths: list[int] = []
    mismatch = None
    start = 0
    with containers.open_records(path, shard.record_bytes) as stream:
        for payload in container.framing.payloads(stream):
            if running_crc:
                running_crc.update(framing.frame_payload(payload))
            end = stream.tell()
            span = (start, end - start)
            start = end
            lengths.append(len(payload))
            try:
                record = Record(example.parse(payload))
                contents.add(record, shard.split, is_first_size)
                if expected_rows and not mismatch:
                    mismatch = find_mismatch(next(expected_rows, None), record, span, shard, stats)
                if decode:
                    _decode(record, stats)
            except _BAD_RECORD_ERRORS as error:
                message = f"record {len(lengths)} does not decode ({error})"
                raise _DamagedShardError(message) from None
    if len(lengths) != shard.count:
        raise _DamagedShardError(f"{len(lengths):,} records, not {shard.count:,}")
    if running_crc:
        _check_checksum(running_crc.hex(), shard)

    if expected_rows and not mismatch:
        extra_row = next(expected_rows, None)
        if extra_row:
            mismatch = f"{layout.MANIFEST}: {extra_row['id']} has no record in {shard.path}"
    problems = [mismatch] if mismatch else []
    if shard.index:
        problems += _index_problems(folder, shard.index, lengths)
    return ShardResult(problems, contents)


def _check_size(path: str, shard: Shard) -> None:
    """Raises `_DamagedShardError` if a shard is missing or does not have its recorded size."""
    entry = storage.stat(path)
    if entry is None:
        raise _DamagedShardError("missing")
    if entry.size == shard.bytes:
        return
    if storage.is_gzipped(path):
        raise _DamagedShardError("stored with Content-Encoding: gzip; upload it again without that")
    prefix = "cut short: " if entry.size < shard.bytes else ""
    raise _DamagedShardError(f"{prefix}{entry.size:,} bytes, not {shard.bytes:,}")


def _check_checksum(checksum: str, shard: Shard) -> None:
    if checksum != shard.crc32c:
        raise _DamagedShardError(f"its checksum is {checksum}, not {shard.crc32c}")


def _index_problems(folder: str, index: str, lengths: list[int]) -> list[str]:
    """Returns a list of one message if a shard's index file is missing or wrong, or else []."""
    path = storage.join(folder, index)
    if not storage.stat(path):
        return [f"{index}: missing"]
    if storage.read(path) != side_files.record_index(lengths):
        return [f"{index}: it does not match its shard"]
    return []


def _decode(record: Record, stats: Stats) -> None:
    """Decodes a record's image or features, and raises an error if the shape is wrong."""
    feature_map = stats.feature_map
    if feature_map:
        values = np.frombuffer(record.values(keys.FEATURES)[0], feature_map.dtype)
        values.reshape(feature_map.shape)
        return
    from beam_pipeline.encoding.image.encode import decode_stored

    height, width, _ = decode_stored(record.image, stats.image_format, stats.channels).shape
    stated_size = record.values(keys.WIDTH) + record.values(keys.HEIGHT)
    if stated_size and stated_size != [width, height]:
        raise ValueError(f"its image is {width}x{height}, which is not the size that it states")
