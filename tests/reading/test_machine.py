"""The default number of workers follows the machine, the job and the data."""

import os
from types import SimpleNamespace

import pytest

from beam_pipeline import open_dataset
from beam_pipeline.reading import machine

GB = 2**30
V2 = {"proc/self/cgroup": "0::/job/step\n"}
V1 = {"proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job\n1:cpuset:/\n"}
V1_PERIOD = V1 | {"cgroup/cpu/job/cpu.cfs_period_us": "100000"}
FEW_GB = {"cgroup/job/memory.max": str(5 * GB), "cgroup/job/memory.stat": f"anon {2 * GB}\nfile 9"}
PLAIN = SimpleNamespace(is_pure=True, has_transform=False)


def feed(count=10**6, training=True, hosts=1):
    return SimpleNamespace(count=count, training=training, hosts=hosts, share=range(count // hosts))


@pytest.fixture
def large_machine(tmp_path, monkeypatch):
    """96 cores and 400 GB. It returns a function that adds files of the kernel."""

    def add(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    for name in ("LOCAL_WORLD_SIZE", *machine._TASK_COUNTS):
        monkeypatch.delenv(name, raising=False)
    add({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {400 * 2**20} kB\n"})
    return add


@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({}, 96),
        (V2 | {"cgroup/job/step/cpu.max": "max 100000", "cgroup/job/memory.max": "max"}, 96),
        (V2 | {"cgroup/job/step/cpu.max": "max 100000", "cgroup/job/cpu.max": "750000 100000"}, 8),
        (V2 | {"cgroup/cpu.max": "400000 100000"}, 0),
        (V1_PERIOD | {"cgroup/cpu/job/cpu.cfs_quota_us": "-1"}, 96),
        (V1_PERIOD | {"cgroup/cpu/job/cpu.cfs_quota_us": "1200000"}, 12),
        # Half of 3 GB, at 150 MB each.
        (V2 | FEW_GB, 10),
        (V1 | {"cgroup/memory/memory.limit_in_bytes": str(3 * GB)}, 10),
        ({"proc/meminfo": f"MemAvailable: {3 * 2**20} kB"}, 10),
    ],
)
def test_limits_of_the_machine(large_machine, files, workers):
    large_machine(files)
    assert machine.default_workers(feed(), PLAIN) == workers


@pytest.mark.parametrize(
    ("environment", "allowed_cores", "workers"),
    [
        ({}, 16, 16),
        ({}, 4, 0),
        ({"LOCAL_WORLD_SIZE": "8"}, 96, 12),
        ({"LOCAL_WORLD_SIZE": "4"}, 32, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 96, 12),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 12, 12),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": "8"}, 96, 12),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}, 96, 12),
    ],
)
def test_processes_share_a_machine(large_machine, monkeypatch, environment, allowed_cores, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed_cores))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert machine.default_workers(feed(hosts=16), PLAIN) == workers


def test_inside_multiprocessing(large_machine, monkeypatch):
    monkeypatch.setattr("multiprocessing.parent_process", object)
    assert machine.default_workers(feed(hosts=4), PLAIN) == 24
    monkeypatch.setattr("multiprocessing.current_process", lambda: SimpleNamespace(daemon=True))
    assert machine.default_workers(feed(), PLAIN) == 0


def test_little_work_gets_few_workers(large_machine):
    feeds = [feed(400), feed(3000), feed(3000, False), feed(50_000, False), feed(50_000, False, 16)]
    assert [machine.default_workers(each, PLAIN) for each in feeds] == [0, 30, 0, 50, 0]


def test_only_a_transform_that_takes_the_generator_goes_to_workers(
    large_machine, folder, monkeypatch
):
    monkeypatch.setattr(machine, "_IMAGES_PER_WORKER_IN_TRAINING", 1)
    transforms = [None, lambda item, random: item, lambda item: item]
    chosen = [open_dataset(folder, transform=each).batches(4).workers for each in transforms]
    assert chosen == [53, 53, 0]
    assert open_dataset(folder).batches(4, threads=3).workers == 0
