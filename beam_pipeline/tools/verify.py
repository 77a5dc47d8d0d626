"""Checks every shard against `stats.json`."""

import os
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.message import DecodeError

from beam_pipeline import storage
from beam_pipeline.dataset import example, framing, keys, layout, side_files
from beam_pipeline.dataset.published import files_present
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.storage.crc import Crc32c


def find_problems(folder: str, stats: Stats, decode: bool = False) -> list[str]:
    problems = [f"{layout.STATS}: {problem}" for problem in stats.miscounts()]
    strays = set(filter(layout.is_shard, files_present(folder))) - {
        shard.path for shard in stats.shards
    }
    problems += [f"{path}: a stray shard, which a glob would read too" for path in sorted(strays)]
    with ThreadPoolExecutor(min(16, 2 * (os.cpu_count() or 1))) as pool:
        found = pool.map(lambda shard: _check_shard(folder, shard, stats, decode), stats.shards)
        return problems + [problem for problem in found if problem]


def _check_shard(folder: str, shard: Shard, stats: Stats, decode: bool) -> str | None:
    path = storage.join(folder, shard.path)
    entry = storage.stat(path)
    if entry is None:
        return f"{shard.path}: missing"
    if entry.size != shard.bytes:
        cut = "cut short: " if entry.size < shard.bytes else ""
        return f"{shard.path}: {cut}{entry.size:,} bytes, not {shard.bytes:,}"
    crc, lengths = Crc32c(), []
    try:
        with storage.open_stream(path) as stream:
            for payload in framing.read_payloads(stream):
                crc.update(framing.frame(payload))
                lengths.append(len(payload))
                if decode and (problem := _check_record(payload, stats)):
                    return f"{shard.path}: record {len(lengths)} {problem}"
    except framing.FramingError as error:
        return f"{shard.path}: {error}"
    if len(lengths) != shard.count:
        return f"{shard.path}: {len(lengths):,} records, not {shard.count:,}"
    if crc.hex() != shard.crc32c:
        return f"{shard.path}: its checksum is {crc.hex()}, not {shard.crc32c}"
    return _check_index(folder, shard.index, lengths) if shard.index else None


def _check_index(folder: str, index: str, lengths: list[int]) -> str | None:
    path = storage.join(folder, index)
    if not storage.stat(path):
        return f"{index}: missing"
    if storage.read(path) != side_files.record_index(lengths):
        return f"{index}: it does not match its shard"
    return None


def _check_record(payload: bytes, stats: Stats) -> str | None:
    import numpy as np

    try:
        record = example.parse(payload)
        if features := stats.feature_map:
            np.frombuffer(record[keys.FEATURES][0], features.dtype).reshape(features.shape)
            return None
        from beam_pipeline.encoding.image.encode import decode_stored

        key = keys.KAGGLE_IMAGE if stats.layout == "kaggle" else keys.ENCODED
        height, width, _ = decode_stored(record[key][0], stats.image_format, stats.channels).shape
    except (DecodeError, LookupError, OSError, TypeError, ValueError) as error:
        return f"does not decode ({error})"
    if (record.get(keys.WIDTH, [width]), record.get(keys.HEIGHT, [height])) != ([width], [height]):
        return f"holds an image of {width}x{height}, which is not the size that it states"
    return None
