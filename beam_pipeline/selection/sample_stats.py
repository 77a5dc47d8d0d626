"""Counts the input's images, classes and annotations, before any image is read."""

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
# For each key of `SampleStats.annotations`, the column whose sum it holds.
_ANNOTATION_COLUMNS = {
    "boxes": "objects",
    "implausible": "implausible_boxes",
    "masks": "masks",
    "captions": "captions",
    "class masks": "has_class_mask",
}


@dataclass
class SampleStats:
    """Totals over the pending rows of the input, which can be merged in any order."""

    # The number of images in each split. None stands for images that have no split yet.
    images: Counter[str | None] = field(default_factory=Counter)
    # The number of images in each class.
    classes: Counter[str] = field(default_factory=Counter)
    # The lowest image id of each class, for error messages.
    examples: dict[str, str] = field(default_factory=dict)
    # The classes before any edit. They are gathered only if there are edits.
    classes_as_read: set[str] = field(default_factory=set)
    # The numbers of images with more than one label, and with a --group_by value.
    with_several_labels: int = 0
    grouped: int = 0
    # Totals under the keys of `_ANNOTATION_COLUMNS`.
    annotations: Counter[str] = field(default_factory=Counter)
    # The highest number of keypoints of any object.
    most_keypoints: int = 0
    # For each of the user's columns, the narrowest type that holds all its values.
    column_types: dict[str, str] = field(default_factory=dict)
    # For each of those columns that could not be a target, a value that shows why.
    non_numbers: dict[str, str] = field(default_factory=dict)
    # The ids that start or end with white space.
    padded_ids: set[str] = field(default_factory=set)
    # A bit set of the source ids that the input gives: bit n is set if an image has the id n.
    _source_id_bits: int = 0

    def add(self, rows: pa.Table | set[str]) -> None:
        """Counts the pending rows of a table, or adds a set of names to `classes_as_read`.

        Raises DataError if there are more than `MOST_CLASSES` classes.
        """
        if isinstance(rows, set):
            self.classes_as_read |= rows
            return
        rows = tables.keep(rows, manifest.is_pending(rows))
        self.images.update(tables.counts(rows["split"]))
        self.with_several_labels += int((manifest.list_lengths(rows["labels"]) > 1).sum())
        self.grouped += len(rows) - rows["group"].null_count
        self.padded_ids.update(name for name in tables.values(rows["id"]) if name != name.strip())
        self._count_classes(rows)
        for name, column in _ANNOTATION_COLUMNS.items():
            self.annotations[name] += compute.sum(rows[column]).as_py() or 0
        keypoint_counts = tables.numbers(rows["keypoints"])
        self.most_keypoints = int(keypoint_counts.max(initial=self.most_keypoints))
        for key in manifest.user_columns(rows):
            name = key.removeprefix(keys.COLUMN_PREFIX)
            distinct_values = tables.counts(rows[key].drop_null())
            for type_name in set(map(column_types.type_of, distinct_values)):
                self._widen_column(name, type_name)
            non_number = column_types.first_non_number(distinct_values)
            if non_number is not None:
                self.non_numbers.setdefault(name, non_number)
        self._note_source_ids(rows)

    def _count_classes(self, rows: pa.Table) -> None:
        """Adds the rows to the count of each class, with the lowest id as the class's example."""
        rows = rows.select(["id", "labels", "object_labels"]).sort_by("id")
        classes = manifest.classes_of(rows)
        codes, firsts, counts = np.unique(classes.codes, return_index=True, return_counts=True)
        examples = tables.values(rows["id"].take(classes.rows[firsts]))
        for code, count, example in zip(codes, counts.tolist(), examples, strict=True):
            self._count_class(classes.names[code], count, example)

    def _note_source_ids(self, rows: pa.Table) -> None:
        """Sets a bit in `_source_id_bits` for each `input_id` from 0 to below `ID_LIMIT`."""
        given_ids = map(int, tables.values(rows["input_id"].drop_null()))
        usable_ids = [number for number in given_ids if 0 <= number < ID_LIMIT]
        if not usable_ids:
            return
        is_used = np.zeros(max(usable_ids) + 1, bool)
        is_used[usable_ids] = True
        packed = np.packbits(is_used, bitorder="little")
        self._source_id_bits |= int.from_bytes(packed.data, "little")

    def merge(self, other: Self) -> None:
        """Adds the totals of other rows."""
        self.images.update(other.images)
        self.classes_as_read |= other.classes_as_read
        self.with_several_labels += other.with_several_labels
        self.grouped += other.grouped
        self.annotations.update(other.annotations)
        self.most_keypoints = max(self.most_keypoints, other.most_keypoints)
        self.padded_ids |= other.padded_ids
        self.non_numbers |= other.non_numbers
        self._source_id_bits |= other._source_id_bits
        for name, type_name in other.column_types.items():
            self._widen_column(name, type_name)
        for name, count in other.classes.items():
            self._count_class(name, count, other.examples[name])

    def _widen_column(self, name: str, type_name: str) -> None:
        current_type = self.column_types.get(name, type_name)
        self.column_types[name] = column_types.wider(type_name, current_type)

    def _count_class(self, name: str, count: int, example: str) -> None:
        """Adds to a class's count, and keeps the lowest id as its example.

        Raises DataError if there are then more than `MOST_CLASSES` classes.
        """
        self.classes[name] += count
        self.examples[name] = min(example, self.examples.get(name, example))
        if len(self.classes) > MOST_CLASSES:
            raise DataError(
                f"The input has over {MOST_CLASSES:,} classes, such as {name!r} for {example}.\n"
                "If those are not labels, choose another label column, or --input_format flat."
            )

    @property
    def multi_label(self) -> bool:
        """Returns whether any image has more than one label."""
        return self.with_several_labels > 0

    @property
    def total(self) -> int:
        """Returns the number of images in all splits."""
        return self.images.total()

    @property
    def source_ids_are_unique(self) -> bool:
        """Returns whether the input gives every image a different source id below `ID_LIMIT`."""
        return self._source_id_bits.bit_count() == self.total
