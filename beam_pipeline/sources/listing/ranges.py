"""Cuts the names in a bucket into ranges that can be listed in parallel.

Nothing is assumed about the names. Think of them as a prefix tree of characters, in which a slash
is a character like any other. The ranges are cut where that tree forks. A listing that starts just
past one branch finds the next branch, so a fork costs one request for each of its branches, however
many names they hold.
"""

import bisect
import itertools
import math
import statistics
import sys
from typing import NamedTuple

from beam_pipeline import storage

# The names that one request returns. A range with fewer names is not worth a task.
_PAGE = 1000
_ENOUGH_RANGES = 64
_MAX_ROUNDS_OF_CUTS = 12
# These code points cannot be encoded, so they cannot be part of a request.
_SURROGATES = range(0xD800, 0xE000)


class NameRange(NamedTuple):
    """The names from `start` up to but not including `end`. An empty bound means no limit."""

    start: str
    end: str


EVERY_NAME = NameRange("", "")


class _Branch(NamedTuple):
    names: NameRange
    # An estimate of the branch's size: how many characters the names on its first page share beyond
    # the fork. The more they share, the more pages follow. It is None if the branch cannot be cut.
    weight: int | None


def divide(folder: str, names: NameRange) -> list[NameRange]:
    """Returns sorted ranges that divide `names`, found by listing a few pages of the folder.

    The ranges cover exactly `names` without overlap, whatever the bucket holds now or later.
    """
    branches = [_Branch(names, weight=0)]
    threshold = -math.inf
    for _ in range(_MAX_ROUNDS_OF_CUTS):
        cuttable = {branch: branch.weight for branch in branches if branch.weight is not None}
        # Once there are enough branches, only those above the median weight are cut further.
        if threshold == -math.inf and len(cuttable) >= _ENOUGH_RANGES:
            threshold = statistics.median_high(cuttable.values())
        heavy = {branch for branch, weight in cuttable.items() if weight > threshold}
        if not heavy or len(heavy) >= _ENOUGH_RANGES:
            break
        pieces = storage.parallel_map(lambda branch: _cut_at_fork(folder, branch.names), heavy)
        uncut = set(branches) - heavy
        branches = [*uncut, *itertools.chain.from_iterable(pieces)]
    return sorted(branch.names for branch in branches)


def _cut_at_fork(folder: str, names: NameRange) -> list[_Branch]:
    """Returns the branches from cutting a range at the first fork after its first page.

    Small branches stay together. A range that cannot be cut gives one branch, without a weight.
    """
    branches: list[_Branch] = []
    start, end = names
    fork_depth = None
    while True:
        page = _first_page(folder, NameRange(start, end))
        if len(page) < _PAGE:
            return [*branches, _Branch(NameRange(start, end), weight=None)]
        last_name = page[-1]
        if fork_depth is None:
            fork_depth = _shared_prefix_length(folder, NameRange(last_name, end))
        if len(last_name) > fork_depth:
            cut = _first_name_after(last_name[: fork_depth + 1])
        else:
            cut = last_name
        weight = _common_prefix_length(page[0], last_name) - fork_depth
        if not _is_before(cut, end):
            # If no cut was made at all, trying this range again would make no progress.
            return [*branches, _Branch(NameRange(start, end), weight if branches else None)]
        branches.append(_Branch(NameRange(start, cut), weight))
        start = cut


def _first_page(folder: str, names: NameRange) -> list[str]:
    return [entry.name for entry in itertools.islice(storage.walk(folder, *names), _PAGE)]


def _common_prefix_length(first: str, second: str) -> int:
    are_equal = map(str.__eq__, first, second)
    return len(list(itertools.takewhile(bool, are_equal)))


def _shared_prefix_length(folder: str, names: NameRange) -> int:
    """Returns how many leading characters all names in a range share, by a binary search.

    The start of the range must be the name of a file.
    """

    def some_name_differs(index: int) -> bool:
        """Returns whether a name in the range differs from the first at or before this index."""
        start = _first_name_after(names.start[: index + 1])
        return _is_before(start, names.end) and any(storage.walk(folder, start, names.end))

    at_least = _common_prefix_length(names.start, names.end)
    return bisect.bisect_left(range(len(names.start)), True, lo=at_least, key=some_name_differs)


def _first_name_after(prefix: str) -> str:
    """Returns the first text that sorts after all that start with `prefix`, or "" if none does."""
    prefix = prefix.rstrip(chr(sys.maxunicode))
    if not prefix:
        return ""
    next_code_point = ord(prefix[-1]) + 1
    if next_code_point in _SURROGATES:
        next_code_point = _SURROGATES.stop
    return prefix[:-1] + chr(next_code_point)


def _is_before(cut: str, end: str) -> bool:
    """Returns whether `cut` sorts before `end`. An empty text stands for the end of all names."""
    return bool(cut) and (not end or cut < end)
