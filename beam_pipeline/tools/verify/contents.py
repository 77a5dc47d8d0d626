"""What the records hold, against what `stats.json` says of them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample.tables import as_text

_LABEL, _OBJECT = "label", "object label"
_KEYS = {
    _LABEL: ((keys.LABEL, keys.KAGGLE_CLASS), keys.LABEL_TEXT),
    _OBJECT: ((keys.OBJECT_LABEL,), keys.OBJECT_TEXT),
}


@dataclass
class Contents:
    # The kind of label, its number, and the name beside it, which Kaggle's layout lacks.
    names: set[tuple[str, int, str | None]] = field(default_factory=set)
    # By split, kind and number. As in `stats.json`, they describe the first size.
    counts: Counter[tuple[str, str, int]] = field(default_factory=Counter)

    def add(self, record: Record, split: str, is_first_size: bool) -> None:
        for kind, (number_keys, text_key) in _KEYS.items():
            if numbers := record.values(*number_keys):
                texts: Iterable[str | None] = record.texts(text_key) or itertools.repeat(None)
                self.names.update((kind, *pair) for pair in zip(numbers, texts, strict=False))
                for number in numbers if is_first_size else ():
                    self.counts[split, kind, number] += 1
            elif is_first_size and kind == _LABEL:
                self.counts[split, "unlabelled", 0] += 1
        if is_first_size and (captions := record.values(keys.CAPTION)):
            self.counts[split, "captions", 0] += len(captions)

    def merge(self, other: Self) -> None:
        self.names |= other.names
        self.counts.update(other.counts)

    def misnamed(self, stats: Stats) -> Iterator[str]:
        """The first of each kind: one class out of place moves all that follow."""
        for kind, names in _names(stats).items():
            for _, number, text in sorted((n for n in self.names if n[0] == kind), key=str):
                if number not in names:
                    yield f"{layout.STATS}: it has no class for {kind} {number}, which records hold"
                elif text not in (None, name := as_text(names[number])):
                    yield f"{layout.STATS}: {kind} {number} is {name!r}, but {text!r} in records"
                else:
                    continue
                break

    def miscounted(self, stats: Stats) -> Iterator[str]:
        """The first of each split."""
        names = _names(stats)
        for name, split in stats.splits.items():
            stated = {("unlabelled", 0): ("unlabelled images", split.unlabelled)}
            if split.captions is not None:
                stated["captions", 0] = "captions", split.captions
            for number, each in names[_LABEL].items():
                stated[_LABEL, number] = f"images of {each!r}", split.class_counts.get(each, 0)
            for number, each in names[_OBJECT].items():
                stated[_OBJECT, number] = f"objects of {each!r}", split.object_counts.get(each, 0)
            for (kind, number), (what, count) in stated.items():
                if (held := self.counts[name, kind, number]) != count:
                    yield f"{layout.STATS}: {name} has {count:,} {what}, but its records {held:,}"
                    break


def _names(stats: Stats) -> dict[str, dict[int, str]]:
    return {
        _LABEL: dict(enumerate(stats.classes, stats.label_offset)),
        _OBJECT: dict(zip(stats.object_ids, stats.classes, strict=False)),
    }
