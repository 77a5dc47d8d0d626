"""Joins the requested splits of one or more data sets into one sequence of numbered records."""

import copy
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.values import parse_size, split_list
from beam_pipeline.dataset import published
from beam_pipeline.dataset.slices import parse_slice
from beam_pipeline.dataset.stats import class_weights
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.reading import fields
from beam_pipeline.reading.fields import Vocabulary
from beam_pipeline.reading.stored import ByteRange, StoredSet, fixed_size, stored_size
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import TEST, VALIDATION

if TYPE_CHECKING:
    import pyarrow as pa

    from beam_pipeline.reading.column_fields import ColumnField

_Path = str | os.PathLike[str]
# One folder, a list of folders, or a dict from each folder to its share of the training batches.
Folders = _Path | Sequence[_Path] | Mapping[Any, float]


class RecordSource:
    """All records that a reader is asked for.

    A record's number counts through the whole splits of all data sets. A *view* is a part of those
    records, which slices such as "train[:10%]" and the condition `where` choose. `files_for` takes
    a folder, and returns the object whose `stat` and `read` access its files.

    Attributes:
        splits: The names of the splits, without any slices.
        numbers: The numbers of the records to read. They are a range unless this is a view.
        columns: The values of each column field, by record number. `with_columns` fills it.
    """

    def __init__(
        self,
        folders: Folders,
        split: str | Sequence[str],
        image_size: Any,
        files_for: Callable[[str], Any] = lambda _: storage,
        where: str | None = None,
    ) -> None:
        slices = [parse_slice(name) for name in split_list(split)]
        self.splits = list(dict.fromkeys(part.split for part in slices))
        if isinstance(folders, str | os.PathLike):
            paths = [os.fspath(folders)]
        else:
            paths = [os.fspath(folder) for folder in folders]
        if not self.splits or not paths:
            raise UsageError("Name a folder and a split.")
        wanted_size = _parse_size(image_size)
        self.sets = [StoredSet(path, self.splits, wanted_size, files_for(path)) for path in paths]
        counts = [stored.count for stored in self.sets]
        all_stats = [stored.stats for stored in self.sets]

        # Whether the user gave each data set a share. Otherwise its weight is its record count.
        self.is_weighted = isinstance(folders, Mapping)
        self.weights: list[float] = list(counts)
        if isinstance(folders, Mapping):
            self.weights = list(folders.values())
            if not all(0 < weight < math.inf for weight in self.weights):
                raise UsageError(f"Each data set needs a weight above 0, not {self.weights}.")

        # The number of each data set's first record, followed by the total count.
        self.starts = np.cumsum([0, *counts])
        self.numbers: np.ndarray | range = range(sum(counts))
        if where is not None or not all(part.is_whole for part in slices):
            # This loads pyarrow, which a process that only decodes never needs.
            from beam_pipeline.reading import views

            masks = [views.in_view(stored, slices, where) for stored in self.sets]
            self.numbers = np.flatnonzero(np.concatenate(masks))
        self.columns: dict[str, ColumnField] = {}
        # All column fields that have been read. Copies of this source share them.
        self._read_columns: dict[str, ColumnField] = {}
        # How messages refer to the data sets.
        self.name = " and ".join(stored.folder for stored in self.sets)
        # The size of the decoded images, or None if each keeps its own size.
        self.size = wanted_size or fixed_size(all_stats[0], self.sets[0].size)
        classes: list[str] = []
        for stats in all_stats:
            classes += stats.classes
        self.vocabulary = Vocabulary(
            classes=list(dict.fromkeys(classes)),
            multi_label=any(stats.multi_label for stats in all_stats),
            max_objects=max(stats.max_objects for stats in all_stats),
            max_captions=max(stats.max_captions for stats in all_stats),
        )

    @property
    def count(self) -> int:
        """Returns the number of records to read."""
        return len(self.numbers)

    @property
    def is_view(self) -> bool:
        """Returns whether only chosen records of the splits are read."""
        return not isinstance(self.numbers, range)

    def view(self, numbers: np.ndarray | range) -> "RecordSource":
        """Returns a view of the records with these numbers."""
        source = copy.copy(self)
        source.numbers = as_array(numbers)
        return source

    def table(self, names: Sequence[str]) -> "pa.Table":
        """Returns columns of the manifest, such as `id` and `sha256`, for the records to read."""
        import pyarrow as pa

        pieces = [stored.table(names) for stored in self.sets]
        rows = pa.concat_tables(pieces, promote_options="permissive")
        return rows.take(self.numbers) if self.is_view else rows

    def with_columns(self, names: Sequence[str]) -> "RecordSource":
        """Returns the same records, with the values of these column fields in `columns`.

        Raises a `DataError` if an attached column has no value for one of the records.
        """
        source = copy.copy(self)
        source.columns = {name: self._column_field(name) for name in names}
        for field in source.columns.values():
            field.check_complete(as_array(self.numbers))
        return source

    def _column_field(self, name: str) -> "ColumnField":
        from beam_pipeline.reading.column_fields import ColumnField

        if name not in self._read_columns:
            self._read_columns[name] = ColumnField(self.sets, self._shared_columns()[name])
        return self._read_columns[name]

    def for_windows(self, share: float) -> "RecordSource":
        """Returns the same records at the stored sizes that suit windows of a share of each side.

        Such a size is the smallest whose windows cover the output size, or else the largest.
        """
        if share == 1 or not self.size:
            return self
        wanted = Size(*(round(side / share) for side in self.size))
        source = copy.copy(self)
        source.sets = []
        for stored in self.sets:
            chosen = stored
            if stored_size(stored.stats, wanted) != stored.size:
                chosen = StoredSet(stored.folder, self.splits, wanted, stored.files)
                if chosen.digest != stored.digest:
                    raise published.replaced_error(stored.folder)
                # Columns may have been attached meanwhile.
                chosen.stats = stored.stats
            source.sets.append(chosen)
        return source

    @property
    def is_held_out(self) -> bool:
        """Returns whether the validation split or the test split is being read."""
        return VALIDATION in self.splits or TEST in self.splits

    @property
    def is_remote(self) -> bool:
        """Returns whether any of the data sets is in a bucket."""
        return any("://" in stored.folder for stored in self.sets)

    @property
    def record_bytes(self) -> int:
        """Returns the mean size of a record in bytes, which is at least 1."""
        total_bytes = sum(stored.bytes for stored in self.sets)
        if self.is_view:
            lengths = np.concatenate([np.diff(stored.offsets) for stored in self.sets])
            total_bytes = int(lengths[self.numbers].sum())
        return max(1, total_bytes // max(1, self.count))

    def choose_fields(self, wanted: Sequence[str] | None) -> tuple[str, ...]:
        """Returns the wanted field names without repeats, or the default fields for None.

        Raises a `DataError` if a data set lacks a wanted field, or if the data sets do not all
        hold images or all hold the same kind of features.
        """
        available = self.record_fields()
        if "image" not in available and "features" not in available:
            raise DataError(f"{self.name} hold different kinds of record.\nRead them one by one.")
        if wanted is None:
            return tuple(name for name in available if name not in fields.ON_REQUEST)
        names = split_list(wanted)
        if not names:
            raise UsageError("fields is empty.\nName a field, or pass None for the usual ones.")
        if not set(names) <= set(available):
            available += self._shared_columns()
        for name in names:
            if name not in available:
                raise DataError(
                    f"{self.name} has no field {name!r}.\nChoose from {', '.join(available)}."
                )
        return tuple(dict.fromkeys(names))

    def record_fields(self) -> list[str]:
        """Returns the fields that all data sets' records have, with the same meaning."""
        first, *others = (stored.stats for stored in self.sets)
        shared = fields.available(first)
        for stats in others:
            compatible = set(fields.available(stats))
            if stats.feature_map != first.feature_map:
                compatible.discard("features")
            if stats.keypoint_names != first.keypoint_names:
                compatible.discard("keypoints")
            if stats.classes != first.classes:
                compatible.discard("class_mask")
            shared = [name for name in shared if name in compatible]
        return shared

    def _shared_columns(self) -> dict[str, str]:
        """Returns the column of the manifest for each further field that every data set has."""
        from beam_pipeline.reading import column_fields

        taken = [*self.record_fields(), "valid"]
        first, *others = (column_fields.available(stored.stats, taken) for stored in self.sets)
        return {name: first[name] for name in first if all(name in other for other in others)}

    def class_weights(self) -> dict[int, float]:
        """Returns a weight for each label, with which all classes count equally in training.

        An image has the weight 1 on average. The counts are those of the training records that are
        being read, or of all training splits if none is. A class without images there gets 0.
        """
        counts: dict[str, Any] = defaultdict(int)
        for set_index, weight in enumerate(self.weights):
            images, class_counts = self._training_counts(set_index)
            for class_name, count in class_counts.items():
                if self.is_weighted:
                    # With shares, a class counts as often as it is drawn.
                    counts[class_name] += count * weight / images
                else:
                    counts[class_name] += count
        weights = class_weights(counts)
        return {label: weights.get(name, 0.0) for label, name in enumerate(self.vocabulary.classes)}

    def _training_counts(self, set_index: int) -> tuple[int, Mapping[str, int]]:
        """Returns how many images of one data set count for the weights, and how many by class."""
        stored = self.sets[set_index]
        splits = stored.stats.splits
        training_splits = [name for name in splits if name not in (VALIDATION, TEST)]
        splits_being_read = [name for name in training_splits if name in self.splits]
        if self.is_view and splits_being_read:
            from pyarrow import compute

            from beam_pipeline.sample import tables

            split_counts = [splits[name].count for name in self.splits]
            is_training = np.repeat(np.isin(self.splits, training_splits), split_counts)
            numbers = self.numbers_of(set_index) - self.starts[set_index]
            labels = stored.table(["labels"])["labels"].take(numbers[is_training[numbers]])
            return len(labels), tables.counts(compute.list_flatten(labels))
        counted = [splits[name] for name in splits_being_read or training_splits]
        class_counts: Counter[str] = Counter()
        for split in counted:
            class_counts.update(split.class_counts)
        return sum(split.count for split in counted), class_counts

    @property
    def has_target(self) -> bool:
        """Returns whether the records have a numeric target in place of a label."""
        return "target" in self.record_fields()

    def labelled(self) -> np.ndarray:
        """Returns the numbers of the records to read that have a label, or else a target."""
        from beam_pipeline.dataset import manifest
        from beam_pipeline.sample import tables

        masks = []
        for stored in self.sets:
            if self.has_target:
                name = manifest.published_name(stored.stats.target_key or "")
                masks.append(tables.is_known(stored.table([name])[name]))
            else:
                masks.append(manifest.list_lengths(stored.table(["labels"])["labels"]) > 0)
        numbers = as_array(self.numbers)
        return numbers[np.concatenate(masks)[numbers]]

    def unlabelled(self) -> int:
        """Returns the number of records that have no label, or else no target."""
        total = 0
        for stored in self.sets:
            total += sum(stored.stats.splits[split].unlabelled for split in self.splits)
        if self.has_target or (total and self.is_view):
            return self.count - len(self.labelled())
        return total

    def numbers_of(self, set_index: int) -> np.ndarray:
        """Returns the numbers of the records to read that one data set holds."""
        numbers = as_array(self.numbers)
        return numbers[self.set_of(numbers) == set_index]

    def set_of(self, numbers: Any) -> Any:
        """Returns the index of the data set that holds each of these record numbers."""
        return np.searchsorted(self.starts, numbers, "right") - 1

    def locate(self, numbers: np.ndarray) -> np.ndarray:
        """Returns a row for each record: the index of its shard, and its start and end there."""
        set_indices = self.set_of(numbers)
        locations = np.empty((len(numbers), 3), np.int64)
        for set_index, stored in enumerate(self.sets):
            is_in_set = set_indices == set_index
            locations[is_in_set] = stored.locate(numbers[is_in_set] - self.starts[set_index])
        return locations

    def ranges(self, numbers: np.ndarray) -> Iterator[tuple[int, ByteRange]]:
        """Yields byte ranges that cover these records, each after the index of its data set.

        The record numbers in a byte range count from the start of that data set.
        """
        set_indices = self.set_of(numbers)
        for set_index, stored in enumerate(self.sets):
            numbers_in_set = numbers[set_indices == set_index] - self.starts[set_index]
            for byte_range in stored.ranges(numbers_in_set, self.is_view):
                yield set_index, byte_range


def as_array(numbers: np.ndarray | range) -> np.ndarray:
    """Returns record numbers as an array. numpy would convert a range one number at a time."""
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return numbers


def _parse_size(value: Any) -> Size | None:
    """Returns an `image_size` argument as a `Size` or None, or raises `UsageError`."""
    if value is None:
        return None
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else value
    try:
        return parse_size(text)
    except ValueError:
        raise UsageError(
            f'image_size must be like 224, "320x240" or (width, height), not {value!r}.'
        ) from None
