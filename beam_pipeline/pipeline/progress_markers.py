"""Progress from workers in other processes: each leaves an empty work file for a finished part."""

import contextlib
import posixpath
import re
import threading
import time
from collections.abc import Iterator

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.errors import StorageError
from beam_pipeline.progress import Progress, ProgressCounter
from beam_pipeline.writing.transaction import Transaction, work_folder

_FOLDER = "done"
_NAME = re.compile(r".+-(\d+)-of-(\d+)")
_SECONDS_BETWEEN_LOOKS = 1.0
_SHARE_OF_TIME = 0.05


def leave(transaction: Transaction, part: str, images: int, total: int) -> None:
    """A retry leaves the same name. No run fails for lack of one."""
    name = f"{transaction.id}-{posixpath.basename(part)}-{images}-of-{total}"
    path = storage.join(transaction.output, work_folder(transaction.number), _FOLDER, name)
    with contextlib.suppress(StorageError), storage.writer(path, durable=False):
        pass


@contextlib.contextmanager
def watched(output: str, progress: Progress) -> Iterator[None]:
    """Calls `progress`, on a thread of its own, for the receipts that appear within the block."""
    seen, counter, stop = _listed(output), ProgressCounter(progress), threading.Event()
    total = 0

    def watch() -> None:
        nonlocal total
        pause = _SECONDS_BETWEEN_LOOKS
        while not stop.wait(pause):
            started = time.monotonic()
            seen.update(new := _listed(output) - seen)
            pause = max(_SECONDS_BETWEEN_LOOKS, (time.monotonic() - started) / _SHARE_OF_TIME)
            if found := [match for name in new if (match := _NAME.fullmatch(name))]:
                total = int(found[0][2])
                counter.advance(sum(int(match[1]) for match in found), total)

    (thread := threading.Thread(target=watch, name="progress", daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
    thread.join()
    # Publishing removes the last ones, perhaps before they were seen.
    if total:
        counter.advance(total, total)


def _listed(output: str) -> set[str]:
    work = storage.join(output, layout.WORK)
    try:
        attempts = filter(str.isdecimal, storage.children(work).folders)
        return {
            e.name for each in attempts for e in storage.walk(storage.join(work, each, _FOLDER))
        }
    except StorageError:  # The run itself says it better.
        return set()
