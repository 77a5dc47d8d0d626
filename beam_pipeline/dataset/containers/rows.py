"""Converts between a record's features and the kind of row that Hugging Face's users expect.

Such a row is nested, has plain names, and gives boxes and keypoints in pixels. It is what the
Parquet and WebDataset containers store, and is not a row of the manifest.

Converting a record to a row and back gives exactly the same values, because a row's 64-bit floats
are more precise than a record's 32-bit floats.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.containers import RecordKinds

Row = dict[str, Any]
# The name of the type of an encoded image or mask.
IMAGE = "image"

# These three tables map a name in the row to its record key and its type.
_SCALAR_FIELDS = {
    "id": (keys.FILENAME, "string"),
    "width": (keys.WIDTH, "int64"),
    "height": (keys.HEIGHT, "int64"),
    "source_id": (keys.SOURCE_ID, "string"),
    "sha256": (keys.SHA256, "string"),
    "source_width": (keys.SOURCE_WIDTH, "int64"),
    "source_height": (keys.SOURCE_HEIGHT, "int64"),
}
_LIST_FIELDS = {
    "captions": (keys.CAPTION, "string"),
    "source_scale": (keys.SOURCE_SCALE, "float32"),
    "source_offset": (keys.SOURCE_OFFSET, "float32"),
}
# The lists under a row's "objects" that are copied from the record. Each has one item per box.
_OBJECT_FIELDS = {
    "category_id": (keys.OBJECT_LABEL, "int64"),
    "name": (keys.OBJECT_TEXT, "string"),
    "area": (keys.OBJECT_AREA, "float32"),
    "is_crowd": (keys.OBJECT_IS_CROWD, "int64"),
    "difficult": (keys.OBJECT_DIFFICULT, "int64"),
    "mask": (keys.OBJECT_MASK, IMAGE),
}
_LABEL_KEYS = {"label": keys.LABEL, "label_name": keys.LABEL_TEXT}
# The type of a user's column in the row, by its dtype in the record.
_DTYPES = {"bytes": "string", "float": "float32", "int64": "int64"}


class ClassLabel(NamedTuple):
    """The type of an integer that is an index into these class names."""

    names: tuple[str, ...]


def column_types(kinds: RecordKinds) -> dict[str, Any]:
    """Returns the type of each column that a data set's rows have, in the columns' order.

    A type is a name such as "int64" or `IMAGE`, a `ClassLabel`, a list that holds the type of its
    items, or a dict of the types of its fields.
    """
    dtypes = {key: feature.dtype for key, feature in kinds.features.items()}
    class_names = tuple(name.encode(errors="backslashreplace").decode() for name in kinds.classes)
    types: dict[str, Any] = {"image": IMAGE}
    if keys.LABEL in dtypes:
        unused_names = (f"unused_{number}" for number in range(kinds.label_offset))
        label_type = ClassLabel((*unused_names, *class_names))
        if kinds.multi_label:
            types |= {"label": [label_type], "label_name": ["string"]}
        else:
            types |= {"label": label_type, "label_name": "string"}
    if keys.OBJECT_LABEL in dtypes:
        types["objects"] = _object_types(dtypes, class_names)
    if keys.CLASS_MASK in dtypes:
        types["class_mask"] = IMAGE
    for name, (_, value_type) in _SCALAR_FIELDS.items():
        types[name] = value_type
    for name, (key, item_type) in _LIST_FIELDS.items():
        if key in dtypes:
            types[name] = [item_type]
    user_dtypes = _user_columns(dtypes)
    if user_dtypes:
        types["columns"] = {name: _DTYPES[user_dtypes[name]] for name in sorted(user_dtypes)}
    return types


def _object_types(dtypes: Mapping[str, str], class_names: tuple[str, ...]) -> dict[str, Any]:
    """Returns the type of each per-object field, such as `bbox`, that these records have."""
    types: dict[str, Any] = {"bbox": [["float64"]], "category": [ClassLabel(class_names)]}
    for name, (key, item_type) in _OBJECT_FIELDS.items():
        if key in dtypes:
            types[name] = [item_type]
    if keys.KEYPOINT_X in dtypes:
        types["keypoints"] = [["float64"]]
    return types


def _user_columns(by_key: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the items of the user's columns, with the prefix removed from their keys."""
    prefix = keys.COLUMN_PREFIX
    return {key[len(prefix) :]: value for key, value in by_key.items() if key.startswith(prefix)}


def _decode_bytes(values: Sequence[Any]) -> list[Any]:
    return [value.decode() if isinstance(value, bytes) else value for value in values]


def to_row(values: Mapping[str, list[Any]], classes: Mapping[str, int], multi_label: bool) -> Row:
    """Returns the row for a parsed record. The image and the masks stay encoded bytes.

    `classes` is a result of `class_numbers`. The row has every possible column, with None or an
    empty value where the record has nothing.
    """
    row: Row = {"image": values[keys.ENCODED][0]}
    for name, key in _LABEL_KEYS.items():
        labels = _decode_bytes(values.get(key, ()))
        if multi_label:
            row[name] = labels
        else:
            row[name] = labels[0] if labels else None
    for name, (key, _) in _SCALAR_FIELDS.items():
        row[name] = _decode_bytes(values[key])[0]
    for name, (key, _) in _LIST_FIELDS.items():
        row[name] = _decode_bytes(values.get(key, ()))
    row["objects"] = _objects_column(values, row["width"], row["height"], classes)
    row["class_mask"] = values.get(keys.CLASS_MASK, [None])[0]
    row["columns"] = {name: _decode_bytes(cell)[0] for name, cell in _user_columns(values).items()}
    return row


def first_caption(row: Row) -> str:
    """Returns a row's first caption, or "" if it has none. Tokenizers would fail on a null."""
    return row["captions"][0] if row["captions"] else ""


def _objects_column(
    values: Mapping[str, list[Any]], width: int, height: int, classes: Mapping[str, int]
) -> Row:
    """Returns a row's "objects". As in COCO, a box is `[x, y, width, height]` in pixels."""
    names = _decode_bytes(values.get(keys.OBJECT_TEXT, ()))
    corners = zip(*(values.get(key, ()) for key in keys.BOX_CORNERS), strict=True)
    boxes = [
        [left * width, top * height, (right - left) * width, (bottom - top) * height]
        for left, top, right, bottom in corners
    ]
    # The keypoints of all boxes go into one flat list, which is then cut into one list per box.
    keypoints = zip(*(values.get(key, ()) for key in keys.KEYPOINTS), strict=True)
    flat: list[float] = []
    for x, y, visibility in keypoints:
        flat += (x * width, y * height, float(visibility))
    per_box = len(flat) // (len(names) or 1)
    return {
        "bbox": boxes,
        "category": [classes[name] for name in names],
        **{name: values.get(key, []) for name, (key, _) in _OBJECT_FIELDS.items()},
        "name": names,
        "keypoints": [flat[start : start + per_box] for start in range(0, len(flat), per_box or 1)],
    }


def class_numbers(classes: Sequence[str]) -> dict[str, int]:
    """Returns each class's index by its name as records spell it, with invalid Unicode escaped."""
    return {
        name.encode(errors="backslashreplace").decode(): index for index, name in enumerate(classes)
    }


def to_features(row: Row, image_format: str) -> dict[str, Any]:
    """Returns the features of a row for `example.serialize`. This is the inverse of `to_row`."""
    features = {keys.ENCODED: row["image"], keys.FORMAT: image_format}
    for name, (key, _) in (_SCALAR_FIELDS | _LIST_FIELDS).items():
        features[key] = row.get(name)
    for name, key in _LABEL_KEYS.items():
        features[key] = row.get(name)
    features[keys.CLASS_MASK] = row.get("class_mask")
    for name, value in (row.get("columns") or {}).items():
        features[keys.COLUMN_PREFIX + name] = value
    objects = row.get("objects")
    if objects and objects["bbox"]:
        features |= _object_features(objects, row["width"], row["height"])
    return {key: value for key, value in features.items() if value is not None}


def _object_features(objects: Row, width: int, height: int) -> dict[str, Any]:
    """Returns the features for a row's "objects", with coordinates from 0 to 1."""
    features = {key: objects.get(name) for name, (key, _) in _OBJECT_FIELDS.items()}
    boxes = [
        (x / width, y / height, (x + box_width) / width, (y + box_height) / height)
        for x, y, box_width, box_height in objects["bbox"]
    ]
    # The record has one list for each of the four coordinates.
    features |= zip(keys.BOX_CORNERS, zip(*boxes, strict=True), strict=True)
    flat: list[float] = []
    for keypoints_of_box in objects.get("keypoints") or ():
        flat += keypoints_of_box
    features[keys.KEYPOINT_X] = [x / width for x in flat[0::3]]
    features[keys.KEYPOINT_Y] = [y / height for y in flat[1::3]]
    features[keys.KEYPOINT_VISIBILITY] = list(map(int, flat[2::3]))
    return features
