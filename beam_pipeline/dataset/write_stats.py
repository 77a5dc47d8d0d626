"""The sums over all that was written."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from beam_pipeline.dataset.manifest import DROPPED, REJECTED, ManifestRow, Moments
from beam_pipeline.dataset.stats import Split
from beam_pipeline.sample import Reject

_MOST_EXAMPLES = 5
# This section counts what the decoder noticed, also in images that were dropped afterwards.
FOUND = "found"


@dataclass
class WriteStats:
    """Bounded in size, and merged in any order with the same result."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    features: Counter[tuple[str, str, bool]] = field(default_factory=Counter)
    moments: list[Moments] = field(default_factory=list)
    reject_examples: list[Reject] = field(default_factory=list)
    # A file for each of the findings under `FOUND`.
    found_in: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, split: str, rows: Sequence[ManifestRow]) -> Self:
        rejects = sorted(row.as_reject() for row in rows if row.status == REJECTED)
        totals = cls(reject_examples=rejects[:_MOST_EXAMPLES])
        counts = Counter(f"reject/{reject.reason}" for reject in rejects)
        counts.update(f"drop/{row.reason}" for row in rows if row.status == DROPPED)
        for (status, change), count in Counter((row.status, row.change) for row in rows).items():
            counts.update({f"{status}/{name}": count for name in (change or "").split()})
        for row in rows:
            if FOUND in (row.summands or ""):
                found = [key for key in row.sums().counts if key.startswith(f"{FOUND}/")]
                counts.update(found if row.status == DROPPED else ())
                for key in found:
                    totals._note(key.removeprefix(f"{FOUND}/"), row.source or row.id)
        written = [row for row in rows if row.is_written]
        for labels, count in Counter(tuple(row.labels) for row in written).items():
            totals.count_image(split, labels, count)
        sums = [row.sums() for row in written]
        counts.update({key: sum(its) for key, its in _by_key(s.counts for s in sums).items()})
        for key, values in _by_key(each.measures for each in sums).items():
            counts[f"sum/{key}"] += sum(values)
            totals._widen(key, min(values), max(values))
        totals.counts.update({(split, key): count for key, count in counts.items() if count})
        for described, count in Counter(row.record_keys or "[]" for row in written).items():
            totals.features.update({tuple(feature): count for feature in json.loads(described)})
        totals.moments = _sum_moments([each.moments for each in sums])
        return totals

    def count_image(self, split: str, labels: Sequence[str], times: int = 1) -> None:
        self.counts[split, "images/written"] += times
        self.counts[split, "images/unlabelled"] += times * (not labels)
        for name in labels:
            self.counts[split, f"class/{name}"] += times

    def merge(self, other: Self) -> None:
        self.counts.update(other.counts)
        self.features.update(other.features)
        for key, (low, high) in other.ranges.items():
            self._widen(key, low, high)
        self.moments = _sum_moments([each for each in (self.moments, other.moments) if each])
        self.reject_examples = sorted(self.reject_examples + other.reject_examples)[:_MOST_EXAMPLES]
        for finding, file in other.found_in.items():
            self._note(finding, file)

    def _note(self, finding: str, file: str) -> None:
        self.found_in[finding] = min(file, self.found_in.get(finding, file))

    def _widen(self, key: str, low: int, high: int) -> None:
        old_low, old_high = self.ranges.get(key, (low, high))
        self.ranges[key] = min(low, old_low), max(high, old_high)

    def section(self, name: str, split: str | None = None) -> Counter[str]:
        """The counts under `name/`, in one split or in all, sorted by what follows the slash."""
        found: Counter[str] = Counter()
        for (its_split, key), count in self.counts.items():
            if split in (None, its_split) and key.startswith(f"{name}/"):
                found[key[len(name) + 1 :]] += count
        return Counter(dict(sorted(found.items())))

    def written(self, split: str | None = None) -> int:
        return self.section("images", split)["written"]

    def split(self, name: str, classes: Sequence[str]) -> Split:
        images, objects = self.section("class", name), self.section("object", name)
        pixels, held = self.section("pixels", name), self.section("held", name)
        return Split(
            count=self.written(name),
            class_counts={each: images[each] for each in classes} if images else {},
            unlabelled=self.section("images", name)["unlabelled"],
            object_counts={each: objects[each] for each in classes} if objects else {},
            masks=held["masks"],
            class_masks=held["class_masks"],
            captions=held["captions"],
            mask_pixels={value: pixels[value] for value in sorted(pixels, key=int)},
        )

    def largest(self, measure: str) -> int:
        return self.ranges.get(measure, (0, 0))[1]


def _by_key(many: Iterable[dict[str, int]]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for key, value in itertools.chain.from_iterable(map(dict.items, many)):
        found[key].append(value)
    return found


def _sum_moments(many: list[list[Moments]]) -> list[Moments]:
    return [
        [sum(column) for column in zip(*of_one_size, strict=True)]
        for of_one_size in zip(*many, strict=True)
    ]
