"""Worker processes give the batches that threads give, and end cleanly whatever happens."""

import contextlib
import gc
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from beam_pipeline import ShardwrightError, open_dataset
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.reading import machine
from beam_pipeline.reading.workers.memory import SharedMemory
from tests.support.disks import small_disk
from tests.support.records import read_stats

ROOT = Path(__file__).parents[2]
THREADS_AND_A_WORKER = [0, pytest.param(1, marks=pytest.mark.slow)]


def take(batches, count):
    return list(itertools.islice(batches, count))


def assert_same(batches, expected):
    assert len(batches) == len(expected)
    for batch, wanted in zip(batches, expected, strict=True):
        assert list(batch) == list(wanted)
        for name in wanted:
            np.testing.assert_array_equal(batch[name], wanted[name], strict=True)


def workers_of(process_id=None):
    found = []
    for child in psutil.Process(process_id).children():
        with contextlib.suppress(psutil.Error):
            if "reading.workers" in " ".join(child.cmdline()):
                found.append(child)
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def one_worker_by_default(monkeypatch):
    monkeypatch.setattr(machine, "default_workers", lambda feed, rows: 1)


def test_workers_give_the_batches_of_threads_and_never_overwrite_one(folder):
    def transform(item, random):
        return item | {"noise": random.normal(size=3), "words": [item["id"], "ü"]}

    records = open_dataset(folder, image_size=20, transform=transform)
    arguments = {"augment": "resized_crop,flip,erase,mixup", "host": 1, "hosts": 2, "start_step": 3}
    expected = take(records.batches(34, workers=0, **arguments), 40)
    with records.batches(34, workers=2, **arguments) as batches:
        whole = take(batches, 5)
        workers = workers_of()
        # Each of these keeps only a view, and lets the batches in between be reused.
        views = [batch["image"][3, ::2].T for batch in itertools.islice(batches, 0, 35, 5)]
        assert (batches.workers, len(workers), batches.step) == (2, 2, 43)
    assert not any(worker.is_running() for worker in workers)
    assert_same(whole, expected[:5])
    np.testing.assert_array_equal(views, [batch["image"][3, ::2].T for batch in expected[5::5]])
    with pytest.raises(UsageError, match=r"(?s)closed.*start_step"):
        next(batches)


def test_an_evaluation_is_padded_and_its_workers_end_with_it(folder):
    records = open_dataset(folder, "validation")
    batches = records.batches(4, workers=1)
    assert_same(list(batches), list(records.batches(4, workers=0)))
    assert (workers_of(), batches.step, next(batches, None)) == ([], 3, None)


def test_hundreds_of_kept_batches_need_few_descriptors_and_dropping_ends_all(folder):
    import jax

    records = open_dataset(folder)
    expected = [batch["image"] for batch in take(records.batches(2, workers=0), 300)]
    jax.device_put(0)
    gc.collect()
    descriptors = psutil.Process().num_fds()
    threads = set(threading.enumerate())
    batches = records.batches(2, workers=1)
    kept = [jax.device_put(next(batches)["image"], may_alias=True) for _ in range(300)]
    assert psutil.Process().num_fds() < descriptors + 25
    [worker] = workers_of()
    del batches
    eventually(lambda: not worker.is_running() and set(threading.enumerate()) <= threads)
    np.testing.assert_array_equal(kept, expected)
    del kept
    jax.device_put(0)  # JAX lets go of arrays at its next call.
    gc.collect()
    assert psutil.Process().num_fds() <= descriptors


def test_blocks_are_reused_but_never_while_they_are_in_use():
    memory = SharedMemory()
    rng = random.Random(0)
    kept = []
    for number in range(2000):
        _, block = memory.take(rng.choice([1, 4096, 5000, 70_000]))
        block[:] = number % 251
        kept.append((number % 251, block[-1:].reshape(1, 1)))
        while len(kept) > rng.randrange(40):
            value, view = kept.pop(rng.randrange(len(kept)))
            assert view == value
    assert os.fstat(memory.descriptor).st_size <= 2**23
    memory.close()
    assert all(view == value for value, view in kept)


def test_the_memory_of_dropped_batches_is_given_back():
    memory = SharedMemory()
    blocks = [memory.take(2**20) for _ in range(30)]
    assert os.fstat(memory.descriptor).st_blocks * 512 >= 30 * 2**20
    del blocks
    assert os.fstat(memory.descriptor).st_blocks * 512 <= 6 * 2**20
    memory.close()


def test_a_transforms_error_comes_at_its_batch_with_its_type(folder):
    class OddError(KeyError):
        def __init__(self, name, reason):
            super().__init__(f"{name} is {reason}")
            self.reason = reason

    plain = take(open_dataset(folder).batches(4, workers=0), 6)
    culprit = plain[5]["id"][2]

    def transform(item):
        if item["id"] == culprit:
            raise OddError(culprit, "odd")
        return item

    batches = open_dataset(folder, transform=transform).batches(4, workers=1)
    assert_same(take(batches, 5), plain[:5])
    for _ in range(2):
        with pytest.raises(OddError, match=f"{culprit} is odd") as raised:
            next(batches)
    assert "in transform" in str(raised.value.__cause__)
    assert (raised.value.reason, batches.step, workers_of()) == ("odd", 5, [])


@pytest.mark.parametrize("workers", THREADS_AND_A_WORKER)
def test_a_damaged_record_fails_its_own_batch_and_no_earlier_one(folder, tmp_path, workers):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shards = [
        s for s in read_stats(copy)["shards"] if (s["split"], s["size"]) == ("train", "16x16")
    ]
    path = copy / shards[-1]["path"]
    path.write_bytes(path.read_bytes()[:-9] + b"damaged!!")
    batches = open_dataset(copy).batches(4, training=False, workers=workers)
    assert len(take(batches, 13)) == 13
    with pytest.raises(DataError, match=f"{path.name} is damaged"):
        next(batches)


@pytest.mark.parametrize("workers", THREADS_AND_A_WORKER)
def test_each_batch_may_have_its_own_shape(folder, workers):
    def transform(item):
        return {"image": item["image"][: 1 + int(item["label"])]}

    labels = [int(item["label"]) for item in open_dataset(folder, "validation")]
    batches = open_dataset(folder, "validation", transform=transform).batches(1, workers=workers)
    assert [batch["image"].shape[1] - 1 for batch in batches] == labels
    assert len(set(labels)) == 2


def test_a_dead_worker_is_an_error(folder):
    batches = open_dataset(folder).batches(4, workers=1)
    next(batches)
    workers_of()[0].kill()
    with pytest.raises(ShardwrightError, match=r"(?s)died of signal 9.*memory.*start_step"):
        take(batches, 100)


@pytest.fixture(params=["a lock", "a module in memory", "no interpreter", "a broken interpreter"])
def unfit_for_workers(request, folder, monkeypatch):
    """Returns records whose batches no worker can make, and a part of the message."""
    if request.param == "a lock":
        lock = threading.Lock()
        return open_dataset(folder, transform=lambda item: lock and item), "cannot be sent.*lock"
    if request.param == "a module in memory":
        module = types.ModuleType("nowhere")
        exec("def same(item): return item", vars(module))
        monkeypatch.setitem(sys.modules, "nowhere", module)
        return open_dataset(folder, transform=module.same), "cannot load.*nowhere"
    if request.param == "no interpreter":
        monkeypatch.setattr(sys, "executable", str(folder / "absent"))
        return open_dataset(folder), "cannot start.*absent"
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    return open_dataset(folder), "exit status 1 while it started"


def test_threads_take_over_unless_workers_were_asked_for(
    unfit_for_workers, one_worker_by_default, caplog
):
    records, cause = unfit_for_workers
    with pytest.raises(ShardwrightError, match=rf"(?s){cause}.*workers=0"):
        next(records.batches(4, workers=1))
    batches = records.batches(4)
    assert_same(take(batches, 9), take(records.batches(4, workers=0), 9))
    assert batches.workers == 0 and "Threads decode instead" in caplog.text


@pytest.mark.parametrize("lacking", [["memfd_create"], ["memfd_create", "posix_fallocate"]])
def test_too_little_shared_memory(
    folder, tmp_path, monkeypatch, one_worker_by_default, caplog, lacking
):
    """Without these functions, as on macOS, the memory is a temporary file, whose disk can fill."""
    records = open_dataset(folder, image_size=64)
    expected = take(records.batches(4, workers=0), 30)
    for name in lacking:
        monkeypatch.delattr(os, name)
    with small_disk(tmp_path / "small", 600_000) as disk:
        monkeypatch.setattr("tempfile.tempdir", str(disk))
        batches = records.batches(4)
        kept = take(batches, 2)
        assert batches.workers == 1 and not list(disk.iterdir())
        assert_same(kept + take(batches, 28), expected)
        assert batches.workers == 0 and "no shared memory" in caplog.text
        with pytest.raises(ShardwrightError, match=r"(?s)no shared memory.*workers=0"):
            next(records.batches(64, workers=1))


@pytest.mark.slow
def test_more_tasks_than_a_pipe_holds(folder, monkeypatch):
    """The pool must go on reading answers while it has tickets to send."""
    import fcntl

    def small_pipe(pipe=os.pipe):
        ends = pipe()
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, 4096)
        return ends

    monkeypatch.setattr(os, "pipe", small_pipe)
    monkeypatch.setattr("beam_pipeline.reading.assembly.ROWS_IN_A_CHUNK", 2)
    records = open_dataset(folder)
    with records.batches(500, workers=1) as batches:
        assert_same(take(batches, 1), take(records.batches(500, workers=0), 1))


def test_closing_ends_the_wait_of_another_thread(folder):
    parent = os.getpid()

    def hang(item):
        time.sleep(0 if os.getpid() == parent else 1000)
        return item

    batches = open_dataset(folder, transform=hang).batches(4, workers=1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, batches)
        eventually(workers_of)
        batches.close()
        with pytest.raises(UsageError, match="closed"):
            waiting.result(60)
    eventually(lambda: not workers_of())


def test_a_negative_number_of_workers_is_refused(folder):
    with pytest.raises(UsageError, match="workers must be at least 0"):
        open_dataset(folder).batches(4, workers=-1)


@contextlib.contextmanager
def script(tmp_path, folder, text):
    """Runs a file without a main guard, in a process group of its own."""
    path = tmp_path / "script.py"
    start = "import beam_pipeline, os, signal, sys, time\nprint('started', flush=True)\n"
    path.write_text(f"{start}folder = {str(folder)!r}\n{text}")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, path], env=environment, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            assert process.stdout.readline() == "started\n"
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_script_goes_on_after_ctrl_c_and_sigterm(tmp_path, folder):
    text = """
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: None)
def wait_if_asked(item):
    while os.path.exists(marker):
        time.sleep(0.01)
    return item
marker, ids = __file__ + ".wait", []
batches = beam_pipeline.open_dataset(folder, transform=wait_if_asked).batches(4, workers=1)
try:
    ids += next(batches)["id"].tolist()
    open(marker, "w").close()
    print("waiting", flush=True)
    while True:
        ids += next(batches)["id"].tolist()
except KeyboardInterrupt:
    os.remove(marker)
while batches.step < 20:
    ids += next(batches)["id"].tolist()
print(*ids)"""
    with script(tmp_path, folder, text) as process:
        assert process.stdout.readline() == "waiting\n"
        [worker] = workers_of(process.pid)
        eventually(lambda: psutil.Process(process.pid).cpu_percent(0.2) == 0)
        for number in (signal.SIGTERM, signal.SIGINT):
            worker.send_signal(number)
            os.killpg(process.pid, number)
        output, errors = process.communicate(timeout=60)
    expected = take(open_dataset(folder).batches(4, workers=0), 20)
    assert (process.returncode, errors) == (0, "")
    assert output.split() == [name for batch in expected for name in batch["id"]]
    assert not worker.is_running()


@pytest.mark.slow
def test_a_killed_script_leaves_nothing_even_if_its_transform_hangs(tmp_path, folder):
    text = """
parent = os.getpid()
def hang(item):
    if os.getpid() != parent:
        print("hanging")
        time.sleep(1000)
    return item
next(beam_pipeline.open_dataset(folder, transform=hang).batches(4, workers=1))"""
    with script(tmp_path, folder, text) as process:
        assert process.stdout.readline() == "hanging\n"
        [worker] = workers_of(process.pid)
        shared = [each.path for each in worker.memory_maps() if "shardwright-batches" in each.path]
        assert shared and all(path.startswith("/memfd:") for path in shared)
        process.kill()
        eventually(lambda: has_ended(worker))


@pytest.mark.slow
def test_a_forked_process_keeps_its_batch_and_leaves_the_workers_alone(tmp_path, folder):
    text = """
batches = beam_pipeline.open_dataset(folder).batches(4, workers=1)
image = next(batches)["image"]
copy = image.copy()
reading_end, writing_end = os.pipe()
if not os.fork():
    os.read(reading_end, 1)
    print((image == copy).all())
    try:
        next(batches)
    except beam_pipeline.ShardwrightError as error:
        print("before a fork" in error.message)
    sys.exit()
del image
for _ in range(30):
    next(batches)
os.write(writing_end, b"x")
os.wait()
for _ in range(30):
    next(batches)
print(batches.step)"""
    with script(tmp_path, folder, text) as process:
        output, errors = process.communicate(timeout=60)
    assert output.split() == ["True", "True", "61"], errors
