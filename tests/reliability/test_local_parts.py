"""What a run on one machine sends to a bucket, and fetches back."""

import shutil
from collections import Counter

import apache_beam as beam
import pytest
from apache_beam.runners.portability.portable_runner import PortableRunner

from beam_pipeline import Config, ReadSamples, WriteDataset, convert
from tests.support import staged_graph
from tests.support.disks import bytes_in, small_disk
from tests.support.places import InBucket, visible
from tests.support.records import published

OUT = "gs://bucket/out"


@pytest.fixture
def moved(fake_gcs, noise, monkeypatch):
    """Gives a function that says how often the data set was uploaded and downloaded.

    Each call counts the traffic since the call before.
    """
    InBucket(fake_gcs)
    sent, route, size = Counter(), fake_gcs.route, bytes_in(noise / "out")

    def counting(*arguments):
        request, carry_out = route(*arguments)
        sent[request.name] += len(arguments[-1])
        return request, carry_out

    def since():
        totals = sent.total() / size, fake_gcs.bytes_read.total() / size
        sent.clear()
        fake_gcs.bytes_read.clear()
        return pytest.approx(totals, abs=0.06)

    monkeypatch.setattr(fake_gcs, "route", counting)
    return since


def is_finished(fake_gcs, noise, scratch):
    files = InBucket(fake_gcs).files("out")
    is_clean = not bytes_in(scratch) and not any(name.startswith("_work") for name in files)
    shards = {name: data for name, data in visible(files).items() if name.endswith(".tfrecord")}
    return is_clean and len(shards) == 6 and shards.items() <= published(noise / "out").items()


@pytest.mark.parametrize("machine", ["the same", "another"])
def test_the_set_goes_up_once_even_in_two_attempts(
    noise, fake_gcs, moved, scratch, cut_short, work, machine
):
    cut_short(noise / "in", OUT, num_shards=6)
    assert moved() == (1, 0)
    if machine == "another":
        shutil.rmtree(scratch)
    work.clear()
    convert(noise / "in", OUT, num_shards=6)
    assert len(work.names(noise / "in")) == (128 if machine == "another" else 0)
    assert moved() == (0, 0) and is_finished(fake_gcs, noise, scratch)


def test_a_compressed_archive_is_unpacked_on_this_machine(
    noise, fake_gcs, moved, scratch, tmp_path
):
    convert(shutil.make_archive(tmp_path / "set", "gztar", noise / "in"), OUT, num_shards=6)
    assert moved() == (1, 0) and is_finished(fake_gcs, noise, scratch)


def test_what_a_small_disk_cannot_hold_goes_by_way_of_the_bucket(
    noise, fake_gcs, moved, tmp_path, monkeypatch, cli
):
    size = bytes_in(noise / "out")
    with small_disk(tmp_path / "disk", 1.9 * size) as root:
        monkeypatch.setenv("SHARDWRIGHT_SCRATCH", str(root))
        done = cli("convert", noise / "in", OUT, "--num_shards=6", "--workers=1")
        up, down = moved().expected
        assert 0.1 < down < 0.9 and up == pytest.approx(1 + down, abs=0.06)
        assert "SHARDWRIGHT_SCRATCH" in done.stderr and is_finished(fake_gcs, noise, root)


def test_other_runners_keep_all_in_the_bucket_and_a_local_run_can_take_over(
    noise, fake_gcs, moved, scratch, monkeypatch, work
):
    config, pipeline = Config(input=noise / "in", output=OUT), beam.Pipeline(PortableRunner())
    _ = pipeline | ReadSamples(config) | WriteDataset(config)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("beam_pipeline.writing.staging.stage_shard", lambda *_, **__: 1 / 0)
        staged_graph.run(pipeline.to_runner_api().SerializeToString())
    assert moved() == (1, 0) and not scratch.exists()
    work.clear()
    convert(noise / "in", OUT, num_shards=6)
    assert not work.names(noise / "in") and is_finished(fake_gcs, noise, scratch)


@pytest.mark.slow
@pytest.mark.parametrize(("side", "expected"), [(160, 3), (600, 1)])
def test_on_s3_only_a_small_shard_goes_up_again(noise, s3_server, s3_bucket, side, expected):
    """The largest file is copied twice: as a trial before the claim, and to publish it."""
    sent = []
    s3_server.fault = lambda request: sent.append(int(request.get("CONTENT_LENGTH") or 0))
    [shard] = convert(noise / "in", f"{s3_bucket.url}/out", image_size=side).shards
    assert (shard.bytes > 8 * 2**20) == (expected == 1)
    assert sum(sent) / shard.bytes == pytest.approx(expected, abs=0.06)


def test_a_user_may_keep_all_in_the_bucket(noise, moved, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_SCRATCH", "none")
    convert(noise / "in", OUT)
    assert moved() == (2, 1)
