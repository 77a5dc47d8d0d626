"""Gathers the report's warnings, and its examples of rejected and duplicate images."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import DuplicateGroup, Stats
from beam_pipeline.tools.balance import balance_warnings
from beam_pipeline.tools.peek import Peek, ReadBudget
from beam_pipeline.tools.report.sheets import SplitSheets
from beam_pipeline.tools.text import by_reason, counted

_MOST_NOTICES = 16
_MOST_DUPLICATE_GROUPS = 12
# Examples of rejects are taken from the first bytes of the first few files that list them.
_MOST_REJECT_FILES = 4
_BYTES_PER_REJECT_FILE = 2**17
_EXAMPLES_PER_REASON = 5


class Notice(NamedTuple):
    """A warning at the top of the report."""

    text: str
    # The HTML id of the section that has the details, if there is one.
    section: str = ""


def notices(stats: Stats) -> list[Notice]:
    """Returns the report's warnings. If there are too many, the last one counts the rest."""
    duplicates = stats.duplicates
    warnings = []
    if duplicates.cross_split:
        text = f"The input has {counted(duplicates.cross_split, 'image')} in more than one split"
        if stats.drops.get("duplicate"):
            text += "; one copy was kept."
        else:
            text += "; that leak flatters your scores."
        warnings.append(Notice(text, "duplicates"))
    if duplicates.label_conflicts:
        images = counted(duplicates.label_conflicts, "image")
        warnings.append(Notice(f"The input has {images} under different labels.", "duplicates"))
    if stats.counts.rejected:
        text = f"{counted(stats.counts.rejected, 'image')} rejected: {by_reason(stats.rejects)}."
        warnings.append(Notice(text, "rejects"))
    warnings += [Notice(text, "classes") for text in balance_warnings(stats.splits)]
    warnings += [Notice(text) for text in stats.warnings]
    left_out = len(warnings) - _MOST_NOTICES
    if left_out > 0:
        return [*warnings[:_MOST_NOTICES], Notice(f"And {left_out} more, which `inspect` prints.")]
    return warnings


def reject_examples(folder: str, stats: Stats) -> dict[str, list[tuple[str, str]]]:
    """Returns a few (id, detail) pairs for each reject reason, from the start of the lists."""
    if not stats.rejects:
        return {}
    examples_by_reason: dict[str, list[tuple[str, str]]] = {reason: [] for reason in stats.rejects}
    for line in _reject_lines(storage.join(folder, layout.REJECTED)):
        try:
            row = json.loads(line)
            examples = examples_by_reason[row["reason"]]
            example = (str(row["id"]), str(row["detail"]))
        except (ValueError, KeyError, TypeError):
            # The bytes that were read can end in the middle of a line.
            continue
        if len(examples) < _EXAMPLES_PER_REASON:
            examples.append(example)
    return examples_by_reason


def _reject_lines(folder: str) -> Iterator[bytes]:
    for entry in storage.children(folder, _MOST_REJECT_FILES).files:
        path = storage.join(folder, entry.name)
        yield from storage.read(path, 0, min(entry.size, _BYTES_PER_REJECT_FILE)).splitlines()


def find_duplicates(
    folder: str, stats: Stats, size: str, most_bytes: int, splits: list[SplitSheets]
) -> list[tuple[DuplicateGroup, Record | None]]:
    """Returns the worst groups of identical files, each with the record of one of its copies.

    One record is enough, because the files are equal byte for byte. It is taken from the sheets in
    `splits` if possible, and otherwise searched for within `most_bytes`. It is None if that fails,
    or if the data set holds features.
    """
    groups = stats.duplicates.examples[:_MOST_DUPLICATE_GROUPS]
    if stats.feature_map:
        return [(group, None) for group in groups]
    already_read: dict[str, Record] = {}
    for split in splits:
        for sheet in split.sheets:
            already_read |= {record.id: record for record in sheet.records}
    budget = ReadBudget(most_bytes)
    seed = stats.options.get("seed", 0)

    def find_record(group: DuplicateGroup) -> Record | None:
        """Returns the record of a written copy, or None if there is none or it is not found."""
        written = [copy for copy in group.copies if copy.written]
        if not written:
            return None
        for copy in written:
            if copy.id in already_read:
                return already_read[copy.id]
        first = written[0]
        return Peek(folder, stats.shards_of(first.split, size), budget).find(first.id, seed)

    return [(group, find_record(group)) for group in groups]
