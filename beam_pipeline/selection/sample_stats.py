"""Counts over all samples, taken before any image is read."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from beam_pipeline.errors import DataError
from beam_pipeline.sample import Sample, column_types, frames
from beam_pipeline.sample.batches import Batch

MOST_CLASSES = 100_000
# TPU input pipelines carry `image/source_id` as a float32, which is exact below this.
ID_LIMIT = 2**24


def classes_of(samples: Batch) -> Sequence[tuple[str, ...]]:
    """`Sample.classes` of each."""
    labels, objects = samples["labels"], samples["objects"]
    if not any(objects):
        return labels
    return [
        tuple(dict.fromkeys([*names, *(box[0] for box in boxes)])) if boxes else names
        for names, boxes in zip(labels, objects, strict=True)
    ]


@dataclass
class SampleStats:
    """Splits are None for samples that have none yet."""

    images: Counter[str | None] = field(default_factory=Counter)
    classes: Counter[str] = field(default_factory=Counter)
    # The first image of each class, for error messages.
    examples: dict[str, str] = field(default_factory=dict)
    with_several_labels: int = 0
    grouped: int = 0
    # How many boxes, implausible boxes, masks, captions and class masks there are.
    annotations: Counter[str] = field(default_factory=Counter)
    most_keypoints: int = 0
    column_types: dict[str, str] = field(default_factory=dict)
    # One bit for each id that a source gave.
    _ids: bytearray = field(default_factory=bytearray)

    def add(self, samples: Batch) -> None:
        self.images.update(samples["split"])
        by_labels = Counter(samples["labels"])
        self.with_several_labels += sum(n for labels, n in by_labels.items() if len(labels) > 1)
        self.grouped += len(samples) - samples["group"].count(None)
        classes = classes_of(samples)
        first = dict(sorted(zip(classes, samples["id"], strict=True), reverse=True))
        for names, count in Counter(classes).items():
            for name in names:
                self._count_class(name, count, first[names])
        if any(samples["objects"]) or any(samples["captions"]) or any(samples["class_mask"]):
            for sample in samples.items():
                self._count_annotations(sample)
        for name, value in itertools.chain.from_iterable(samples["columns"]):
            self._widen_column(name, column_types.type_of(value))
        for number in set(samples["source_id"]) - {None}:
            if 0 <= number < ID_LIMIT:
                self._ids = self._ids or bytearray(ID_LIMIT // 8)
                self._ids[number >> 3] |= 1 << (number & 7)

    def merge(self, other: Self) -> None:
        self.images.update(other.images)
        self.with_several_labels += other.with_several_labels
        self.grouped += other.grouped
        self.annotations.update(other.annotations)
        self.most_keypoints = max(self.most_keypoints, other.most_keypoints)
        for name, type_name in other.column_types.items():
            self._widen_column(name, type_name)
        for name, count in other.classes.items():
            self._count_class(name, count, other.examples[name])
        if other._ids:
            union = int.from_bytes(self._ids) | int.from_bytes(other._ids)
            self._ids = bytearray(union.to_bytes(ID_LIMIT // 8))

    def _count_annotations(self, sample: Sample) -> None:
        counts = self.annotations
        counts["boxes"] += len(sample.objects)
        counts["implausible"] += frames.implausible_before_reading(sample)
        counts["captions"] += len(sample.captions)
        counts["class masks"] += sample.class_mask is not None
        for instance in sample.objects:
            counts["masks"] += bool(instance.mask)
            self.most_keypoints = max(self.most_keypoints, len(instance.keypoints) // 3)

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
        return int.from_bytes(self._ids).bit_count() == self.total
