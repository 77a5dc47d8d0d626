"""Handles what only a local disk has: free space, folder locks and draft files.

A draft is the hidden temporary file that a writer fills before giving it its final name. A writer
that is killed leaves its draft behind.
"""

import contextlib
import os
import pathlib
import re
import shutil
import sys
import uuid
from collections.abc import Iterator

if sys.platform != "win32":
    import fcntl

_DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.tmp")


def free_bytes(folder: str) -> int:
    """Returns the free space on the disk that holds a folder, or would hold it once it exists.

    A file system that does not report its size counts as unlimited, and gives `sys.maxsize`.
    """
    path = pathlib.Path(folder).absolute()
    with contextlib.suppress(OSError):
        nearest_existing = next(parent for parent in (path, *path.parents) if parent.exists())
        usage = shutil.disk_usage(nearest_existing)
        if usage.total:
            return usage.free
    return sys.maxsize


@contextlib.contextmanager
def locked(folder: str, *, alone: bool = False, wait: bool = True) -> Iterator[bool]:
    """Locks a folder for one block, and yields whether the lock was acquired.

    The lock is exclusive with `alone`, and otherwise shared. The system releases it when the
    process ends, even by a kill. On Windows, no lock is ever acquired.
    """
    with contextlib.ExitStack() as stack:
        is_held = False
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                operation = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
                if not wait:
                    operation |= fcntl.LOCK_NB
                fcntl.flock(descriptor, operation)
                is_held = True
        yield is_held


@contextlib.contextmanager
def draft_in(folder: str) -> Iterator[str]:
    """Yields the path for a new draft in a folder, and deletes that path when the block ends.

    The folder is created if needed. A shared lock on it keeps `remove_dead_drafts` away.
    """
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
    # Do not wait for the lock, because a user's folder may be locked for unrelated reasons.
    with locked(folder, wait=False):
        try:
            yield draft
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)


def remove_dead_drafts(folder: str) -> None:
    """Deletes the drafts in a folder and its subfolders, skipping folders with an active writer."""
    for subfolder, _, names in os.walk(folder):
        drafts = [name for name in names if _DRAFT_NAME.fullmatch(name)]
        if not drafts:
            continue
        with locked(subfolder, alone=True, wait=False) as has_no_writer:
            if not has_no_writer:
                continue
            for name in drafts:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(subfolder, name))
