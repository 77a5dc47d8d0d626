"""A record's keys to named tensors of static shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError

Example = dict[str, tf.Tensor]

_CORNERS = (keys.BOX_YMIN, keys.BOX_XMIN, keys.BOX_YMAX, keys.BOX_XMAX)
# The record keys behind each field. A data set has the field if it has the first of them.
_STANDARD = {
    "image": (keys.ENCODED,),
    "features": (keys.FEATURES,),
    "label": (keys.LABEL,),
    "boxes": _CORNERS,
    "box_labels": (keys.OBJECT_LABEL,),
    "is_crowd": (keys.OBJECT_IS_CROWD,),
    "difficult": (keys.OBJECT_DIFFICULT,),
    "area": (keys.OBJECT_AREA,),
    "masks": (keys.OBJECT_MASK,),
    "keypoints": (keys.KEYPOINT_X, keys.KEYPOINT_Y, keys.KEYPOINT_VISIBILITY),
    "class_mask": (keys.CLASS_MASK,),
    "captions": (keys.CAPTION,),
    "id": (keys.FILENAME,),
    "source_id": (keys.SOURCE_ID,),
    "source_size": (keys.SOURCE_WIDTH, keys.SOURCE_HEIGHT),
    "scale": (keys.SOURCE_SCALE,),
    "offset": (keys.SOURCE_OFFSET,),
}
_KAGGLE = {"image": (keys.KAGGLE_IMAGE,), "label": (keys.KAGGLE_CLASS,), "id": (keys.KAGGLE_ID,)}
_ON_REQUEST = {"id", "source_id", "source_size", "scale", "offset"}
# Left out of records that have nothing to say, so any set with boxes has them, as zeros.
_BESIDE_BOXES = {"is_crowd", "difficult", "area"}
_FLOATS = {*_CORNERS, keys.OBJECT_AREA, keys.KEYPOINT_X, keys.KEYPOINT_Y}
_FLOATS |= {keys.SOURCE_SCALE, keys.SOURCE_OFFSET}
_INTEGERS = {keys.LABEL, keys.KAGGLE_CLASS, keys.OBJECT_LABEL, keys.OBJECT_IS_CROWD}
_INTEGERS |= {keys.OBJECT_DIFFICULT, keys.KEYPOINT_VISIBILITY}
_INTEGERS |= {keys.SOURCE_WIDTH, keys.SOURCE_HEIGHT}
_SINGLE = {keys.ENCODED, keys.FEATURES, keys.FILENAME, keys.SOURCE_ID}
_SINGLE |= {keys.KAGGLE_IMAGE, keys.KAGGLE_ID}

# What fills a field where there is no object, no label or no image. Others get zeros.
FILLERS = {"label": -1, "box_labels": -1, "class_mask": 255}


def _table(stats: Stats) -> dict[str, tuple[str, ...]]:
    # A feature set made from Kaggle shards may carry either layout's keys.
    kaggle = {name: found for name, found in _KAGGLE.items() if found[0] in stats.features}
    return _STANDARD | kaggle


def available(stats: Stats) -> list[str]:
    held = [name for name, found in _table(stats).items() if found[0] in stats.features]
    return [n for n in _STANDARD if n in held or (n in _BESIDE_BOXES and "boxes" in held)]


def choose(folder: str, stats: Stats, wanted: Sequence[str] | None) -> tuple[str, ...]:
    held = available(stats)
    if wanted is None:
        return tuple(name for name in held if name not in _ON_REQUEST)
    for name in wanted:
        if name not in held:
            raise DataError(f"{folder} has no field {name!r}.\nChoose from {', '.join(held)}.")
    return tuple(dict.fromkeys(wanted))


def _spec(key: str) -> Any:
    if key in _SINGLE:
        return tf.io.FixedLenFeature([], tf.string)
    dtype = tf.float32 if key in _FLOATS else tf.int64 if key in _INTEGERS else tf.string
    return tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)


def padded(values: tf.Tensor, length: int, filler: Any = 0) -> tf.Tensor:
    """Fills the first axis up. More values than `length` is an error, never a loss."""
    padding = [[0, length - tf.shape(values)[0]]] + [[0, 0]] * (values.shape.rank - 1)
    filled = tf.pad(values, padding, constant_values=filler)
    return tf.ensure_shape(filled, [length, *values.shape[1:]])


@dataclass(frozen=True)
class RecordParser:
    """Gives each field its final form, but leaves pictures and masks encoded."""

    stats: Stats
    names: Sequence[str]

    def __call__(self, record: tf.Tensor) -> Example:
        table = _table(self.stats)
        specs = {key: _spec(key) for name in self.names for key in table[name]}
        parsed = tf.io.parse_single_example(record, specs)
        return {name: self._maker(name)(*(parsed[k] for k in table[name])) for name in self.names}

    def _maker(self, name: str) -> Callable[..., tf.Tensor]:
        objects = self.stats.max_objects
        makers: dict[str, Callable[..., tf.Tensor]] = {
            "features": self._features,
            "label": self._label,
            "boxes": lambda *corners: padded(tf.stack(corners, axis=-1), objects),
            "box_labels": self._box_labels,
            "is_crowd": lambda flags: padded(flags, objects) > 0,
            "difficult": lambda flags: padded(flags, objects) > 0,
            "area": lambda areas: padded(areas, objects),
            "keypoints": self._keypoints,
            "captions": lambda texts: padded(texts, self.stats.max_captions, ""),
            "source_id": lambda text: tf.strings.to_number(text, tf.int64),
            "source_size": lambda *sides: tf.cast(tf.reshape(sides, [2]), tf.int32),
            "scale": lambda pair: tf.reshape(pair, [2]),
            "offset": lambda pair: tf.reshape(pair, [2]),
        }
        return makers.get(name, lambda value: value)

    def _features(self, raw: tf.Tensor) -> tf.Tensor:
        described = self.stats.feature_map
        assert described
        return tf.reshape(tf.io.decode_raw(raw, tf.as_dtype(described.dtype)), described.shape)

    def _label(self, labels: tf.Tensor) -> tf.Tensor:
        offset = 0 if self.stats.layout == "kaggle" else self.stats.label_offset
        indices = tf.cast(labels - offset, tf.int32)
        if self.stats.multi_label:
            held = tf.equal(indices[:, None], tf.range(len(self.stats.classes)))
            return tf.cast(tf.reduce_any(held, axis=0), tf.int32)
        return tf.concat([indices, [FILLERS["label"]]], axis=0)[0]

    def _box_labels(self, labels: tf.Tensor) -> tf.Tensor:
        same = tf.equal(labels[:, None], tf.constant(self.stats.object_ids, tf.int64))
        indices = tf.argmax(same, axis=1, output_type=tf.int32)
        return padded(indices, self.stats.max_objects, FILLERS["box_labels"])

    def _keypoints(self, x: tf.Tensor, y: tf.Tensor, visibility: tf.Tensor) -> tf.Tensor:
        points = tf.stack([y, x, tf.cast(visibility, tf.float32)], axis=-1)
        by_object = tf.reshape(points, [-1, len(self.stats.keypoint_names), 3])
        return padded(by_object, self.stats.max_objects)
