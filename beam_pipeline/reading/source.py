"""All records that a reader is asked for, of one data set or of several, numbered from 0."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.values import parse_size, split_list
from beam_pipeline.dataset.stats import class_weights
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.reading import fields
from beam_pipeline.reading.fields import Vocabulary
from beam_pipeline.reading.stored import ByteRange, StoredSet, fixed_size
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import TEST, VALIDATION, split_named

_Path = str | os.PathLike[str]
# A folder; several; or several, each with its share of the training batches.
Folders = _Path | Sequence[_Path] | Mapping[Any, float]


class RecordSource:
    """`files_for` gives what opens a folder."""

    def __init__(
        self,
        folders: Folders,
        split: str | Sequence[str],
        image_size: Any,
        files_for: Callable[[str], Any] = lambda _: storage,
    ) -> None:
        self.splits = list(dict.fromkeys(split_named(name) or name for name in split_list(split)))
        given = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
        paths = [os.fspath(each) for each in given]
        if not self.splits or not paths:
            raise UsageError("Name a folder and a split.")
        wanted = _parse_size(image_size)
        self.sets = [StoredSet(p, self.splits, wanted, files_for(p)) for p in paths]
        counts, stats = [each.count for each in self.sets], [each.stats for each in self.sets]
        self.is_weighted = isinstance(folders, Mapping)
        self.weights: list[float] = [
            *(folders.values() if isinstance(folders, Mapping) else counts)
        ]
        if self.is_weighted and not all(0 < w < float("inf") for w in self.weights):
            raise UsageError(f"Each data set needs a weight above 0, not {self.weights}.")
        # The number of each set's first record, and the count of all.
        self.starts = np.cumsum([0, *counts])
        self.count = sum(counts)
        self.name = " and ".join(each.folder for each in self.sets)
        self.size = wanted or fixed_size(stats[0], self.sets[0].size)
        self.vocabulary = Vocabulary(
            list(dict.fromkeys(name for each in stats for name in each.classes)),
            any(each.multi_label for each in stats),
            max(each.max_objects for each in stats),
            max(each.max_captions for each in stats),
        )

    @property
    def is_held_out(self) -> bool:
        return bool({VALIDATION, TEST} & set(self.splits))

    @property
    def record_bytes(self) -> int:
        return max(1, sum(each.bytes for each in self.sets) // max(1, self.count))

    def choose_fields(self, wanted: Sequence[str] | None) -> tuple[str, ...]:
        held = self._shared_fields()
        if not {"image", "features"} & set(held):
            raise DataError(f"{self.name} hold different kinds of record.\nRead them one by one.")
        if wanted is None:
            return tuple(name for name in held if name not in fields.ON_REQUEST)
        for name in (wanted := split_list(wanted)):
            if name not in held:
                raise DataError(
                    f"{self.name} has no field {name!r}.\nChoose from {', '.join(held)}."
                )
        return tuple(dict.fromkeys(wanted))

    def _shared_fields(self) -> list[str]:
        """Those that every set has, with the same meaning."""
        first, *others = (each.stats for each in self.sets)
        held = fields.available(first)
        for stats in others:
            differing = {
                "features": stats.feature_map != first.feature_map,
                "keypoints": stats.keypoint_names != first.keypoint_names,
                "class_mask": stats.classes != first.classes,
            }
            held = [n for n in held if n in fields.available(stats) and not differing.get(n)]
        return held

    def class_weights(self) -> dict[int, float]:
        """By label. With them each class weighs the same in training, and an image 1 on average."""
        counts: dict[str, Any] = defaultdict(int)
        for stored, weight in zip(self.sets, self.weights, strict=True):
            stats = stored.stats
            training = [name for name in stats.splits if name not in (VALIDATION, TEST)]
            training = [name for name in training if name in self.splits] or training
            images = sum(stats.splits[name].count for name in training)
            for name in training:
                for label, count in stats.splits[name].class_counts.items():
                    # With shares, a class counts as often as it is drawn.
                    counts[label] += count * weight / images if self.is_weighted else count
        weights = class_weights(counts)
        return {label: weights.get(name, 0.0) for label, name in enumerate(self.vocabulary.classes)}

    def unlabelled(self) -> int:
        return sum(each.stats.splits[name].unlabelled for each in self.sets for name in self.splits)

    def set_of(self, numbers: Any) -> Any:
        return np.searchsorted(self.starts, numbers, "right") - 1

    def ranges(self, numbers: np.ndarray) -> Iterator[tuple[int, ByteRange]]:
        """Each with the place of its set, in which its records are numbered."""
        places = self.set_of(numbers)
        for place, stored in enumerate(self.sets):
            own = numbers[places == place] - self.starts[place]
            yield from ((place, each) for each in stored.ranges(own))


def _parse_size(value: Any) -> Size | None:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else value
    try:
        return None if value is None else parse_size(text)
    except ValueError:
        raise UsageError(
            f'image_size must be like 224, "320x240" or (width, height), not {value!r}.'
        ) from None
