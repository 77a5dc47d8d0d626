"""Turns the values of a record's keys into fields: named arrays with static shapes."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.reading.arrays import Array, Arrays, Example

_CORNERS = (keys.BOX_YMIN, keys.BOX_XMIN, keys.BOX_YMAX, keys.BOX_XMAX)
# The record keys that each field is made from. A data set has a field if it has the first key.
_STANDARD_KEYS = {
    "image": (keys.ENCODED,),
    "features": (keys.FEATURES,),
    "label": (keys.LABEL,),
    # Each data set has a key of its own for this field.
    "target": ("",),
    "boxes": _CORNERS,
    "box_labels": (keys.OBJECT_LABEL,),
    "is_crowd": (keys.OBJECT_IS_CROWD,),
    "difficult": (keys.OBJECT_DIFFICULT,),
    "area": (keys.OBJECT_AREA,),
    "masks": (keys.OBJECT_MASK,),
    "keypoints": keys.KEYPOINTS,
    "class_mask": (keys.CLASS_MASK,),
    "captions": (keys.CAPTION,),
    "id": (keys.FILENAME,),
    "source_id": (keys.SOURCE_ID,),
    "source_size": (keys.SOURCE_WIDTH, keys.SOURCE_HEIGHT),
    "scale": (keys.SOURCE_SCALE,),
    "offset": (keys.SOURCE_OFFSET,),
}

# These fields are read only if the user names them.
ON_REQUEST = {"id", "source_id", "source_size", "scale", "offset"}
# Records may leave out the keys of these fields. Any data set with boxes still has the fields,
# filled with zeros.
_OPTIONAL_BOX_FIELDS = {"is_crowd", "difficult", "area"}
# The values of these fields change when the image is cropped, padded or resized.
SPATIAL_FIELDS = {"boxes", "masks", "class_mask", "keypoints"}
# These fields have a row for each object.
OBJECT_FIELDS = {"boxes", "box_labels", "masks", "keypoints", *_OPTIONAL_BOX_FIELDS}
# These fields are stored as encoded images.
PIXEL_FIELDS = {"image", "masks", "class_mask"}
# The value that fills a field where there is no object, label or image. Other fields get zeros.
FILLERS = {"label": -1, "box_labels": -1, "class_mask": 255}
_NO_LABEL = np.array([FILLERS["label"]], np.int32)
_NO_TARGET = np.array([np.nan], np.float32)

_FLOAT_KEYS = (
    *_CORNERS,
    keys.OBJECT_AREA,
    keys.KEYPOINT_X,
    keys.KEYPOINT_Y,
    keys.SOURCE_SCALE,
    keys.SOURCE_OFFSET,
)
_INTEGER_KEYS = (
    keys.LABEL,
    keys.OBJECT_LABEL,
    keys.OBJECT_IS_CROWD,
    keys.OBJECT_DIFFICULT,
    keys.KEYPOINT_VISIBILITY,
    keys.SOURCE_WIDTH,
    keys.SOURCE_HEIGHT,
)
_KEY_DTYPES = dict.fromkeys(_FLOAT_KEYS, "float32") | dict.fromkeys(_INTEGER_KEYS, "int64")
# The bytes of these keys are UTF-8 text.
TEXT_KEYS = {keys.FILENAME, keys.SOURCE_ID, keys.CAPTION}
# These keys hold exactly one value, and are not parsed as lists.
SINGLE_KEYS = {keys.ENCODED, keys.FEATURES} | (TEXT_KEYS - {keys.CAPTION})


@functools.cache
def key_dtype(key: str) -> str | None:
    """Returns the type of a numeric record key, or None if the key holds bytes."""
    # The target is the only column that is read from the records.
    if key.startswith(keys.COLUMN_PREFIX):
        return "float32"
    return _KEY_DTYPES.get(key)


def _keys_by_field(stats: Stats) -> dict[str, tuple[str, ...]]:
    keys_by_field = dict(_STANDARD_KEYS)
    if stats.target_key:
        keys_by_field["target"] = (stats.target_key,)
    return keys_by_field


def available(stats: Stats) -> list[str]:
    """Returns the names of the fields that a data set has, in the standard order."""
    names = set()
    for name, record_keys in _keys_by_field(stats).items():
        if record_keys[0] in stats.features:
            names.add(name)
    if "boxes" in names:
        names |= _OPTIONAL_BOX_FIELDS
    return [name for name in _STANDARD_KEYS if name in names]


class Vocabulary(NamedTuple):
    """The classes and limits that fix the meaning and shape of the fields for all data sets."""

    classes: list[str]
    multi_label: bool
    max_objects: int
    max_captions: int

    @property
    def fillers(self) -> dict[str, int]:
        """Returns the value that fills each field of a padding row. Other fields get zeros."""
        if self.multi_label:
            return FILLERS | {"label": 0}
        return dict(FILLERS)


def row_shapes(
    stats: Stats, vocabulary: Vocabulary, sides: Sequence[int], channels: int
) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """Returns the shape and dtype of each field of one example, whose image has these sides."""
    objects = vocabulary.max_objects
    shapes: dict[str, tuple[tuple[int, ...], str]] = {
        "image": ((*sides, channels), "uint8"),
        "label": ((len(vocabulary.classes),) if vocabulary.multi_label else (), "int32"),
        "target": ((), "float32"),
        "boxes": ((objects, 4), "float32"),
        "box_labels": ((objects,), "int32"),
        "is_crowd": ((objects,), "bool"),
        "difficult": ((objects,), "bool"),
        "area": ((objects,), "float32"),
        "masks": ((objects, *sides), "uint8"),
        "keypoints": ((objects, len(stats.keypoint_names), 3), "float32"),
        "class_mask": (tuple(sides), "uint8"),
        "captions": ((vocabulary.max_captions,), "object"),
        "id": ((), "object"),
        "source_id": ((), "int64"),
        "source_size": ((2,), "int32"),
        "scale": ((2,), "float32"),
        "offset": ((2,), "float32"),
    }
    if stats.feature_map:
        shapes["features"] = (tuple(stats.feature_map.shape), stats.feature_map.dtype)
    return {name: (shape, np.dtype(dtype)) for name, (shape, dtype) in shapes.items()}


class FieldMaker:
    """A function that gives each field its final form, but leaves images and masks encoded.

    The method `_<field name>` makes a field from the values of its record keys. A field without
    such a method is its key's value, unchanged. TensorFlow traces these methods too.
    """

    def __init__(
        self, xp: Arrays, stats: Stats, vocabulary: Vocabulary, names: Sequence[str]
    ) -> None:
        self._xp = xp
        self._stats = stats
        self._vocabulary = vocabulary
        keys_by_field = _keys_by_field(stats)
        self._keys_by_field = {name: keys_by_field[name] for name in names}
        self._makers = {name: getattr(FieldMaker, f"_{name}", None) for name in names}
        # All record keys that must be parsed for these fields.
        self.keys: list[str] = []
        for record_keys in self._keys_by_field.values():
            self.keys += record_keys
        # The same keys as the data set's layout names them.
        self.stored_keys = list(map(LAYOUTS[stats.layout].stored_key, self.keys))
        index_by_class = {name: index for index, name in enumerate(vocabulary.classes)}
        # For each class of this data set, its index among the classes of all data sets.
        self._class_indices = np.array([index_by_class[name] for name in stats.classes], np.int32)
        self._all_class_indices = np.arange(len(index_by_class), dtype=np.int32)
        self._object_ids = np.array(stats.object_ids, np.int64)

    def __call__(self, parsed: Mapping[str, Array]) -> Example:
        """Returns the fields of a record, given the parsed values of `self.keys`."""
        example = {}
        for name, record_keys in self._keys_by_field.items():
            make_field = self._makers[name]
            if make_field:
                example[name] = make_field(self, *[parsed[key] for key in record_keys])
            else:
                example[name] = parsed[record_keys[0]]
        return example

    def _features(self, raw: Array) -> Array:
        """Returns the stored feature map as an array of the dtype and shape that the stats give."""
        feature_map = self._stats.feature_map
        assert feature_map
        return self._xp.from_bytes(raw, feature_map.dtype, feature_map.shape)

    def _label(self, labels: Array) -> Array:
        """Returns the first label's class index, or -1 if there is no label.

        With a multi-label vocabulary, it returns a 0 or 1 for each class instead.
        """
        xp = self._xp
        indices = xp.gather(self._class_indices, labels - self._stats.label_offset)
        if self._vocabulary.multi_label:
            one_hot = indices[:, None] == self._all_class_indices
            return xp.cast(xp.reduce_any(one_hot, axis=0), "int32")
        # This takes the first label, or the filler if there is none, without testing a tensor.
        return xp.concat([indices, _NO_LABEL], axis=0)[0]

    def _target(self, values: Array) -> Array:
        """Returns the target, or NaN if there is none."""
        return self._xp.concat([values, _NO_TARGET], axis=0)[0]

    def _boxes(self, *corners: Array) -> Array:
        """Returns a row (ymin, xmin, ymax, xmax) for each box, padded to `max_objects` rows."""
        return self._pad_to_max_objects(self._xp.stack(corners, axis=-1))

    def _box_labels(self, labels: Array) -> Array:
        """Returns the class index of each object, padded with -1 to `max_objects` values."""
        xp = self._xp
        # Each label matches one object id. The other columns get a value above any class index,
        # so a row's minimum is the index of the matching class.
        matches = labels[:, None] == self._object_ids
        candidates = xp.where(matches, self._class_indices, len(self._vocabulary.classes))
        indices = xp.cast(xp.reduce_min(candidates, axis=1), "int32")
        return self._pad_to_max_objects(indices, FILLERS["box_labels"])

    def _is_crowd(self, flags: Array) -> Array:
        return self._pad_to_max_objects(flags) > 0

    _difficult = _is_crowd

    def _pad_to_max_objects(self, values: Array, filler: int = 0) -> Array:
        return self._xp.pad_first_axis(values, self._vocabulary.max_objects, filler)

    _area = _pad_to_max_objects

    def _keypoints(self, x: Array, y: Array, visibility: Array) -> Array:
        """Returns (y, x, visibility) for each keypoint of each object, padded to `max_objects`."""
        xp = self._xp
        points = xp.stack([y, x, xp.floats(visibility)], axis=-1)
        by_object = xp.reshape(points, [-1, len(self._stats.keypoint_names), 3])
        return self._pad_to_max_objects(by_object)

    def _captions(self, texts: Array) -> Array:
        """Returns the captions, padded with empty strings to `max_captions` values."""
        return self._xp.pad_first_axis(texts, self._vocabulary.max_captions, "")

    def _source_id(self, text: Array) -> Array:
        return self._xp.to_number(text)

    def _source_size(self, *sides: Array) -> Array:
        return self._xp.cast(self._xp.reshape(sides, [2]), "int32")

    def _scale(self, pair: Array) -> Array:
        """Returns a pair of values with the fixed shape [2]."""
        return self._xp.reshape(pair, [2])

    _offset = _scale
