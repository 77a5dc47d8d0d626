"""The sums over all that was written."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import changes, manifest
from beam_pipeline.dataset.manifest import DROPPED, REJECTED, WRITTEN
from beam_pipeline.dataset.stats import Split
from beam_pipeline.sample import Reject, tables

_MOST_EXAMPLES = 5
# This section counts what the decoder noticed, also in images that were dropped afterwards.
FOUND = "found"
_PAIRS = pa.list_(pa.struct({"key": pa.string(), "value": pa.int64()}))
_MEASURES = {"width": "source_width", "height": "source_height", "captions": "captions"}


@dataclass
class WriteStats:
    """Bounded in size, and merged in any order with the same result."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    features: Counter[tuple[str, str, bool]] = field(default_factory=Counter)
    # The sum of all `stat_moments`.
    moments: list[int] = field(default_factory=list)
    reject_examples: list[Reject] = field(default_factory=list)
    # A file for each of the findings under `FOUND`.
    found_in: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, split: str, rows: pa.Table) -> Self:
        """Sums up encoded rows of one split."""
        totals, is_written = cls(), manifest.is_written(rows)
        written, rejects = tables.keep(rows, is_written), rejects_of(rows)
        counts = Counter(f"reject/{reject.reason}" for reject in rejects)
        dropped = rows["reason"].filter(manifest.has_status(rows, DROPPED))
        counts.update({f"drop/{why}": count for why, count in tables.counts(dropped).items()})
        for status in (WRITTEN, REJECTED):
            of_status = rows["change"].filter(manifest.has_status(rows, status))
            counts.update({f"{status}/{k}": n for k, n in changes.count(of_status).items()})
        counts.update(totals._sum_stat_counts(rows, is_written))
        totals.reject_examples = rejects[:_MOST_EXAMPLES]
        if len(written):
            totals.count_images(split, written)
            counts.update(totals._measure(written))
        totals.counts.update({(split, key): count for key, count in counts.items() if count})
        return totals

    def _sum_stat_counts(self, rows: pa.Table, is_written: np.ndarray) -> dict[str, int]:
        pairs = rows["stat_counts"].combine_chunks().cast(_PAIRS)
        owners = tables.numbers(compute.list_parent_indices(pairs))
        names, values = pairs.flatten().flatten()
        (codes, distinct), values = tables.codes(names), tables.numbers(values)
        sums = {}
        for code, places in tables.group_rows(codes):
            key = distinct[code]
            if key.startswith(f"{FOUND}/"):
                self._note(key.removeprefix(f"{FOUND}/"), _first_file(rows.take(owners[places])))
            else:
                places = places[is_written[owners[places]]]
            sums[key] = int(values[places].sum())
            if key == manifest.MOST_OBJECTS:
                self._widen("objects", 0, int(values[places].max(initial=0)))
        return sums

    def _measure(self, written: pa.Table) -> dict[str, int]:
        """Takes in the ranges, the keys and the pixels of written rows. Returns some sums."""
        sums = {}
        for name, column in _MEASURES.items():
            values = tables.numbers(written[column])
            sums[f"sum/{name}"] = int(values.sum())
            self._widen(name, int(values.min()), int(values.max()))
        for described, count in tables.counts(written["record_keys"]).items():
            self.features.update({tuple(feature): count for feature in json.loads(described)})
        moments = tables.numbers(compute.list_flatten(written["stat_moments"]))
        self.moments = moments.reshape(len(written), -1).sum(axis=0).tolist()
        return sums

    def count_images(self, split: str, rows: pa.Table) -> None:
        """Counts these rows as written, with their labels."""
        self.counts[split, "images/written"] += len(rows)
        unlabelled = manifest.list_lengths(rows["labels"]) == 0
        self.counts[split, "images/unlabelled"] += int(unlabelled.sum())
        for name, count in tables.counts(compute.list_flatten(rows["labels"])).items():
            self.counts[split, f"class/{name}"] += count

    def merge(self, other: Self) -> None:
        self.counts.update(other.counts)
        self.features.update(other.features)
        for key, (low, high) in other.ranges.items():
            self._widen(key, low, high)
        self.moments = list(
            map(sum, itertools.zip_longest(self.moments, other.moments, fillvalue=0))
        )
        self.reject_examples = sorted(self.reject_examples + other.reject_examples)[:_MOST_EXAMPLES]
        for note, file in other.found_in.items():
            self._note(note, file)

    add = merge

    def _note(self, note: str, file: str) -> None:
        self.found_in[note] = min(file, self.found_in.get(note, file))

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


def rejects_of(rows: pa.Table) -> list[Reject]:
    """Returns the rejected images among the rows, sorted by id."""
    rejected = rows.select(Reject._fields).filter(manifest.has_status(rows, REJECTED))
    return sorted(map(Reject, *map(tables.values, rejected.columns)))


def _first_file(rows: pa.Table) -> str:
    return min(tables.values(compute.coalesce(rows["source"], rows["id"])))
