"""Runs work ahead of its consumer, in order and in bounded memory."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Started = TypeVar("_Started")


def look_ahead(
    start: Callable[[_Item], _Started],
    items: Iterable[_Item],
    at_once: int,
    are_too_many: Callable[[Sequence[_Item]], bool] = lambda items: False,
) -> Iterator[_Started]:
    """Yields `start(item)` for each item in order, while starting later items in advance.

    Args:
        start: Begins the work for one item, and returns a handle such as a future.
        items: The items, which are read lazily.
        at_once: The most items that may have been started and not yet yielded.
        are_too_many: Receives those items followed by the next item. While it returns True, the
            oldest handle is yielded before the next item starts. One item can always start.
    """
    waiting: collections.deque[_Item] = collections.deque()
    started: collections.deque[_Started] = collections.deque()
    for item in items:
        waiting.append(item)
        while started and (len(waiting) > at_once or are_too_many(waiting)):
            waiting.popleft()
            yield started.popleft()
        started.append(start(item))
    while started:
        yield started.popleft()


@contextlib.contextmanager
def working_ahead(threads: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Yields a thread pool whose waiting tasks are cancelled when the block ends or Python exits.

    If the block is inside an unfinished generator, Python closes that generator late in its exit,
    when `shutdown` would fail. `weakref.finalize` calls `shutdown` earlier, and only once.
    """
    pool = ThreadPoolExecutor(threads, name)
    shut_down = weakref.finalize(pool, pool.shutdown, wait=False, cancel_futures=True)
    try:
        yield pool
    finally:
        shut_down()
