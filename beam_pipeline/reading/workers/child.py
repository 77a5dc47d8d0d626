"""Runs in a worker process: fills rows of batches until the user's process ends or kills it."""

import contextlib
import dataclasses
import os
import pickle
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from beam_pipeline.reading.workers.memory import MappedFile
from beam_pipeline.reading.workers.messages import READY, TICKET, Answer, Failure, FillTask

_SECONDS_BETWEEN_CHECKS = 0.5


def serve(
    parent_id: int, memory: int, tickets: int, answers: int, maker_offset: int, maker_size: int
) -> None:
    """Loads the row maker from the shared memory, and then answers tickets.

    `memory`, `tickets` and `answers` are file descriptors.
    """
    threading.Thread(target=_end_with_parent, args=[parent_id], daemon=True).start()
    for descriptor in (memory, tickets, answers):
        os.set_inheritable(descriptor, False)
    file = MappedFile(memory)
    to_parent = Connection(answers, readable=False)
    with contextlib.suppress(BrokenPipeError):
        try:
            rows = pickle.loads(file.view(maker_offset, maker_size))
        except BaseException as error:
            to_parent.send(Answer(READY, {}, _failure(error)))
            return
        to_parent.send(Answer(READY, {}))
        for ticket in iter(lambda: os.read(tickets, TICKET.size), b""):
            number, offset, size = TICKET.unpack(ticket)
            try:
                text = _fill(rows, pickle.loads(file.view(offset, size)), file)
                answer = cloudpickle.dumps(Answer(number, text))
            except BaseException as error:
                answer = pickle.dumps(Answer(number, {}, _failure(error)))
            to_parent.send_bytes(answer)


def _end_with_parent(parent_id: int) -> None:
    """Ends this process once its parent is gone.

    The end of the ticket pipe is not enough: a transform may hang, and a fork of the parent may
    keep the pipe open.
    """
    while os.getppid() == parent_id:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os._exit(0)


def _fill(rows: Any, task: FillTask, file: MappedFile) -> dict[str, Any]:
    """Writes a task's rows into their batch, and returns the rows of the text fields."""
    records = []
    offset = task.records_offset
    for size in task.record_sizes:
        records.append(bytes(file.view(offset, size)))
        offset += size
    block = file.view(task.batch_offset, task.batch_bytes)
    out = {}
    text = {}
    for name, field in task.fields.items():
        if field.offset is None:
            text[name] = out[name] = field.array(block, len(records))
        else:
            out[name] = field.array(block, task.first_row + len(records))[task.first_row :]
    rows.fill(dataclasses.replace(task.chunk, records=records), out)
    return text


def _failure(error: BaseException) -> Failure:
    summary = f"{type(error).__name__}: {error}"
    return Failure(_pickled(error), summary, "".join(traceback.format_exception(error)))


def _pickled(error: BaseException) -> bytes | None:
    """Returns a pickle that gives back an exception of the same type and message, or None.

    Unpickling calls the constructor with `args`, which many classes refuse or misread. Such an
    exception is rebuilt without its constructor.
    """
    for value in (error, _WithoutConstructor(error)):
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(value)
            if str(pickle.loads(pickled)) == str(error):
                return pickled
    return None


class _WithoutConstructor:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self._error)
        return kind.__new__, (kind, *self._error.args), vars(self._error)
