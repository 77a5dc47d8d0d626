"""The graph on Beam's worker processes and on Prism: a local run's bytes, and clear failures."""

import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import beam_pipeline
from tests.support import cloud, engines
from tests.support.engines import COMMAND, PRISM
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.planted import scene

PROCESSES = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
ON_PRISM = ["--runner=PrismRunner", f"--prism_location={PRISM}"]
TRANSFORMS = """
import os, signal, time

def flip(image, sample):
    if sample.id.endswith("dogs/000.jpg"):
        time.sleep(float(os.environ.get("PAUSE", 0)))
    return image.rotate(180)

def wait(image, sample):
    open(__file__ + ".busy", "w").close()
    while not os.path.exists(__file__ + ".go"):
        time.sleep(0.05)
    return image

def die(image, sample):
    try:
        os.mkdir(__file__ + ".first")
    except FileExistsError:
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)

def count_others(image, sample):
    folder = __file__ + ".active"
    own = os.path.join(folder, sample.id.replace("/", "_"))
    os.makedirs(own)
    time.sleep(0.03)
    active = len(os.listdir(folder))
    os.rmdir(own)
    return image, {"active": active}

def fail(image, sample):
    if sample.id.startswith("train"):
        raise ValueError("no good")
    return image
"""


@pytest.fixture
def code(tmp_path):
    return write(tmp_path / "code.py", TRANSFORMS.encode())


@pytest.fixture
def convert(tmp_path, code):
    """Gives a function that builds the command to convert two work units with a transform."""
    photos = draw_folders(tmp_path / "two", {"train": 1, "test": 1})
    return lambda name: [
        *COMMAND,
        "convert",
        photos,
        tmp_path / "out",
        f"--transform={code}:{name}",
    ]


@pytest.fixture
def here():
    with engines.Processes() as processes:
        yield processes


@pytest.fixture
def network():
    if not PRISM.exists():
        pytest.skip("needs Prism, which scripts/install_tools.sh builds with Go")
    if cause := engines.Network.why_not():
        pytest.skip(f"Prism listens on all interfaces, so it needs a network namespace: {cause}")
    with engines.Network() as processes:
        yield processes


@pytest.fixture
def cluster(network, monkeypatch):
    """Gives the flags for a Prism that is already running, with a worker in another process."""
    network.start(PRISM, "--job_port=8073", "--serve_http=false", "--log_level=error")
    # The pool starts its workers as `python`.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    pool = "apache_beam.runners.worker.worker_pool_main"
    started = network.start(sys.executable, "-m", pool, "--service_port=8074")
    sockets = Path(f"/proc/{started.pid}/net")
    wait_for(started, lambda: f":{8074:X} " in "".join(f.read_text() for f in sockets.glob("tcp*")))
    workers = ["--environment_type=EXTERNAL", "--environment_config=localhost:8074"]
    return ["--runner=PortableRunner", "--job_endpoint=localhost:8073", *workers]


def assert_same(done, folder, local):
    assert done.returncode == 0, done.stderr
    assert cloud.shard_bytes(folder) == cloud.shard_bytes(local)
    assert (folder / "stats.json").read_text() == (local / "stats.json").read_text()
    assert not (folder / "_work").exists()
    lines = done.stderr.splitlines()
    assert [line for line in lines if not re.match("Reading|Found|Done|$", line)] == []


def assert_progress(done):
    steps = [tuple(map(int, step)) for step in re.findall(r"Progress: (\d+) of (\d+)", done.stdout)]
    # The final count is always reported, so it takes an earlier one to show live progress.
    assert steps[1:] and steps == sorted(steps) and steps[-1][0] == steps[0][1]


def assert_fails(done, said, status=1):
    """Asserts that the run failed with our own message, and with none of Beam's output."""
    message = re.sub(r"\AFound .*\n", "", done.stderr)
    assert (done.returncode, message[: len(said)]) == (status, said), done.stderr
    assert len(message.splitlines()) <= 3 and "while running" not in message, message


def wait_for(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def once_busy(process, code):
    wait_for(process, lambda: os.path.exists(f"{code}.busy"))
    return psutil.Process(process.pid).children()


@pytest.mark.slow
def test_prisms_bundles_share_the_cores(network, code, tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    photos = draw_folders(tmp_path / "photos", {"": 200})
    transform = f"--transform={code}:count_others"

    done = network.run(*COMMAND, "convert", photos, tmp_path / "out", transform, *ON_PRISM)

    assert done.returncode == 0, done.stderr
    records = beam_pipeline.open_dataset(tmp_path / "out", fields=["active"])
    assert max(record["active"] for record in records) == 2


@pytest.mark.slow
def test_worker_processes_write_a_local_runs_bytes(here, tmp_path):
    photos = cloud.draw_photos(tmp_path / "photos")

    done = here.run(*COMMAND, "convert", photos, tmp_path / "out", *cloud.FLAGS, *PROCESSES)

    beam_pipeline.convert(photos, tmp_path / "local", **cloud.OPTIONS)
    assert_same(done, tmp_path / "out", tmp_path / "local")
    assert_progress(done)


@pytest.mark.slow
def test_a_worker_processes_failure_is_printed_alone(here, convert):
    assert_fails(here.run(*convert("fail"), *PROCESSES), "Error: --transform failed on train/000")


@pytest.mark.slow
def test_prism_converts_and_cleans_an_archive(network, tmp_path, code, monkeypatch):
    photos = cloud.draw_photos(tmp_path / "photos")
    detailed = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))
    write(photos / "cats/large.jpg", encoded(detailed.resize((256, 256))))
    write(photos / "cats/small.jpg", encoded(detailed.resize((160, 160))))
    archive = shutil.make_archive(tmp_path / "photos", "gztar", photos)
    listed = write(tmp_path / "ids.txt", b"cats/001.jpg\nabsent.jpg")
    options = cloud.OPTIONS | {"transform": f"{code}:flip", "duplicates": "drop_near"}
    options |= {"exclude": listed, "rename_classes": "dogs=hounds", "max_per_class": 40}
    local = beam_pipeline.convert(archive, tmp_path / "local", **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    # The job outlasts the timeout, which is only for requests.
    monkeypatch.setenv("PAUSE", "4")
    flags.append("--job_server_timeout=4")

    done = network.run(*COMMAND, "convert", archive, tmp_path / "out", *flags, *ON_PRISM)

    assert_same(done, tmp_path / "out", tmp_path / "local")
    assert_progress(done)
    # Four of the 54 images are left out: one excluded, one damaged, a copy and a smaller copy.
    assert local.counts.written == 50


@pytest.mark.slow
def test_prism_updates_with_a_worker_apart(network, cluster, tmp_path):
    photos, base = cloud.draw_photos(tmp_path / "photos"), tmp_path / "base"
    beam_pipeline.convert(photos, base, **cloud.OPTIONS | {"max_per_class": 40})
    (photos / "cats/001.jpg").unlink()
    (photos / "cats/002.jpg").rename(photos / "dogs/moved.jpg")
    write(photos / "cats/003.jpg", encoded(photo(98)))
    write(photos / "cats/new.jpg", encoded(photo(99)))
    for seed in range(4):
        mirrored = scene(seed).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        write(photos / f"dogs/scene{seed}.jpg", encoded(scene(seed)))
        write(photos / f"dogs/mirrored{seed}.jpg", encoded(mirrored))

    done = network.run(*COMMAND, "update", base, f"--output={tmp_path / 'out'}", *cluster)

    clusters = beam_pipeline.update(base, tmp_path / "local").clusters
    assert clusters.count == 4
    assert clusters.moved
    assert_same(done, tmp_path / "out", tmp_path / "local")
    assert_progress(done)
    assert cloud.shard_bytes(tmp_path / "out") != cloud.shard_bytes(base)


@pytest.mark.slow
def test_a_failure_on_prism_is_printed_alone(network, convert):
    assert_fails(network.run(*convert("fail"), *ON_PRISM), "Error: --transform failed on train/000")


@pytest.mark.slow
def test_a_dead_worker_ends_a_job_on_prism(network, cluster, convert):
    done = network.run(*convert("die"), *cluster)

    # Prism either abandons the job, or dies too.
    assert_fails(done, "Error: The ")
    assert "memory" in done.stderr


@pytest.mark.slow
def test_ctrl_c_on_prism_is_quiet_and_stops_it(network, convert, code):
    process = network.start(*convert("wait"), *ON_PRISM)
    (prism,) = once_busy(process, code)

    process.send_signal(signal.SIGINT)

    assert_fails(engines.outcome(process), "Interrupted.", status=130)
    assert not prism.is_running() or prism.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_the_death_of_prism_ends_the_run(network, convert, code):
    process = network.start(*convert("wait"), *ON_PRISM)
    (prism,) = once_busy(process, code)

    prism.kill()

    assert process.stderr.readline().startswith("Found")
    assert process.stderr.readline().startswith("Error: The job service failed")
    # The worker outlives the error, and must not complain after it.
    write(f"{code}.go", b"")
    assert (len(process.stderr.readlines()), process.wait()) == (1, 1)
