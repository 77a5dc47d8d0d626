"""Audits a data set for the report, and reads the records of the worst suspects of each issue."""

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
from beam_pipeline.tools.audit import ISSUES, Suspect, audit_rows
from beam_pipeline.tools.audit.rows import AuditRows
from beam_pipeline.tools.peek import ReadBudget

_MOST_SUSPECTS_PER_ISSUE = 24
_MOST_IMAGES_TO_AUDIT = 200_000


class ShownImage(NamedTuple):
    """An image in the suspects section of the report."""

    id: str
    split: str
    # None if reading the record would have exceeded --max_read.
    record: Record | None


class IssueSheet(NamedTuple):
    """The worst suspects of one issue."""

    issue: str
    meaning: str
    # The number of images with this issue, including those that are not shown.
    total: int
    # Each suspect with its image, followed by the original's image if the suspect is a copy.
    cases: list[tuple[Suspect, list[ShownImage]]]

    @property
    def image_count(self) -> int:
        """Returns the number of images that the sheet shows."""
        return sum(len(images) for _, images in self.cases)


def are_shown(options: ReportOptions, stats: Stats) -> bool:
    """Returns whether the report includes an audit, which needs images and a manifest.

    An audit reads the whole manifest, so a large data set gets one only if `--features` is given.
    """
    if not stats.manifest or stats.feature_map:
        return False
    return stats.counts.written <= _MOST_IMAGES_TO_AUDIT or bool(options.features)


def find_worst(
    options: ReportOptions, stats: Stats, size: str, budget: ReadBudget
) -> list[IssueSheet]:
    """Runs an audit, and returns a sheet for each issue found, with records read within budget."""
    rows = AuditRows.read([options.folder])
    audit = audit_rows(rows, options.features, budget=budget)
    worst_by_issue: dict[str, list[Suspect]] = {}
    for suspect in audit.suspects:
        worst = worst_by_issue.setdefault(suspect.issue, [])
        if len(worst) < _MOST_SUSPECTS_PER_ISSUE:
            worst.append(suspect)

    wanted_ids = _ids_by_rank(worst_by_issue)
    number_by_id = rows.record_numbers(wanted_ids, list(stats.splits))
    # `Suspect.other` may be a class name or empty, and then it has no record.
    to_read = {name: number_by_id[name] for name in wanted_ids if name in number_by_id}
    images = {
        image.id: image for image in _read_images(options.folder, stats, size, to_read, budget)
    }

    sheets = []
    for issue, worst in worst_by_issue.items():
        cases = []
        for suspect in worst:
            shown = [images[name] for name in (suspect.id, suspect.other) if name in images]
            cases.append((suspect, shown))
        total = audit.counts[issue]
        sheets.append(IssueSheet(issue=issue, meaning=ISSUES[issue], total=total, cases=cases))
    return sheets


def _ids_by_rank(worst_by_issue: dict[str, list[Suspect]]) -> list[str]:
    """Returns each suspect's `id` and `other`, taking one suspect from each issue in turn.

    In this order, even a small budget shows the worst case of every issue.
    """
    ids = []
    for rank in range(_MOST_SUSPECTS_PER_ISSUE):
        for worst in worst_by_issue.values():
            if rank < len(worst):
                ids += [worst[rank].id, worst[rank].other]
    return list(dict.fromkeys(ids))


def count_leaks(stats: Stats, sheets: list[IssueSheet] | None) -> int:
    """Returns the larger of the audit's count of leaks and the count in `stats.json`.

    Only the audit finds resized copies. Only `stats.json` counts files that two held-out splits
    share.
    """
    audited = sum(sheet.total for sheet in sheets or () if sheet.issue == LEAK)
    return max(audited, stats.duplicates.cross_split)


def _read_images(
    folder: str, stats: Stats, size: str, number_by_id: dict[str, int], budget: ReadBudget
) -> Iterator[ShownImage]:
    """Yields each image with its record, or with None if the budget does not cover the read."""
    if not number_by_id:
        return
    wanted_size = None if size == layout.ORIGINAL else parse_size(size)
    stored = StoredSet(folder, list(stats.splits), wanted_size)
    for image_id, number in number_by_id.items():
        [byte_range] = stored.ranges(np.array([number]))
        length = byte_range.end - byte_range.start
        record = None
        if budget.left >= length:
            budget.take(length)
            payload = stored.payload(byte_range, stored.read(byte_range), number)
            record = Record(example.parse(payload))
        yield ShownImage(image_id, stored.shards[byte_range.shard].split, record)
