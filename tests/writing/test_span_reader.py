"""Reading the spans of a shard: the right bytes, few reads, and the name of a damaged file."""

import random

import pytest

from beam_pipeline.dataset import framing
from beam_pipeline.encoding.parts import Span
from beam_pipeline.errors import DataError
from beam_pipeline.writing.span_reader import stretches


def files_of_records(folder, rng, longest):
    """Writes two files, and returns each record's span and payload."""
    records = []
    for name in ("a", "b"):
        payloads = [rng.randbytes(rng.randrange(longest // 2, longest)) for _ in range(30)]
        path = folder / f"{name}.tfrecord"
        path.write_bytes(b"".join(map(framing.frame_payload, payloads)))
        start = 0
        for payload in payloads:
            end = start + len(payload) + 16
            records.append((Span(str(path), start, end), payload))
            start = end
    return records


@pytest.mark.parametrize("longest", [100, 200_000])
def test_any_choice_of_records_comes_in_its_own_order(tmp_path, longest):
    rng = random.Random(longest)
    records = files_of_records(tmp_path, rng, longest)
    spans, payloads = zip(*rng.sample(records, 40), strict=True)
    read = [each for part in stretches(list(spans)) for each in part.parse(framing.read_payloads)]
    assert read == list(payloads)

    whole_file = Span(records[0][0].path, 0, records[29][0].end)
    lengths = [
        length for part in stretches([whole_file, *spans]) for length in part.verify_frames()
    ]
    assert lengths == [len(payload) for _, payload in records[:30]] + list(map(len, payloads))


def test_neighbours_take_one_read(tmp_path, work):
    records = files_of_records(tmp_path, random.Random(0), 100)
    list(stretches([span for span, _ in records[::2]]))
    assert sorted(work.read) == [str(tmp_path / "a.tfrecord"), str(tmp_path / "b.tfrecord")]


@pytest.mark.parametrize("offset", [0, 9, 20, -1])
def test_damage_is_put_down_to_its_own_file(tmp_path, offset):
    records = files_of_records(tmp_path, random.Random(0), 100)
    spans = [records[number][0] for number in (0, 31, 2)]
    data = bytearray((tmp_path / "b.tfrecord").read_bytes())
    data[range(spans[1].start, spans[1].end)[offset]] ^= 1
    (tmp_path / "b.tfrecord").write_bytes(data)
    [stretch] = stretches(spans)
    with pytest.raises(DataError, match=r"b\.tfrecord is damaged"):
        stretch.verify_frames()
    with pytest.raises(DataError, match=r"b\.tfrecord is damaged"):
        list(stretch.parse(framing.read_payloads))
