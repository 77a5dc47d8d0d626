"""Tasks, the units of work in which an input is read.

A task may yield more tasks, so the job graph has the same shape for every input, whatever its size.
"""

import abc
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.sources.rows import Joinable
from beam_pipeline.sources.scan_result import ScanNote

# What reading produces. A table holds complete manifest rows. A `Joinable` must go through the join
# first.
Result: TypeAlias = pa.Table | ScanNote | Joinable


class Task(abc.ABC):
    """A piece of reading that can be pickled and sent to any worker."""

    @abc.abstractmethod
    def run(self) -> Iterator[Any]:
        """Yields results, and follow-up tasks that may run on other workers."""


def exhaust(task: Task) -> Iterator[Any]:
    """Runs a task and all its follow-up tasks on this thread, and yields their results."""
    for item in task.run():
        if isinstance(item, Task):
            yield from exhaust(item)
        else:
            yield item


def exhaust_in_parallel(task: Task) -> Iterator[Any]:
    """Runs a task and all its follow-up tasks on many threads, and yields their results.

    The tasks run in rounds, and the results of one round must fit in memory.
    """
    waiting = [task]
    while waiting:
        outputs = storage.parallel_map(lambda next_task: list(next_task.run()), waiting)
        items = list(itertools.chain.from_iterable(outputs))
        yield from (item for item in items if not isinstance(item, Task))
        waiting = [item for item in items if isinstance(item, Task)]
