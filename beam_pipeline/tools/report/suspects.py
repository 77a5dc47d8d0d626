"""The worst suspects of each issue, each with its record and its twin's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from beam_pipeline.config.tools import ReportOptions
from beam_pipeline.config.values import parse_size
from beam_pipeline.dataset import example, layout
from beam_pipeline.dataset.manifest import LEAK
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.tools.audit import ISSUES, Suspect, audit_of
from beam_pipeline.tools.audit.rows import AuditRows
from beam_pipeline.tools.peek import Budget

_MOST_OF_AN_ISSUE, _MOST_IMAGES = 24, 200_000


class ShownImage(NamedTuple):
    id: str
    split: str
    # None if --max_read did not reach it.
    record: Record | None


class IssueSheet(NamedTuple):
    issue: str
    meaning: str
    total: int
    # With the suspect first, and then its twin.
    cases: list[tuple[Suspect, list[ShownImage]]]


def are_shown(options: ReportOptions, stats: Stats) -> bool:
    """An audit reads the whole manifest, so a large set gets one only on request."""
    is_small = stats.counts.written <= _MOST_IMAGES
    return bool(stats.manifest and not stats.feature_map and (is_small or options.features))


def find(options: ReportOptions, stats: Stats, size: str, budget: Budget) -> list[IssueSheet]:
    audit = audit_of(rows := AuditRows.read([options.folder]), options.features)
    worst: dict[str, list[Suspect]] = {}
    for suspect in audit.suspects:
        if len(its := worst.setdefault(suspect.issue, [])) < _MOST_OF_AN_ISSUE:
            its.append(suspect)
    # By rank, so that a small budget shows the worst of every issue.
    ranked = (its[n] for n in range(_MOST_OF_AN_ISSUE) for its in worst.values() if its[n:])
    wanted = dict.fromkeys(name for each in ranked for name in (each.id, each.other))
    found = rows.record_numbers(list(wanted), list(stats.splits))
    numbers = {name: found[name] for name in wanted if name in found}
    images = {each.id: each for each in _read(options.folder, stats, size, numbers, budget)}

    def case(suspect: Suspect) -> tuple[Suspect, list[ShownImage]]:
        return suspect, [images[name] for name in (suspect.id, suspect.other) if name in images]

    return [
        IssueSheet(issue, ISSUES[issue], audit.counts[issue], list(map(case, its)))
        for issue, its in worst.items()
    ]


def count_leaks(stats: Stats, sheets: list[IssueSheet] | None) -> int:
    """Returns the length of the page's longer list of leaks.

    The audit also finds resized copies. `stats.json` also counts files shared by held-out splits.
    """
    audited = sum(sheet.total for sheet in sheets or () if sheet.issue == LEAK)
    return max(audited, stats.duplicates.cross_split)


def _read(
    folder: str, stats: Stats, size: str, numbers: dict[str, int], budget: Budget
) -> Iterator[ShownImage]:
    if not numbers:
        return
    sides = None if size == layout.ORIGINAL else parse_size(size)
    stored = StoredSet(folder, list(stats.splits), sides)
    for name, number in numbers.items():
        (place,), record = stored.ranges(np.array([number])), None
        if budget.left >= place.end - place.start:
            budget.take(place.end - place.start)
            record = Record(example.parse(stored.payload(place, stored.read(place), number)))
        yield ShownImage(name, stored.shards[place.shard].split, record)
