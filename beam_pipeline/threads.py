"""Working ahead of a consumer, in order and in bounded memory."""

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
    """Yields what `start` returns for each item, such as a future, once later ones have started.

    At most `at_once` items are under way. `are_too_many` is given those and the next one, and can
    hold that one back.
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
