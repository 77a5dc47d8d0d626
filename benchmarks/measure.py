"""Times a command, and watches the memory of all of its processes."""

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

OFFLINE = {
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "WANDB_MODE": "disabled",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def measure(command: Sequence[object], shows_output: bool = False) -> Cost:
    environment = os.environ | OFFLINE
    # Without cached bytecode, imports take over twice as long as they do for users.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        watcher = _Watcher(child.pid)
        watcher.start()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        child.returncode = os.waitstatus_to_exitcode(status)
        watcher.finished.set()
        watcher.join()
        if child.returncode:
            log.seek(0)
            raise SystemExit(f"{child.args} failed:\n{log.read()[-3000:].decode(errors='replace')}")
        if shows_output:
            log.seek(0)
            print(log.read().decode(errors="replace"))
    # The kernel's sum misses children that nobody waited for; the samples miss the last moments.
    cpu_seconds = max(usage.ru_utime + usage.ru_stime, sum(watcher.cpu.values()))
    return Cost(seconds, cpu_seconds, watcher.peak / 1e6)


class _Watcher(threading.Thread):
    def __init__(self, pid: int) -> None:
        super().__init__()
        self.finished = threading.Event()
        self.peak = 0
        self.cpu: dict[int, float] = {}
        self._root = psutil.Process(pid)

    def run(self) -> None:
        while not self.finished.wait(0.25):
            with contextlib.suppress(psutil.Error):
                self._sample([self._root, *self._root.children(recursive=True)])

    def _sample(self, tree: list[psutil.Process]) -> None:
        self.cpu |= {process.pid: sum(process.cpu_times()[:2]) for process in tree}
        if len(tree) == 1:
            memory = self._root.memory_info().rss
        else:  # Pages that processes share count once.
            memory = sum(process.memory_full_info().pss for process in tree)
        self.peak = max(self.peak, memory)
