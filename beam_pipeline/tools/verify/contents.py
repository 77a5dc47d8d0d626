"""Compares the labels and captions in the records with what `stats.json` says about them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Split, Stats
from beam_pipeline.sample.tables import as_text

# The kinds of things that are counted. The last two have no label number, so they use 0.
_LABEL = "label"
_OBJECT = "object label"
_UNLABELLED = "unlabelled"
_CAPTIONS = "captions"
# For each kind of label: the key of its numbers, and the key of its class names.
_KEYS_BY_KIND = {
    _LABEL: (keys.LABEL, keys.LABEL_TEXT),
    _OBJECT: (keys.OBJECT_LABEL, keys.OBJECT_TEXT),
}


@dataclass
class Contents:
    """A tally of the labels and captions that some records hold."""

    # Each label that was seen: its kind, its number, and the class name that is stored with it.
    # The name is None in Kaggle's layout, which stores no names.
    labels: set[tuple[str, int, str | None]] = field(default_factory=set)
    # The counts by split, kind and label number. Like those in `stats.json`, they cover only the
    # first stored size.
    counts: Counter[tuple[str, str, int]] = field(default_factory=Counter)

    def add(self, record: Record, split: str, is_first_size: bool) -> None:
        """Notes a record's labels, and counts its contents if it is of the first stored size."""
        for kind, (number_key, name_key) in _KEYS_BY_KIND.items():
            numbers = record.values(number_key)
            if numbers:
                names: Iterable[str | None] = record.texts(name_key) or itertools.repeat(None)
                pairs = zip(numbers, names, strict=False)
                self.labels.update((kind, number, name) for number, name in pairs)
                if is_first_size:
                    for number in numbers:
                        self.counts[split, kind, number] += 1
            elif is_first_size and kind == _LABEL:
                self.counts[split, _UNLABELLED, 0] += 1
        if is_first_size:
            captions = record.values(keys.CAPTION)
            if captions:
                self.counts[split, _CAPTIONS, 0] += len(captions)

    def merge(self, other: Self) -> None:
        """Adds another tally to this one."""
        self.labels |= other.labels
        self.counts.update(other.counts)

    def name_problems(self, stats: Stats) -> Iterator[str]:
        """Yields a message if a label number has another class in `stats.json`, or none.

        Only the first problem of each kind of label is given, because one misplaced class shifts
        all the classes after it.
        """
        for kind, class_by_number in _classes_by_number(stats).items():
            labels = [label for label in self.labels if label[0] == kind]
            for _, number, in_records in sorted(labels, key=str):
                if number not in class_by_number:
                    yield f"{layout.STATS}: it has no class for {kind} {number}, which records hold"
                    break
                stated = as_text(class_by_number[number])
                if in_records not in (None, stated):
                    yield (
                        f"{layout.STATS}: {kind} {number} is {stated!r}, "
                        f"but {in_records!r} in records"
                    )
                    break

    def count_problems(self, stats: Stats) -> Iterator[str]:
        """Yields a message for the first count of each split that differs from `stats.json`."""
        classes = _classes_by_number(stats)
        for name, split in stats.splits.items():
            for (kind, number), (noun, stated) in _stated_counts(split, classes).items():
                actual = self.counts[name, kind, number]
                if actual != stated:
                    yield (
                        f"{layout.STATS}: {name} has {stated:,} {noun}, "
                        f"but its records have {actual:,}"
                    )
                    break


def _classes_by_number(stats: Stats) -> dict[str, dict[int, str]]:
    """Returns, for each kind of label, the class name that each label number stands for."""
    return {
        _LABEL: dict(enumerate(stats.classes, stats.label_offset)),
        _OBJECT: dict(zip(stats.object_ids, stats.classes, strict=False)),
    }


def _stated_counts(
    split: Split, classes: dict[str, dict[int, str]]
) -> dict[tuple[str, int], tuple[str, int]]:
    """Returns a split's counts by kind and label number, each after a noun for messages."""
    stated = {(_UNLABELLED, 0): ("unlabelled images", split.unlabelled)}
    if split.captions is not None:
        stated[_CAPTIONS, 0] = ("captions", split.captions)
    for number, name in classes[_LABEL].items():
        stated[_LABEL, number] = (f"images of {name!r}", split.class_counts.get(name, 0))
    for number, name in classes[_OBJECT].items():
        stated[_OBJECT, number] = (f"objects of {name!r}", split.object_counts.get(name, 0))
    return stated
