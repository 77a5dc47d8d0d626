"""Defines the steps of a run that puts a model's outputs for a data set's records into storage."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from beam_pipeline.dataset import commits
from beam_pipeline.writing import commit
from beam_pipeline.writing.transaction import Transaction

# One process that does all the work takes long tasks, since its model waits as each one starts.
_RECORDS_IN_A_LOCAL_TASK = 65_536
# Other runners get this many tasks to share out, unless those would be very short or very long.
_TASKS_TO_SHARE = 256
_FEWEST_RECORDS_IN_A_TASK = 128
_MOST_RECORDS_IN_A_TASK = 4096

# A callback that takes the number of records that have just been finished.
Advance = Callable[[int], object]
# A piece of work that any worker may do after all the tasks. It returns what it has staged.
Staging = Callable[[], list[Any]]


@dataclass(frozen=True)
class Work(abc.ABC):
    """A planned run. It is made once, and every worker gets a copy.

    A runner calls the methods in the order in which they stand here, and may repeat any call.
    """

    transaction: Transaction

    @abc.abstractmethod
    def tasks(self, is_local: bool) -> Iterator[Sized]:
        """Divides the records that the model has yet to see into tasks, and yields those.

        Each task is passed to `compute`, and its `len` is its number of records. `is_local` says
        whether one process will do them all, one after another.
        """

    @abc.abstractmethod
    def compute(self, task: Any, advance: Advance) -> list[Any]:
        """Runs the model over a task's records, stores the outputs, and returns small results."""

    def stagings(self, results: list[Any]) -> Iterable[Staging]:
        """Returns the work that turns the stored outputs into the files to publish."""
        return ()

    @abc.abstractmethod
    def publish(self, staged: list[Any]) -> int:
        """Commits the run's files, and returns for how many images they are new."""

    def finish(self, staged: list[Any], computed: int) -> int:
        """Calls `publish`, unless an earlier attempt at this step has claimed the commit.

        In that case it completes the commit, and returns `computed`, the records of all tasks.
        """
        last = commits.last(self.transaction.output)
        if not last or last.run != self.transaction.id:
            return self.publish(staged)
        commit.finish_interrupted(self.transaction.output)
        return computed


def task_size(records: int, is_local: bool) -> int:
    """Returns how many of a run's records to put into each task."""
    if is_local:
        return _RECORDS_IN_A_LOCAL_TASK
    return min(max(records // _TASKS_TO_SHARE, _FEWEST_RECORDS_IN_A_TASK), _MOST_RECORDS_IN_A_TASK)


def run_without_beam(work: Work, report: Callable[[int, int], object]) -> int:
    """Takes all the steps in this process, and returns the result of `publish`.

    `report` is called with the number of newly finished records, and the total.
    """
    tasks = list(work.tasks(is_local=True))
    total = sum(map(len, tasks))
    results = []
    for task in tasks:
        results += work.compute(task, lambda records: report(records, total))
    staged = []
    for staging in work.stagings(results):
        staged += staging()
    return work.finish(staged, total)
