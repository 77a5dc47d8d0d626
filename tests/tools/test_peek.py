import random

import pytest

from beam_pipeline.dataset import example, framing
from beam_pipeline.dataset.stats import Shard
from beam_pipeline.sample import hashing
from beam_pipeline.tools.peek import Peek, ReadBudget

SEED = 3


def write_shards(folder, count, shards, payload):
    """Writes records in the converter's order, and returns their ids and the shards."""
    ids = sorted(map(str, range(count)), key=lambda name: hashing.position("order", SEED, name))
    listed = []
    for number in range(shards):
        inside = ids[count * number // shards : count * (number + 1) // shards]
        features = ({"image/filename": name, "image/encoded": payload()} for name in inside)
        data = b"".join(framing.frame_payload(example.serialize(each)) for each in features)
        (folder / str(number)).write_bytes(data)
        sizes = {"count": len(inside), "bytes": len(data)}
        listed.append(Shard(path=str(number), split="train", size="", crc32c="", **sizes))
    return ids, listed


@pytest.mark.parametrize(("count", "shards"), [(1, 1), (7, 7), (300, 4)])
def test_finds_every_record_however_uneven(tmp_path, count, shards):
    rng = random.Random(count)

    def payload():
        # Zeros and newlines look like the start of a record.
        return bytes(rng.choices(b"\0\0\n\1", k=50)) + bytes(int(rng.lognormvariate(7, 2)))

    ids, listed = write_shards(tmp_path, count, shards, payload)
    peek = Peek(str(tmp_path), listed, ReadBudget(10**12))
    assert [record.id for record in peek.first(10)] == ids
    assert [peek.find(name, SEED).id for name in ids] == ids
    assert peek.find("absent", SEED) is None


def test_finding_one_of_many_reads_little(tmp_path):
    rng = random.Random(0)
    ids, listed = write_shards(tmp_path, 20_000, 8, lambda: rng.randbytes(rng.randint(500, 3000)))
    for name in rng.sample(ids, 50):
        # The shards hold 36 MB in all.
        assert Peek(str(tmp_path), listed, ReadBudget(300_000)).find(name, SEED).id == name


def test_a_spent_budget_ends_the_reading_quietly(tmp_path):
    ids, listed = write_shards(tmp_path, 50, 2, lambda: bytes(1000))
    peek = Peek(str(tmp_path), listed, ReadBudget(3500))
    assert [record.id for record in peek.first(10)] == ids[:3]
    assert peek.find(ids[40], SEED) is None
