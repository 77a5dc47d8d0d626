"""Rejects, duplicates, and whatever else deserves a look."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import DuplicateGroup, Stats
from beam_pipeline.tools.balance import balance_warnings
from beam_pipeline.tools.peek import Budget, Peek
from beam_pipeline.tools.report.sheets import SplitSheets
from beam_pipeline.tools.text import by_reason, counted

_MOST_FINDINGS, _MOST_GROUPS = 16, 12
_MOST_LISTS, _LIST_BYTES, _EXAMPLES_PER_REASON = 4, 2**17, 5


class Notice(NamedTuple):
    text: str
    # The id of the section that tells more.
    section: str = ""


def notices(stats: Stats) -> list[Notice]:
    found, twins = [], stats.duplicates
    dropped = stats.drops.get("duplicate")
    if twins.cross_split:
        effect = "one copy was kept" if dropped else "that leak flatters your scores"
        text = f"The input has {counted(twins.cross_split, 'image')} in more than one split"
        found.append(Notice(f"{text}; {effect}.", "duplicates"))
    if twins.label_conflicts:
        text = f"The input has {counted(twins.label_conflicts, 'image')} under different labels."
        found.append(Notice(text, "duplicates"))
    if stats.counts.rejected:
        text = f"{counted(stats.counts.rejected, 'image')} rejected: {by_reason(stats.rejects)}."
        found.append(Notice(text, "rejects"))
    found += [Notice(text, "classes") for text in balance_warnings(stats.splits)]
    found += map(Notice, stats.warnings)
    if rest := found[_MOST_FINDINGS:]:
        found[_MOST_FINDINGS:] = [Notice(f"And {len(rest)} more, which `inspect` prints.")]
    return found


def reject_examples(folder: str, stats: Stats) -> dict[str, list[tuple[str, str]]]:
    """A few ids and details for each reason, from the start of the lists."""
    examples: dict[str, list[tuple[str, str]]] = {reason: [] for reason in stats.rejects}
    for line in _reject_lines(storage.join(folder, layout.REJECTED)) if examples else ():
        try:
            row = json.loads(line)
            its_reason, example = examples[row["reason"]], (str(row["id"]), str(row["detail"]))
        except (ValueError, KeyError, TypeError):  # A range can end inside a line.
            continue
        if len(its_reason) < _EXAMPLES_PER_REASON:
            its_reason.append(example)
    return examples


def _reject_lines(folder: str) -> Iterator[bytes]:
    for entry in storage.children(folder, _MOST_LISTS).files:
        path = storage.join(folder, entry.name)
        yield from storage.read(path, 0, min(entry.size, _LIST_BYTES)).splitlines()


def find_duplicates(
    folder: str, stats: Stats, size: str, budget: int, seen: list[SplitSheets]
) -> list[tuple[DuplicateGroup, Record | None]]:
    """The worst groups, each with the record of one copy: their files are byte for byte equal."""
    groups = stats.duplicates.examples[:_MOST_GROUPS]
    if stats.feature_map:
        return [(group, None) for group in groups]
    at_hand = {r.id: r for split in seen for sheet in split.sheets for r in sheet.records}
    allowance, seed = Budget(budget), stats.options.get("seed", 0)

    def find(group: DuplicateGroup) -> Record | None:
        written = [copy for copy in group.copies if copy.written]
        for copy in written:
            if copy.id in at_hand:
                return at_hand[copy.id]
        for copy in written[:1]:
            return Peek(folder, stats.shards_of(copy.split, size), allowance).find(copy.id, seed)
        return None

    return [(group, find(group)) for group in groups]
