"""Prefetching changes nothing about the bytes that a stream gives."""

import io
import random

from beam_pipeline.storage import range_reader
from beam_pipeline.storage.range_reader import RangeReader, ReadAhead


def test_reading_ahead_gives_the_bytes_of_a_plain_file(monkeypatch):
    monkeypatch.setattr(range_reader, "BLOCK", 16)
    rng = random.Random(0)
    for size in range(1, 400, 7):
        data = rng.randbytes(size)
        ahead = ReadAhead(lambda start, end, data=data: data[start:end], size)
        ours, plain = io.BufferedReader(RangeReader(ahead, size), 16), io.BytesIO(data)
        for _ in range(40):
            offset = rng.choice([plain.tell(), plain.tell() + 5, rng.randrange(size)])
            count = rng.choice([1, 7, 16, 32, 50])
            assert (ours.seek(offset), ours.read(count)) == (plain.seek(offset), plain.read(count))
