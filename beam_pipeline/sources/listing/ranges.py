"""Cuts a bucket's names into ranges that can be listed at the same time.

Nothing is assumed about the names. Seen as a tree of characters, in which a slash is one like any
other, they are cut where the tree forks. A listing that starts past a branch finds the next one,
so a fork costs a request for each branch, however many names hang on it.
"""

import bisect
import itertools
import math
import statistics
import sys
from typing import NamedTuple

from beam_pipeline import storage

# A range of less than one request's worth of names is not worth a task.
_PAGE = 1000
_ENOUGH_RANGES = 64
_MOST_FORKS = 12
_SURROGATES = range(0xD800, 0xE000)


class NameRange(NamedTuple):
    """From `start` up to before `end`. An empty bound is open."""

    start: str
    end: str


EVERY_NAME = NameRange("", "")


class _Branch(NamedTuple):
    names: NameRange
    # How many characters its first page shares beyond the fork. The more, the more pages follow.
    # None if the branch cannot be cut.
    weight: int | None


def divide(folder: str, names: NameRange) -> list[NameRange]:
    """Ranges that together are exactly `names`, whatever the bucket holds or comes to hold."""
    branches = [_Branch(names, 0)]
    usual = -math.inf
    for _ in range(_MOST_FORKS):
        weights = [branch.weight for branch in branches if branch.weight is not None]
        # Once there are enough, only those that look heavier than the rest are cut further.
        if usual == -math.inf and len(weights) >= _ENOUGH_RANGES:
            usual = statistics.median_high(weights)
        heavy = {b for b in branches if b.weight is not None and b.weight > usual}
        if not 0 < len(heavy) < _ENOUGH_RANGES:
            break
        forks = storage.parallel_map(lambda branch: _fork(folder, branch.names), heavy)
        branches = [*set(branches) - heavy, *itertools.chain.from_iterable(forks)]
    return sorted(branch.names for branch in branches)


def _fork(folder: str, names: NameRange) -> list[_Branch]:
    """Cuts at the first fork after the first page. Light branches stay together."""
    branches: list[_Branch] = []
    (start, end), depth = names, None
    while len(page := _first_page(folder, NameRange(start, end))) == _PAGE:
        last = page[-1]
        if depth is None:
            depth = _shared_length(folder, NameRange(last, end))
        cut = _past(last[: depth + 1]) if len(last) > depth else last
        weight = _common_length(page[0], last) - depth
        if not _lies_before(cut, end):
            return [*branches, _Branch(NameRange(start, end), weight if branches else None)]
        branches.append(_Branch(NameRange(start, cut), weight))
        start = cut
    return [*branches, _Branch(NameRange(start, end), None)]


def _first_page(folder: str, names: NameRange) -> list[str]:
    return [entry.name for entry in itertools.islice(storage.walk(folder, *names), _PAGE)]


def _common_length(first: str, second: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, first, second)))


def _shared_length(folder: str, names: NameRange) -> int:
    """How many leading characters all names in a range share. Its start must be one of them."""

    def some_name_differs(last: int) -> bool:
        start = _past(names.start[: last + 1])
        return _lies_before(start, names.end) and any(storage.walk(folder, start, names.end))

    known = _common_length(*names)
    return bisect.bisect_left(range(len(names.start)), True, known, key=some_name_differs)


def _past(prefix: str) -> str:
    """The first text after all that start with `prefix`, or "" if there is none."""
    prefix = prefix.rstrip(chr(sys.maxunicode))
    if not prefix:
        return ""
    following = ord(prefix[-1]) + 1
    return prefix[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)


def _lies_before(cut: str, end: str) -> bool:
    return bool(cut) and (not end or cut < end)
