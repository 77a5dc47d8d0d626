"""Reading as tasks, so that the job graph has one shape for every input, whatever its size."""

import abc
from collections.abc import Iterator
from typing import Any, TypeAlias

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.sources.rows import Joinable
from beam_pipeline.sources.scan_result import ScanNote

# A table has complete rows. Annotation rows and listed files meet in the join first.
Result: TypeAlias = pa.Table | ScanNote | Joinable


class Task(abc.ABC):
    """A picklable piece of reading. The tasks that it yields may run on other workers."""

    @abc.abstractmethod
    def run(self) -> Iterator[Any]: ...


def exhaust(task: Task) -> Iterator[Any]:
    """Runs a task, and all that follow from it, here."""
    for item in task.run():
        if isinstance(item, Task):
            yield from exhaust(item)
        else:
            yield item


def exhaust_at_once(task: Task) -> Iterator[Any]:
    """The same on many threads, for tasks whose results fit in memory."""
    waiting = [task]
    while waiting:
        results = storage.parallel_map(lambda each: list(each.run()), waiting)
        items = [item for each in results for item in each]
        yield from (item for item in items if not isinstance(item, Task))
        waiting = [item for item in items if isinstance(item, Task)]
