"""Finds out how much of the machine this process may use, and how many workers suit it."""

import contextlib
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from beam_pipeline.reading.feed import Feed
from beam_pipeline.reading.rows import RowMaker

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")

# Up to this many cores, threads rarely wait for the GIL, and they need no start.
MOST_CORES_FOR_THREADS = 4
# A worker takes as long to start as to decode several hundred images. An evaluation must repay
# that in its one pass, and training has many epochs to do so.
_IMAGES_PER_WORKER_IN_EVALUATION = 1000
_IMAGES_PER_WORKER_IN_TRAINING = 100
# What one worker takes. A transform may import a framework.
_WORKER_BYTES = 150 * 2**20
_WORKER_BYTES_WITH_TRANSFORM = 500 * 2**20
# The workers may take this share of the free memory.
_MEMORY_SHARE = 0.5
# Slurm and MPI give the number of a job's processes on this machine in one of these.
_TASK_COUNTS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")
_MOST_ACCELERATORS_IN_A_MACHINE = 8


def default_workers(feed: Feed, rows: RowMaker) -> int:
    """Returns the number of worker processes to start when the user names none, or 0."""
    # Each worker has its own copy of the transform, which would break one that keeps state.
    if not rows.is_pure:
        return 0
    # A daemon is already somebody's worker, as in PyTorch's DataLoader. A frozen program has no
    # interpreter to start.
    if multiprocessing.current_process().daemon or getattr(sys, "frozen", False):
        return 0
    if feed.training:
        worth_starting = feed.count // _IMAGES_PER_WORKER_IN_TRAINING
    else:
        worth_starting = len(feed.share) // _IMAGES_PER_WORKER_IN_EVALUATION
    worker_bytes = _WORKER_BYTES_WITH_TRANSFORM if rows.has_transform else _WORKER_BYTES
    neighbours = _unpinned_processes(feed.hosts) * _scheduled_processes()
    fitting = _free_memory() * _MEMORY_SHARE / neighbours / worker_bytes
    workers = int(min(own_cores(feed.hosts), worth_starting, fitting))
    if workers <= MOST_CORES_FOR_THREADS:
        return 0
    return workers


def own_cores(hosts: int = 1) -> int:
    """Returns this process's share of the cores, among the job's processes on this machine.

    It heeds the affinity mask and the CPU quota of a container.
    """
    all_cores = os.cpu_count() or 1
    allowed = all_cores
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
    # A scheduler may have pinned each process to its share already, which is not divided again.
    scheduled_share = min(all_cores, _cpu_quota()) / _scheduled_processes()
    return max(1, int(min(allowed, scheduled_share) / _unpinned_processes(hosts)))


def _scheduled_processes() -> int:
    """Returns how many processes Slurm or MPI has started on this machine."""
    return max(map(_leading_number, _TASK_COUNTS))


def _unpinned_processes(hosts: int) -> int:
    """Returns how many processes torchrun or `multiprocessing` has started on the same cores."""
    if _scheduled_processes() > 1:
        return 1
    if "LOCAL_WORLD_SIZE" not in os.environ and multiprocessing.parent_process():
        return min(hosts, _MOST_ACCELERATORS_IN_A_MACHINE)
    return _leading_number("LOCAL_WORLD_SIZE")


def _leading_number(variable: str) -> int:
    """Returns the number at the start of an environment variable such as "4(x2)", or else 1."""
    match = re.match(r"[1-9]\d*", os.environ.get(variable, ""))
    return int(match[0]) if match else 1


def _cpu_quota() -> float:
    """Returns the number of cores that the control groups allow, rounded up, or infinity."""
    cores = math.inf
    for group in _control_groups("cpu"):
        words = _words(group / "cpu.max")
        if not words:
            words = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        # A group without a quota has "max" or -1.
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def _free_memory() -> float:
    """Returns the bytes of memory that are left in the machine and in the control groups."""
    free = math.inf
    machine = _words(_PROC / "meminfo")
    if "MemAvailable:" in machine:
        free = _number_after("MemAvailable:", machine) * 1024
    elif hasattr(os, "sysconf"):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    for group in _control_groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # The group's total would include cached files, which the kernel gives up.
            usage = _words(group / "memory.stat")
            used = _number_after("anon", usage) or _number_after("total_rss", usage)
            free = min(free, int(limit[0]) - used)
    return free


def _control_groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control groups and their ancestors, in v1 and v2."""
    for line in _words(_PROC / "self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        root = _CGROUPS / controller if controllers else _CGROUPS
        own = Path(path.lstrip("/"))
        for group in [own, *own.parents]:
            yield root / group


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


def _number_after(name: str, words: list[str]) -> int:
    if name not in words:
        return 0
    return int(words[words.index(name) + 1])
