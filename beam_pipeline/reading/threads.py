"""A thread pool for generators that work ahead of their consumer."""

import contextlib
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def working_ahead(threads: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Gives a pool whose waiting tasks are cancelled when the block ends or Python exits.

    An unfinished generator is closed late in Python's exit, when `shutdown` would fail.
    `weakref.finalize` calls it earlier than that, and only once.
    """
    pool = ThreadPoolExecutor(threads, name)
    shut_down = weakref.finalize(pool, pool.shutdown, wait=False, cancel_futures=True)
    try:
        yield pool
    finally:
        shut_down()
