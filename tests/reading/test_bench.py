"""`shardwright bench` finds the stage that was made slow."""

import json
import subprocess
import sys
import threading
import time

import pytest

from beam_pipeline.config.bench import BenchOptions
from beam_pipeline.reading.rows import RowMaker
from beam_pipeline.tools import bench


@pytest.mark.slow
def test_a_slow_bucket_is_the_limit(cli, folder, fake_gcs, fake_bucket):
    address = fake_bucket.upload(folder, "records")
    fake_gcs.latency = 0.15
    threads = set(threading.enumerate())
    done = cli("bench", address, "--split=validation", "--batch_size=4", "--seconds=0.3", "--json")
    # A read that outlived the fake would be retried for minutes.
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith(("batches", "read")):
            thread.join(60)
    result = json.loads(done.stdout)
    assert (result["limit"], result["decoding_and_augmentation"]) == ("storage", None)
    assert "--cache" in result["advice"][0]
    # The reader fetches a few epochs of these 11 images at a time, and each takes 0.15 s.
    assert 0 < result["images_per_second"] < 8 * 11 / 0.15


@pytest.mark.parametrize(("sleeps", "limit"), [((20, 20), "decoding"), ((0, 150), "augmentation")])
def test_slow_work_on_the_cores_is_the_limit(cli, folder, monkeypatch, sleeps, limit):
    def slow_fill(self, chunk, out, fill=RowMaker.fill):
        is_mixed = out["label"].ndim == 2
        time.sleep(sleeps[is_mixed] / 1000)
        fill(self, chunk, out)

    monkeypatch.setattr(RowMaker, "fill", slow_fill)
    done = cli("bench", folder, "--augment=mixup", "--batch_size=4", "--threads=1", "--seconds=0.2")
    assert f"The limit is {limit}." in done.stdout and "with 1 thread on" in done.stdout


def test_the_advice_fits_the_machine():
    def advice(**changes):
        rates = {"images_per_second": 900, "storage": 10**5, "decoding": 1000}
        rest = {"decoding_and_augmentation": 900, "record_bytes": 20_000, "pixels": 224 * 224}
        cores = {"cores": 16, "workers": 16, "threads": 0, "cores_used_by_main_process": 0.2}
        speed = rates | rest | cores | changes
        return " ".join(bench.advice(bench.ReaderSpeed(**speed), BenchOptions(folder="records")))

    assert "more cores" in advice() and "convert" not in advice()
    assert "--workers 16" in advice(workers=4) and "--workers 16" in advice(workers=0, threads=16)
    assert "would not help" in advice(cores_used_by_main_process=1.1)
    assert "110 kB" in advice(record_bytes=110_000)
    assert "faster disk" in advice(storage=500)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--augment=flop", "flip"), ("--split=test", "no split"), ("--image_size=8,16", "only one")],
)
def test_wrong_flags(cli, folder, flag, message):
    done = cli("bench", folder, flag)
    assert done.returncode and message in done.stderr and not done.stdout


@pytest.mark.slow
def test_it_runs_workers_quietly_without_beam_or_tensorflow(folder):
    program = f"""
import sys
from beam_pipeline.cli import main
flags = ["--workers=1", "--seconds=0.01", "--batch_size=4", "--quiet"]
status = main(["bench", {str(folder)!r}, *flags])
print(status, *{{"apache_beam", "tensorflow", "jax"}} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0\n", "")
