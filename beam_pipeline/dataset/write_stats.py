"""Sums up manifest rows into the totals from which `stats.json` is made."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import changes, manifest, output_layouts, version
from beam_pipeline.dataset.manifest import DROPPED, REJECTED, WRITTEN
from beam_pipeline.dataset.stats import Split
from beam_pipeline.sample import Reject, column_types, tables

_MAX_REJECT_EXAMPLES = 5
# The section of the counts that holds the decoder's notices. Unlike the other sections, it also
# counts images that were dropped afterwards.
FOUND = "found"
# The type of `stat_counts` as a list, for which Arrow has more functions than for a map.
_KEY_VALUE_LIST = pa.list_(pa.struct({"key": pa.string(), "value": pa.int64()}))
# The manifest column of each measure whose sum and range are kept.
_MEASURE_COLUMNS = {"width": "source_width", "height": "source_height", "captions": "captions"}


@dataclass
class WriteStats:
    """Totals over a set of rows.

    Their size does not grow with the number of rows, and merging them in any order gives the same
    result.
    """

    # Counts by `(split, key)`. A key has the form "section/name", as in "class/cat".
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    # The minimum and maximum of each measure, such as "width".
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The number of records that have each `(standard key, dtype, is_list)`.
    features: Counter[tuple[str, str, bool]] = field(default_factory=Counter)
    # The sum of all `stat_moments`.
    moments: list[int] = field(default_factory=list)
    # The `version.hash_sum` of the rows.
    hash_sum: int = 0
    reject_examples: list[Reject] = field(default_factory=list)
    # For each notice in the section `FOUND`, the alphabetically first file that it applies to.
    found_in: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, split: str, rows: pa.Table) -> Self:
        """Returns the totals over encoded rows of one split."""
        totals = cls()
        is_written = manifest.is_written(rows)
        written = tables.keep(rows, is_written)
        rejects = rejects_of(rows)
        counts = Counter(f"reject/{reject.reason}" for reject in rejects)
        drop_reasons = rows["reason"].filter(manifest.has_status(rows, DROPPED))
        for reason, count in tables.counts(drop_reasons).items():
            counts[f"drop/{reason}"] += count
        for status in (WRITTEN, REJECTED):
            change_texts = rows["change"].filter(manifest.has_status(rows, status))
            for change, count in changes.count(change_texts).items():
                counts[f"{status}/{change}"] += count
        counts.update(totals._add_stat_counts(rows, is_written))
        totals.reject_examples = rejects[:_MAX_REJECT_EXAMPLES]
        if len(written):
            totals.count_images(split, written)
            counts.update(totals._add_measures(written))
            totals.hash_sum = version.hash_sum(written)
        totals.counts.update({(split, key): count for key, count in counts.items() if count})
        return totals

    def _add_stat_counts(self, rows: pa.Table, is_written: np.ndarray) -> dict[str, int]:
        """Updates `found_in` and the range of "objects", and returns the sums of `stat_counts`.

        Only written rows count, except in the section `FOUND`.
        """
        pairs = rows["stat_counts"].combine_chunks().cast(_KEY_VALUE_LIST)
        row_of_pair = tables.numbers(compute.list_parent_indices(pairs))
        key_column, value_column = pairs.flatten().flatten()
        key_codes, distinct_keys = tables.codes(key_column)
        values = tables.numbers(value_column)
        sums = {}
        for code, pair_indexes in tables.group_rows(key_codes):
            key = distinct_keys[code]
            row_indexes = row_of_pair[pair_indexes]
            if key.startswith(f"{FOUND}/"):
                notice = key.removeprefix(f"{FOUND}/")
                self._keep_first_file(notice, _first_file(rows.take(row_indexes)))
            else:
                pair_indexes = pair_indexes[is_written[row_indexes]]
            sums[key] = int(values[pair_indexes].sum())
            if key == manifest.MOST_OBJECTS:
                self._widen_range("objects", 0, int(values[pair_indexes].max(initial=0)))
        return sums

    def _add_measures(self, written: pa.Table) -> dict[str, int]:
        """Records the ranges, features and moments of written rows. Returns each measure's sum."""
        sums = {}
        for name, column in _MEASURE_COLUMNS.items():
            values = tables.numbers(written[column])
            sums[f"sum/{name}"] = int(values.sum())
            self._widen_range(name, int(values.min()), int(values.max()))
        for record_keys, count in tables.counts(written["record_keys"]).items():
            types = {key: (dtype, is_list) for key, dtype, is_list in json.loads(record_keys)}
            for key, (dtype, is_list) in output_layouts.to_standard(types).items():
                self.features[key, dtype, is_list] += count
        moments = tables.numbers(compute.list_flatten(written["stat_moments"]))
        self.moments = moments.reshape(len(written), -1).sum(axis=0).tolist()
        return sums

    def count_images(self, split: str, rows: pa.Table) -> None:
        """Counts these rows as written images of a split, with their labels and column values."""
        self.counts[split, "images/written"] += len(rows)
        is_unlabelled = manifest.list_lengths(rows["labels"]) == 0
        self.counts[split, "images/unlabelled"] += int(is_unlabelled.sum())
        for name, count in tables.counts(compute.list_flatten(rows["labels"])).items():
            self.counts[split, f"class/{name}"] += count
        for key in manifest.user_columns(rows):
            texts = compute.ascii_lower(rows[key].drop_null())
            has_value = ~tables.is_in(texts, column_types.MISSING)
            self.counts[split, f"values/{key}"] += int(has_value.sum())

    def merge(self, other: Self) -> None:
        """Adds the totals of `other` to these totals, in place."""
        self.counts.update(other.counts)
        self.features.update(other.features)
        self.hash_sum += other.hash_sum
        for measure, (low, high) in other.ranges.items():
            self._widen_range(measure, low, high)
        moment_pairs = itertools.zip_longest(self.moments, other.moments, fillvalue=0)
        self.moments = list(map(sum, moment_pairs))
        rejects = sorted(self.reject_examples + other.reject_examples)
        self.reject_examples = rejects[:_MAX_REJECT_EXAMPLES]
        for notice, file in other.found_in.items():
            self._keep_first_file(notice, file)

    add = merge

    def _keep_first_file(self, notice: str, file: str) -> None:
        self.found_in[notice] = min(file, self.found_in.get(notice, file))

    def _widen_range(self, measure: str, low: int, high: int) -> None:
        old_low, old_high = self.ranges.get(measure, (low, high))
        self.ranges[measure] = min(low, old_low), max(high, old_high)

    def section(self, name: str, split: str | None = None) -> Counter[str]:
        """Returns the counts whose keys start with `name/`, sorted and without that prefix.

        The counts are those of one split, or the sums over all splits if `split` is None.
        """
        prefix = f"{name}/"
        sums: Counter[str] = Counter()
        for (counted_split, key), count in self.counts.items():
            if split in (None, counted_split) and key.startswith(prefix):
                sums[key.removeprefix(prefix)] += count
        return Counter(dict(sorted(sums.items())))

    def written(self, split: str | None = None) -> int:
        """Returns the number of written images in one split, or in all if `split` is None."""
        return self.section("images", split)["written"]

    def split(self, name: str, classes: Sequence[str]) -> Split:
        """Returns one split's section of `stats.json`, with its classes in the given order."""
        images = self.section("class", name)
        objects = self.section("object", name)
        pixels = self.section("pixels", name)
        annotations = self.section("held", name)
        return Split(
            count=self.written(name),
            class_counts={label: images[label] for label in classes} if images else {},
            unlabelled=self.section("images", name)["unlabelled"],
            object_counts={label: objects[label] for label in classes} if objects else {},
            masks=annotations["masks"],
            class_masks=annotations["class_masks"],
            captions=annotations["captions"],
            mask_pixels={value: pixels[value] for value in sorted(pixels, key=int)},
        )

    def largest(self, measure: str) -> int:
        """Returns the maximum of a measure such as "objects", or 0 if no image had the measure."""
        _, maximum = self.ranges.get(measure, (0, 0))
        return maximum


def rejects_of(rows: pa.Table) -> list[Reject]:
    """Returns the rejected images among the rows, sorted by id."""
    rejected = rows.select(Reject._fields).filter(manifest.has_status(rows, REJECTED))
    columns = map(tables.values, rejected.columns)
    return sorted(map(Reject, *columns))


def _first_file(rows: pa.Table) -> str:
    return min(tables.values(compute.coalesce(rows["source"], rows["id"])))
