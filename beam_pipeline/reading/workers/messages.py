"""Defines what the pool and its workers tell each other.

All workers read tickets from one pipe, so an idle worker takes the next one without any help from
the user's process, where the GIL may be busy. A ticket points to a pickled `FillTask` in the shared
memory. Each worker answers on a pipe of its own: first `READY`, then an `Answer` for each ticket.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

# A task's number, and the offset and size of its pickle. A pipe never splits so short a message.
TICKET = struct.Struct("qqq")
# The number of the answer in which a worker says whether it could load the row maker.
READY = -1


class SharedField(NamedTuple):
    """A field of a batch, and its place in the shared memory."""

    row_shape: tuple[int, ...]
    dtype: np.dtype
    # Where the first row starts in the batch's block. Text is not in the block, and has None.
    offset: int | None

    def array(self, block: np.ndarray | memoryview, rows: int) -> np.ndarray:
        """Returns the field's array in a batch's block, or a new array for text."""
        shape = (rows, *self.row_shape)
        if self.offset is None:
            return np.empty(shape, self.dtype)
        return np.ndarray(shape, self.dtype, block, self.offset)


class FillTask(NamedTuple):
    """Some consecutive rows of a batch, which one worker fills."""

    # A `Chunk` without its records, which lie end to end in the shared memory.
    chunk: Any
    records_offset: int
    record_sizes: list[int]
    fields: dict[str, SharedField]
    batch_offset: int
    batch_bytes: int
    first_row: int


class Failure(NamedTuple):
    """An exception in a worker."""

    # None if the exception does not survive pickling.
    pickled: bytes | None
    # Its type and message, and its whole traceback.
    summary: str
    traceback: str


class Answer(NamedTuple):
    """The end of a task: the rows of its text fields, or why it failed."""

    number: int
    text: dict[str, np.ndarray]
    failure: Failure | None = None
