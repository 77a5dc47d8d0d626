"""A disk with little more than the documented room, and what earlier runs leave on it."""

import os
import re
import shutil
import subprocess
import sys
import threading

import pytest

from beam_pipeline import ShardwrightError, convert, storage, update
from beam_pipeline.errors import StorageError
from beam_pipeline.storage import disk
from beam_pipeline.writing import commit, staging
from tests.reliability.test_every_call import plain_run
from tests.support.disks import bytes_in, small_disk
from tests.support.images import encoded, photo, write
from tests.support.places import visible
from tests.support.records import published

KILLED_IN_A_SHARD = """
import itertools, os
from beam_pipeline import cli
calls, fsync = itertools.count(1), os.fsync
def fsync_or_die(file):
    if os.fstat(file).st_size > 300_000 and next(calls) == {number}:
        os.kill(os.getpid(), 9)
    fsync(file)
os.fsync = fsync_or_die
cli.run()"""


def staged_shards(output):
    found = output.glob("_work/*/staged/[!.]*")
    return {path.stat().st_ino for path in found if path.stat().st_size > 300_000}


@pytest.mark.slow
def test_after_a_full_disk_and_a_kill_the_documented_room_is_enough(noise, tmp_path, monkeypatch):
    size, stage = bytes_in(noise / "out"), staging.stage_shard
    with small_disk(tmp_path / "disk", 2.1 * size) as root:
        out, ballast = root / "out", root / "ballast"

        def as_the_disk_fills(*arguments, **named):
            write(ballast, bytes(size // 2))
            return stage(*arguments, **named)

        with monkeypatch.context() as patch, pytest.raises(StorageError, match="Free some space"):
            patch.setattr(staging, "stage_shard", as_the_disk_fills)
            convert(noise / "in", out, num_shards=6, workers=1)
        ballast.unlink()
        assert len(staged_shards(out)) in (2, 3)

        script = KILLED_IN_A_SHARD.format(number=5 - len(staged_shards(out)))
        flags = [noise / "in", out, "--num_shards=6", "--workers=1"]
        assert subprocess.run([sys.executable, "-c", script, "convert", *flags]).returncode == -9
        assert len(left := staged_shards(out)) == 4 and list(out.rglob("*.tmp"))

        convert(noise / "in", out, num_shards=6)
        assert published(out) == published(noise / "out") and not (out / "_work").exists()
        assert left < {path.stat().st_ino for path in out.glob("*.tfrecord")}


def test_too_small_a_disk_is_refused_before_any_part_is_made(noise, tmp_path, work, monkeypatch):
    monkeypatch.setattr("beam_pipeline.selection.size_sampler._MOST_IMAGES", 16)
    size = bytes_in(noise / "out")
    with small_disk(tmp_path / "disk", 1.8 * size) as root:
        with pytest.raises(ShardwrightError, match="needs room") as refusal:
            convert(noise / "in", root / "out")
        needed, there = map(float, re.findall(r"([\d.]+) MB", refusal.value.message)[:2])
        assert (needed, there) == pytest.approx((2 * size / 1e6, 1.8 * size / 1e6), rel=0.03)
        assert bytes_in(root) == 0 and len(work.names(noise / "in")) < 32


@pytest.mark.slow
def test_the_work_of_another_command_goes_only_if_its_room_is_needed(noise, tmp_path, cut_short):
    cut_short(noise / "in", tmp_path / "out", seed=1)
    theirs = {path for path in tmp_path.rglob("*") if path.is_file()}
    with small_disk(tmp_path / "disk", 2.1 * bytes_in(noise / "out")) as root:
        shutil.copytree(tmp_path / "out", root / "out")
        with pytest.raises(ShardwrightError, match="needs room"):
            convert(noise / "in", root / "out", image_size=400)
        assert bytes_in(root) == bytes_in(tmp_path / "out")
        convert(noise / "in", root / "out", num_shards=6)
        assert published(root / "out") == published(noise / "out")
    cut_short(noise / "in", tmp_path / "out", num_shards=6)
    assert len(theirs) > 8 and all(path.exists() for path in theirs)


@pytest.mark.slow
def test_an_append_needs_room_only_for_what_is_new(noise, tmp_path, monkeypatch):
    # Following links would lead out of the disk's namespace.
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)
    source = shutil.copytree(noise / "in", tmp_path / "in")
    with small_disk(tmp_path / "disk", 1.3 * bytes_in(noise / "out")) as root:
        shutil.copytree(noise / "out", root / "out")
        write(source / "0/new.jpg", encoded(photo()))
        with pytest.raises(ShardwrightError, match="needs room"):
            update(root / "out", input=source)
        assert update(root / "out", input=source, append=True).counts.written == 129


def stopped_before(step, run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(commit, step, lambda *_: 1 / 0)
        run()


def test_a_staged_file_is_reused_only_if_it_has_the_right_bytes(place, monkeypatch):
    plain_run(f"{place.url}/expected", "16x16", False)()
    run = plain_run(f"{place.url}/out", "16x16", False)
    stopped_before("publish", run, monkeypatch)
    before = place.files("out")
    stopped_before("publish", run, monkeypatch)
    assert place.files("out") == before
    for name in (name for name in before if "/staged/" in name):
        place.put(f"out/{name}", before[name][::-1])
    run()
    assert visible(place.files("out")) == visible(place.files("expected"))


def test_a_run_that_has_lost_a_staged_file_does_not_claim(place, monkeypatch):
    plain_run(f"{place.url}/out", "24x24", False)()
    before, publish = visible(place.files("out")), commit.publish

    def after_a_loss(transaction, files):
        storage.delete(f"{transaction.output}/{files[-1].path}")
        publish(transaction, files)

    monkeypatch.setattr(commit, "publish", after_a_loss)
    with pytest.raises(StorageError, match=r"work file for train-00001.* is gone"):
        plain_run(f"{place.url}/out", "16x16", True)()
    assert visible(place.files("out")) == before


def test_a_rival_cannot_discard_the_files_of_a_run_that_is_claiming(tmp_path, monkeypatch):
    plain_run(f"{tmp_path}/expected", "16x16", False)()
    rival = commit.begin(f"{tmp_path}/out", "other", lambda *_: None, False)
    promote, clear, paths = storage.promote, commit._clear, []
    discarding = threading.Thread(target=rival.discard, args=(paths,))

    def claim_meanwhile(*arguments):
        if not paths:
            paths.extend(map(str, tmp_path.glob("out/_work/1/staged/*")))
            discarding.start()
            discarding.join(0.2)
        promote(*arguments)

    monkeypatch.setattr(storage, "promote", claim_meanwhile)
    monkeypatch.setattr(commit, "_clear", lambda *both: discarding.join() or clear(*both))
    plain_run(f"{tmp_path}/out", "16x16", False)()
    assert paths and published(tmp_path / "out") == published(tmp_path / "expected")


def test_the_draft_of_a_living_writer_stays(tmp_path):
    dead = write(tmp_path / f"other/.{'0' * 32}.tmp", b"half")
    with storage.writer(str(tmp_path / "parts/a")) as file:
        file.write(b"whole")
        disk.remove_dead_drafts(str(tmp_path))
    assert (tmp_path / "parts/a").read_bytes() == b"whole" and not dead.exists()
