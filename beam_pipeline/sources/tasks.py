"""Reading as tasks, so that the job graph has one shape for every input, whatever its size."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field

from beam_pipeline.sample import Sample
from beam_pipeline.sources.findings import Diagnostics, Finding, SourceMetadata
from beam_pipeline.sources.rows import AnnotationRow, FileEntry

# A sample is complete. Annotation rows and listed files meet in the join first.
Result = Sample | Finding | AnnotationRow | FileEntry


class Task(abc.ABC):
    """A picklable piece of reading. The tasks that it yields may run on other workers."""

    @abc.abstractmethod
    def run(self) -> Iterator["Task | Result"]: ...


@dataclass
class ReadPlan:
    """How a source reads an input."""

    tasks: list[Task] = field(default_factory=list)
    metadata: SourceMetadata = field(default_factory=SourceMetadata)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    image_folders: list[str] = field(default_factory=list)


def exhaust(task: Task) -> Iterator[Result]:
    """Runs a task, and all that follow from it, here."""
    for item in task.run():
        if isinstance(item, Task):
            yield from exhaust(item)
        else:
            yield item
