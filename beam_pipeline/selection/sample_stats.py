"""Counts over all images, taken before any is read."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import keys, manifest
from beam_pipeline.errors import DataError
from beam_pipeline.sample import column_types, tables

MOST_CLASSES = 100_000
# TPU input pipelines carry `image/source_id` as a float32, which is exact below this.
ID_LIMIT = 2**24
# This has the column that is summed for each key of `SampleStats.annotations`.
_SUMMED = {
    "boxes": "objects",
    "implausible": "implausible_boxes",
    "masks": "masks",
    "captions": "captions",
    "class masks": "has_class_mask",
}


@dataclass
class SampleStats:
    """Splits are None for images that have none yet."""

    images: Counter[str | None] = field(default_factory=Counter)
    classes: Counter[str] = field(default_factory=Counter)
    # The first image of each class, for error messages.
    examples: dict[str, str] = field(default_factory=dict)
    # These are the classes before any edit. They are gathered only if there are edits.
    classes_as_read: set[str] = field(default_factory=set)
    with_several_labels: int = 0
    grouped: int = 0
    annotations: Counter[str] = field(default_factory=Counter)
    most_keypoints: int = 0
    column_types: dict[str, str] = field(default_factory=dict)
    # These are the ids that start or end with white space.
    padded_ids: set[str] = field(default_factory=set)
    # One bit for each id that a source gave.
    _ids: int = 0

    def add(self, rows: pa.Table | set[str]) -> None:
        """Counts the rows that are pending, or adds names to `classes_as_read`."""
        if isinstance(rows, set):
            self.classes_as_read |= rows
            return
        rows = tables.keep(rows, manifest.is_pending(rows))
        self.images.update(tables.counts(rows["split"]))
        self.with_several_labels += int((manifest.list_lengths(rows["labels"]) > 1).sum())
        self.grouped += len(rows) - rows["group"].null_count
        self.padded_ids.update(name for name in tables.values(rows["id"]) if name != name.strip())
        self._count_classes(rows)
        for name, column in _SUMMED.items():
            self.annotations[name] += compute.sum(rows[column]).as_py() or 0
        self.most_keypoints = int(
            tables.numbers(rows["keypoints"]).max(initial=self.most_keypoints)
        )
        for key in manifest.user_columns(rows):
            for type_name in set(map(column_types.type_of, tables.counts(rows[key].drop_null()))):
                self._widen_column(key.removeprefix(keys.COLUMN_PREFIX), type_name)
        given = map(int, tables.values(rows["input_id"].drop_null()))
        if numbers := [number for number in given if 0 <= number < ID_LIMIT]:
            is_given = np.zeros(max(numbers) + 1, bool)
            is_given[numbers] = True
            self._ids |= int.from_bytes(np.packbits(is_given, bitorder="little").data, "little")

    def _count_classes(self, rows: pa.Table) -> None:
        rows = rows.select(["id", "labels", "object_labels"]).sort_by("id")
        classes = manifest.classes_of(rows)
        codes, firsts, counts = np.unique(classes.codes, return_index=True, return_counts=True)
        examples = tables.values(rows["id"].take(classes.rows[firsts]))
        for code, count, example in zip(codes, counts.tolist(), examples, strict=True):
            self._count_class(classes.names[code], count, example)

    def merge(self, other: Self) -> None:
        self.images.update(other.images)
        self.classes_as_read |= other.classes_as_read
        self.with_several_labels += other.with_several_labels
        self.grouped += other.grouped
        self.annotations.update(other.annotations)
        self.most_keypoints = max(self.most_keypoints, other.most_keypoints)
        self.padded_ids |= other.padded_ids
        self._ids |= other._ids
        for name, type_name in other.column_types.items():
            self._widen_column(name, type_name)
        for name, count in other.classes.items():
            self._count_class(name, count, other.examples[name])

    def _widen_column(self, name: str, type_name: str) -> None:
        self.column_types[name] = column_types.wider(
            type_name, self.column_types.get(name, type_name)
        )

    def _count_class(self, name: str, count: int, example: str) -> None:
        self.classes[name] += count
        self.examples[name] = min(example, self.examples.get(name, example))
        if len(self.classes) > MOST_CLASSES:
            raise DataError(
                f"The input has over {MOST_CLASSES:,} classes, such as {name!r} for {example}.\n"
                "If those are not labels, choose another label column, or --input_format flat."
            )

    @property
    def multi_label(self) -> bool:
        return self.with_several_labels > 0

    @property
    def total(self) -> int:
        return self.images.total()

    @property
    def source_ids_are_unique(self) -> bool:
        return self._ids.bit_count() == self.total
