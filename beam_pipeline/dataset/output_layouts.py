"""Defines each value of `--layout` as a table: its record keys, and the names of its shards.

All other code uses the standard keys of `dataset.keys`. A layout translates a record just before it
is serialized, and `to_standard` translates it back as soon as it is parsed. `Stats.features` is
translated in the same way when `stats.json` is written and read.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from beam_pipeline.dataset import keys

LayoutName = Literal["standard", "kaggle", "tfds"]
_Value = TypeVar("_Value")
# A record's values, by their standard keys.
_Features = Mapping[str, Any]
# Each class's index, by its name.
_ClassIndex = Mapping[str, int]
# The id of an object or a caption is its image's source id times this, plus its place from 1.
_IDS_PER_IMAGE = 1_000_000


class Derived(NamedTuple):
    """A key that a layout computes for other people's readers. Our own readers ignore it."""

    # A record gets the key if it has this standard key. Both hold lists, or both single values.
    source: str
    dtype: Literal["bytes", "float", "int64"]
    # Returns the value. Without this function, the value is that of the source.
    compute: Callable[[_Features, _ClassIndex], Any] | None = None
    # The value in a record that lacks the source. If it is None, that record lacks the key too.
    default: int | None = None


@dataclass(frozen=True, eq=False)
class OutputLayout:
    """Everything that differs between one layout and another."""

    # The stored key for each standard key that the layout renames.
    renamed: Mapping[str, str] = field(default_factory=dict)
    derived: Mapping[str, Derived] = field(default_factory=dict)
    # Whether records also keep the keys that are not renamed. Without those, a record holds no
    # annotations, columns or hashes.
    is_complete: bool = True
    # Whether a user's column is stored under its own name, wherever that name is free.
    has_plain_columns: bool = False
    # A key that every record has, and that tells it from a record of any layout later in `LAYOUTS`.
    signature: str = keys.FILENAME
    # The containers that can hold the layout. It is empty if all can.
    containers: tuple[str, ...] = ()
    # How TFDS sees the data set: with every key as a flat feature, like one of its own data sets,
    # or not at all.
    in_tfds: Literal["flat", "native", "unreadable"] = "flat"
    # The folder of each size's shards. If it is empty, only several sizes get folders.
    size_folder: str = ""
    # A shard's path within that folder, and the least number of digits in its number.
    shard_path: str = "{split}-{number}-of-{shards:05d}{suffix}"
    shard_digits: int = 5
    # The splits that have another name in the paths of shards.
    split_names: Mapping[str, str] = field(default_factory=dict)

    def stored_key(self, key: str) -> str:
        """Returns the key under which records hold the value of a standard key."""
        if self.has_plain_columns and key.startswith(keys.COLUMN_PREFIX):
            name = key.removeprefix(keys.COLUMN_PREFIX)
            if self._is_plain_column(name):
                return name
        return self.renamed.get(key, key)

    def _standard_key(self, key: str) -> str:
        if self.has_plain_columns and self._is_plain_column(key):
            return keys.COLUMN_PREFIX + key
        return self._standard_keys.get(key, key)

    def _is_plain_column(self, name: str) -> bool:
        return "/" not in name and name not in self._taken_names

    @functools.cached_property
    def _standard_keys(self) -> dict[str, str]:
        return {stored: standard for standard, stored in self.renamed.items()}

    @functools.cached_property
    def _taken_names(self) -> set[str]:
        """Returns the first part of each of the layout's own keys, such as "objects"."""
        return {key.partition("/")[0] for key in (*self.renamed.values(), *self.derived)}

    def with_stored_keys(self, by_key: Mapping[str, _Value]) -> dict[str, _Value]:
        """Returns the entries that the layout keeps, under their stored keys."""
        return {
            self.stored_key(key): value
            for key, value in by_key.items()
            if self.is_complete or key in self.renamed
        }

    def to_stored(self, features: dict[str, Any], class_index: _ClassIndex) -> dict[str, Any]:
        """Returns the features of a record as they are stored, given its standard features."""
        if not self.renamed:
            return features
        stored = self.with_stored_keys(features)
        for key, derived in self.derived.items():
            if derived.source not in features:
                if derived.default is not None:
                    stored[key] = derived.default
            elif derived.compute:
                stored[key] = derived.compute(features, class_index)
            else:
                stored[key] = features[derived.source]
        return stored


def to_standard(by_key: dict[str, _Value]) -> dict[str, _Value]:
    """Returns the entries under their standard keys, and without those that a layout derived.

    `by_key` has an entry for each key of a record or a data set. The keys tell which layout it has.
    """
    if keys.ENCODED in by_key:
        return by_key
    for layout in LAYOUTS.values():
        if layout.signature in by_key:
            return {
                layout._standard_key(key): value
                for key, value in by_key.items()
                if key not in layout.derived
            }
    return by_key


def _image_id(features: _Features, class_index: _ClassIndex) -> int:
    return int(features[keys.SOURCE_ID])


def _item_ids(key: str, features: _Features, class_index: _ClassIndex) -> list[int]:
    """Returns a number for each item of a list, which no item of another image has."""
    first = int(features[keys.SOURCE_ID]) * _IDS_PER_IMAGE + 1
    return list(range(first, first + len(features[key])))


def _interleaved(order: tuple[str, ...], features: _Features, class_index: _ClassIndex) -> list:
    """Returns the first value of each key, then the second value of each key, and so on."""
    rows = zip(*(features[key] for key in order), strict=True)
    return list(map(float, itertools.chain.from_iterable(rows)))


def _object_classes(features: _Features, class_index: _ClassIndex) -> list[int]:
    return [class_index[name] for name in features[keys.OBJECT_TEXT]]


def _whole_areas(features: _Features, class_index: _ClassIndex) -> list[int]:
    return [round(area) for area in features[keys.OBJECT_AREA]]


_boxes = functools.partial(
    _interleaved, (keys.BOX_YMIN, keys.BOX_XMIN, keys.BOX_YMAX, keys.BOX_XMAX)
)
_keypoints = functools.partial(
    _interleaved, (keys.KEYPOINT_Y, keys.KEYPOINT_X, keys.KEYPOINT_VISIBILITY)
)
_object_ids = functools.partial(_item_ids, keys.OBJECT_LABEL)
_caption_ids = functools.partial(_item_ids, keys.CAPTION)

LAYOUTS: dict[str, OutputLayout] = {
    # The keys of TFDS's `imagenet2012`, `coco` and `coco_captions`. What those lack is named as in
    # its `voc` and `oxford_iiit_pet`.
    "tfds": OutputLayout(
        renamed={
            keys.ENCODED: "image",
            keys.CAPTION: "captions/text",
            keys.OBJECT_IS_CROWD: "objects/is_crowd",
            keys.OBJECT_DIFFICULT: "objects/is_difficult",
            keys.OBJECT_MASK: "objects/mask",
            keys.CLASS_MASK: "segmentation_mask",
        },
        derived={
            "label": Derived(keys.LABEL, "int64", default=-1),
            "file_name": Derived(keys.FILENAME, "bytes"),
            "image/id": Derived(keys.SOURCE_ID, "int64", _image_id),
            "captions/id": Derived(keys.CAPTION, "int64", _caption_ids),
            "objects/id": Derived(keys.OBJECT_LABEL, "int64", _object_ids),
            "objects/label": Derived(keys.OBJECT_TEXT, "int64", _object_classes),
            "objects/bbox": Derived(keys.BOX_XMIN, "float", _boxes),
            "objects/area": Derived(keys.OBJECT_AREA, "int64", _whole_areas),
            "objects/keypoints": Derived(keys.KEYPOINT_X, "float", _keypoints),
        },
        has_plain_columns=True,
        signature="file_name",
        containers=("tfrecord", "array_record"),
        in_tfds="native",
    ),
    # The files of Kaggle's flower competition. TFDS has no pattern for names with a record count.
    "kaggle": OutputLayout(
        renamed={keys.ENCODED: "image", keys.LABEL: "class", keys.FILENAME: "id"},
        is_complete=False,
        signature="id",
        containers=("tfrecord",),
        in_tfds="unreadable",
        size_folder="tfrecords-jpeg-{size}",
        shard_path="{split}/{number}-{size}-{records}.tfrec",
        shard_digits=2,
        split_names={"validation": "val"},
    ),
    "standard": OutputLayout(),
}
