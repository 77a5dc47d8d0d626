"""Joins the requested splits of one or more data sets into one sequence of numbered records."""

import copy
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.values import parse_size, split_list
from beam_pipeline.dataset import published
from beam_pipeline.dataset.stats import class_weights
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.reading import fields
from beam_pipeline.reading.fields import Vocabulary
from beam_pipeline.reading.stored import ByteRange, StoredSet, fixed_size, stored_size
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import TEST, VALIDATION, split_named

_Path = str | os.PathLike[str]
# One folder, a list of folders, or a dict from each folder to its share of the training batches.
Folders = _Path | Sequence[_Path] | Mapping[Any, float]


class RecordSource:
    """All records that a reader is asked for, numbered from 0 across the data sets.

    `files_for` takes a folder, and returns the object whose `stat` and `read` access its files.
    """

    def __init__(
        self,
        folders: Folders,
        split: str | Sequence[str],
        image_size: Any,
        files_for: Callable[[str], Any] = lambda _: storage,
    ) -> None:
        self.splits = list(dict.fromkeys(split_named(name) or name for name in split_list(split)))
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
        self.count = sum(counts)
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
        return max(1, total_bytes // max(1, self.count))

    def choose_fields(self, wanted: Sequence[str] | None) -> tuple[str, ...]:
        """Returns the wanted field names without repeats, or the default fields for None.

        Raises a `DataError` if a data set lacks a wanted field, or if the data sets do not all
        hold images or all hold the same kind of features.
        """
        available = self._shared_fields()
        if "image" not in available and "features" not in available:
            raise DataError(f"{self.name} hold different kinds of record.\nRead them one by one.")
        if wanted is None:
            return tuple(name for name in available if name not in fields.ON_REQUEST)
        names = split_list(wanted)
        for name in names:
            if name not in available:
                raise DataError(
                    f"{self.name} has no field {name!r}.\nChoose from {', '.join(available)}."
                )
        return tuple(dict.fromkeys(names))

    def _shared_fields(self) -> list[str]:
        """Returns the fields that every data set has, and that mean the same in all of them."""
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

    def class_weights(self) -> dict[int, float]:
        """Returns a weight for each label, with which all classes count equally in training.

        An image has the weight 1 on average. The counts are those of the training splits that are
        being read, or of all training splits if none is. A class without images there gets 0.
        """
        counts: dict[str, Any] = defaultdict(int)
        for stored, weight in zip(self.sets, self.weights, strict=True):
            stats = stored.stats
            training_splits = [name for name in stats.splits if name not in (VALIDATION, TEST)]
            splits_being_read = [name for name in training_splits if name in self.splits]
            counted_splits = splits_being_read or training_splits
            images = sum(stats.splits[split].count for split in counted_splits)
            for split in counted_splits:
                for class_name, count in stats.splits[split].class_counts.items():
                    if self.is_weighted:
                        # With shares, a class counts as often as it is drawn.
                        counts[class_name] += count * weight / images
                    else:
                        counts[class_name] += count
        weights = class_weights(counts)
        return {label: weights.get(name, 0.0) for label, name in enumerate(self.vocabulary.classes)}

    def unlabelled(self) -> int:
        """Returns the number of records that have no label."""
        total = 0
        for stored in self.sets:
            total += sum(stored.stats.splits[split].unlabelled for split in self.splits)
        return total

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
            for byte_range in stored.ranges(numbers_in_set):
                yield set_index, byte_range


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
