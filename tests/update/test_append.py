from collections import Counter

import pytest

from beam_pipeline import convert, update
from beam_pipeline.storage.local import LocalDisk
from tests.support.annotated import lay_out
from tests.support.places import InBucket
from tests.support.records import name_of, read_records, read_shard, read_stats, shard_bytes
from tests.support.versions import jpeg, stored


def files(seeds):
    return {f"{'ab'[n % 2]}/{n}.jpg": jpeg(n) for n in seeds}


@pytest.fixture
def source(tmp_path):
    return lay_out(tmp_path / "in", files(range(60)))


@pytest.mark.slow
@pytest.mark.parametrize("output", ["out", "new"])
@pytest.mark.parametrize("more", [{}, {"image_size": "16,8", "index": True}], ids=["one", "two"])
def test_whole_shards_are_neither_read_nor_written(source, tmp_path, work, more, output):
    convert(source, out := tmp_path / "out", num_shards=6, **more)
    size, new = next(iter(read_stats(out)["sizes"])), tmp_path / output
    shards = [out / s["path"] for s in read_stats(out)["shards"] if s["size"] == size]
    inodes, order = [path.stat().st_ino for path in shards], list(stored(out))
    (source / (gone := name_of(read_shard(shards[2])[4]))).unlink()
    lay_out(source, files(range(60, 80)))
    work.clear()
    stats = update(out, new, append=True)
    assert len(work.names(out, ".tfrecord")) == len(stats.sizes)
    after = stats.shards_of("train", size)
    is_kept = [(new / shard.path).stat().st_ino in inodes for shard in after]
    assert is_kept[:2] + is_kept[3:6] == [True] * 5 and len(after) == 8
    assert max(shard.bytes for shard in after) < 1.3 * min(shard.bytes for shard in after)
    assert list(stored(new))[:59] == [name for name in order if name != gone]
    assert len({tuple(map(name_of, read_records(new, size=each))) for each in stats.sizes}) == 1

    update(new)
    convert(source, tmp_path / "fresh", num_shards=6, **more)
    assert list(stored(new)) == list(stored(tmp_path / "fresh"))
    assert len(shard_bytes(new)) == len(shard_bytes(tmp_path / "fresh"))


@pytest.mark.slow
def test_a_shard_that_keeps_its_name_survives_later_runs(source, tmp_path):
    convert(source, out := tmp_path / "out", splits="train:0.8,test:0.2", num_shards=2)
    (source / next(name for name, each in stored(out).items() if each.split == "test")).unlink()
    for _ in range(2):
        update(out, append=True)
        assert len(stored(out)) == 59


def test_the_count_stays_a_multiple_of_the_hosts(source, tmp_path):
    convert(source, tmp_path / "out", hosts=4)
    lay_out(source, files(range(60, 65)))
    assert len(update(tmp_path / "out", append=True).shards) == 8


def test_without_links_shards_are_copied(source, tmp_path, monkeypatch):
    convert(source, tmp_path / "out", num_shards=3)
    lay_out(source, files([60]))
    monkeypatch.setattr(LocalDisk, "link", lambda *_: False)
    update(tmp_path / "out", tmp_path / "new", append=True)
    assert set(shard_bytes(tmp_path / "out").values()) < set(shard_bytes(tmp_path / "new").values())


@pytest.mark.slow
@pytest.mark.parametrize("append", [False, True])
def test_from_a_bucket_only_changed_sources_are_fetched(fake_gcs, append):
    bucket = InBucket(fake_gcs)
    bucket.restore("in", files(range(30)))
    convert("gs://bucket/in", "gs://bucket/out", num_shards=3)
    for name, data in files([30, 31, 5]).items():
        bucket.put(f"in/{name}", data)
    fake_gcs.requests.clear()
    assert update("gs://bucket/out", append=append).counts.written == 32
    read = Counter(each.name for each in fake_gcs.requests if each.action == "read")
    sources = {name: count for name, count in read.items() if name.startswith("in/")}
    assert sources == {"in/a/30.jpg": 2, "in/b/31.jpg": 2, "in/b/5.jpg": 1}
    assert sum(name.endswith(".tfrecord") for name in read) == (0 if append else 3)
