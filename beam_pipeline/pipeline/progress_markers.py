"""Reports the progress of workers in other processes, through files.

A worker writes a progress marker for each part that it finishes. The marker is an empty work file
whose name holds the counts. The calling process polls the folder of markers.
"""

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
_MARKER_NAME = re.compile(r".+-(?P<images>\d+)-of-(?P<total>\d+)")
# The shortest pause between two listings of the markers.
_MIN_POLL_SECONDS = 1.0
# If listing is slow, the pause grows so that listing takes about this fraction of the time.
_POLLING_TIME_FRACTION = 0.05


def write(transaction: Transaction, part: str, images: int, total: int) -> None:
    """Writes the marker of a finished part, which holds `images` of the run's `total` images.

    A retry writes the same name, so no part counts twice. Storage errors are ignored, because a
    missing marker must not fail a run.
    """
    name = f"{transaction.id}-{posixpath.basename(part)}-{images}-of-{total}"
    path = storage.join(transaction.output, work_folder(transaction.number), _FOLDER, name)
    with contextlib.suppress(StorageError), storage.writer(path, durable=False):
        pass


@contextlib.contextmanager
def watched(output: str, progress: Progress) -> Iterator[None]:
    """Calls `progress` from a background thread as new markers appear during the `with` block."""
    seen = _list_markers(output)
    counter = ProgressCounter(progress)
    stop = threading.Event()
    total = 0

    def watch() -> None:
        """Polls for new markers until `stop` is set, and adds their images to the progress."""
        nonlocal total
        pause = _MIN_POLL_SECONDS
        while not stop.wait(pause):
            started = time.monotonic()
            new_names = _list_markers(output) - seen
            seen.update(new_names)
            listing_seconds = time.monotonic() - started
            pause = max(_MIN_POLL_SECONDS, listing_seconds / _POLLING_TIME_FRACTION)
            markers = [match for match in map(_MARKER_NAME.fullmatch, new_names) if match]
            if markers:
                total = int(markers[0]["total"])
                counter.advance(sum(int(marker["images"]) for marker in markers), total)

    thread = threading.Thread(target=watch, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
    thread.join()
    # Publishing deletes the markers, perhaps before the thread has seen the last ones.
    if total:
        counter.advance(total, total)


def _list_markers(output: str) -> set[str]:
    """Returns the names of the markers in all of the output's work folders."""
    work = storage.join(output, layout.WORK)
    names: set[str] = set()
    try:
        for folder in storage.children(work).folders:
            if folder.isdecimal():
                entries = storage.walk(storage.join(work, folder, _FOLDER))
                names.update(entry.name for entry in entries)
    except StorageError:
        # The run meets the same error, and reports it with more context.
        return set()
    return names
