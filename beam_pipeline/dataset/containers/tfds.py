"""Writes the files with which TensorFlow Datasets (TFDS) opens TFRecord and ArrayRecord shards."""

import json
import posixpath
import re
from typing import Any

from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.stats import Feature, Stats, stored_features

# A feature as TFDS describes it in `features.json`.
_Json = dict[str, Any]

# The module of each feature class in `tensorflow_datasets.core.features`, and the name under which
# the class's fields are stored.
_TFDS_CLASSES = {
    "FeaturesDict": ("features_dict", "featuresDict"),
    "BBoxFeature": ("bounding_boxes", "boundingBox"),
    "ClassLabel": ("class_label_feature", "classLabel"),
    "Image": ("image_feature", "image"),
    "Sequence": ("sequence_feature", "sequence"),
    "Tensor": ("tensor_feature", "tensor"),
    "Text": ("text_feature", "text"),
}
_TFDS_DTYPES = {"bytes": "string", "float": "float32", "int64": "int64"}
# The end of a folder's path, if TFDS can look the folder up by name.
_NAME_AND_VERSION = re.compile(r"/([a-zA-Z]\w*)/(\d+\.\d+\.\d+)/?\Z", re.ASCII)
_UNNAMED = "shardwright:1.0.0"
# In TFDS's own data sets, the keys under each of these names form one sequence of dicts.
_NESTED = ("objects", "captions")


def name_of(folder: str, layout_name: str) -> str | None:
    """Returns the "name:version" by which TFDS finds a data set in this folder, or None."""
    match = _NAME_AND_VERSION.search(folder)
    if not match or LAYOUTS[layout_name].in_tfds != "native":
        return None
    return ":".join(match.groups())


def side_files(stats: Stats) -> dict[str, str]:
    """Returns the text of each TFDS metadata file by its path, with one set of files per size."""
    in_tfds = LAYOUTS[stats.layout].in_tfds
    if in_tfds == "unreadable":
        return {}
    shard_layout = layout.ShardLayout(stats.layout, tuple(stats.sizes))
    files = {}
    for size in stats.sizes:
        for name, text in _files_for_size(stats, size).items():
            files[posixpath.join(shard_layout.folder(size), name)] = text
    if in_tfds == "native" and len(stats.sizes) > 1:
        # A look-up by name opens the top folder, which therefore stands for the first size.
        first_size = next(iter(stats.sizes))
        files |= _files_for_size(stats, first_size, shard_layout.folder(first_size))
    return files


def _files_for_size(stats: Stats, size: str, shard_folder: str = "") -> dict[str, str]:
    """Returns the text of each TFDS metadata file for one stored size, by file name."""
    splits = [
        {
            "name": split,
            "shardLengths": [str(shard.count) for shard in stats.shards_of(split, size)],
            "numBytes": str(sum(shard.bytes for shard in stats.shards_of(split, size))),
            "filepathTemplate": posixpath.join(shard_folder, "{SPLIT}-{SHARD_X_OF_Y}.{FILEFORMAT}"),
        }
        for split in stats.splits
    ]
    name, _, version = (stats.tfds_name or _UNNAMED).partition(":")
    info: _Json = {"name": name, "version": version, "fileFormat": stats.container}
    info["splits"] = splits

    table = LAYOUTS[stats.layout]
    # TFDS derives the name of each list of classes from its feature's key. If the file has any
    # other name, TFDS silently calls the classes "0", "1" and so on.
    labels = [f"unused_{number}" for number in range(stats.label_offset)] + stats.classes
    if table.in_tfds == "native":
        features = _native_features(stats, size)
        target = table.stored_key(stats.target_key or "label")
        targets = [target, "objects", "segmentation_mask", "captions"]
        class_lists = {"label": ("label", labels), "objects": ("objects-label", stats.classes)}
    else:
        features = _flat_features(stats, size)
        targets = [keys.LABEL]
        class_lists = {keys.LABEL: (keys.LABEL.replace("/", "."), labels)}

    supervised = [key for key in (table.stored_key(keys.ENCODED), *targets) if key in features]
    if len(supervised) > 1:
        input_and_target = [{"featureKey": key} for key in supervised[:2]]
        info["supervisedKeys"] = {"tuple": {"items": input_and_target}}
    files = {
        "dataset_info.json": json.dumps(info, indent=1),
        "features.json": json.dumps(_feature_json("FeaturesDict", features=features), indent=1),
    }
    for key, (stem, names) in class_lists.items():
        if key in features:
            lines = (name.replace("\n", "\\n").replace("\r", "\\r") for name in names)
            files[f"{stem}.labels.txt"] = "".join(f"{line}\n" for line in lines)
    return files


def _flat_features(stats: Stats, size: str) -> dict[str, _Json]:
    """Returns a feature for each standard key."""
    items = {
        keys.ENCODED: _image(stats, size, stats.channels, stats.image_format),
        keys.LABEL: _class_label(len(stats.classes) + stats.label_offset),
    }
    features = {}
    for key, feature in stats.features.items():
        item = items.get(key) or _tensor(_TFDS_DTYPES[feature.dtype])
        features[key] = _repeated_if_needed(item, feature, stats)
    return features


def _native_features(stats: Stats, size: str) -> dict[str, _Json]:
    """Returns the features that TFDS's own data sets would have, and the user's columns.

    The other keys of a record serve only our own readers, and TFDS skips what is not declared.
    """
    mask = _image(stats, size, 1, "png")
    items = {
        "image": _image(stats, size, stats.channels, stats.image_format),
        "label": _class_label(len(stats.classes) + stats.label_offset),
        "segmentation_mask": mask,
        "captions/text": _tensor("string"),
        "objects/bbox": _feature_json("BBoxFeature", shape=_shape(4), dtype="float32"),
        "objects/label": _class_label(len(stats.classes)),
        "objects/is_crowd": _tensor("bool"),
        "objects/is_difficult": _tensor("bool"),
        "objects/mask": mask,
        "objects/keypoints": _tensor("float32", len(stats.keypoint_names), 3),
    }
    features = {}
    nested: dict[str, dict[str, _Json]] = {}
    for key, feature in stored_features(stats.features, stats.layout).items():
        is_standard = key in stats.features
        if is_standard and key != keys.FILENAME and not key.startswith(keys.COLUMN_PREFIX):
            continue
        if key in items:
            item = items[key]
        elif feature.dtype == "bytes":
            item = _feature_json("Text")
        else:
            item = _tensor(_TFDS_DTYPES[feature.dtype])
        parent, _, child = key.partition("/")
        if parent in _NESTED:
            nested.setdefault(parent, {})[child] = item
        else:
            features[key] = _repeated_if_needed(item, feature, stats)
    for parent, children in nested.items():
        features[parent] = _sequence(_feature_json("FeaturesDict", features=children))
    return features


def _repeated_if_needed(item: _Json, feature: Feature, stats: Stats) -> _Json:
    """Returns a sequence of the item if its key holds a list, or if some records lack the key.

    TFDS allows only a sequence to be absent from a record.
    """
    if feature.is_list or feature.records < stats.counts.written:
        return _sequence(item)
    return item


def _sequence(item: _Json) -> _Json:
    return _feature_json("Sequence", feature=item, length="-1")


def _class_label(count: int) -> _Json:
    return _feature_json("ClassLabel", numClasses=str(count))


def _tensor(dtype: str, *sides: int) -> _Json:
    return _feature_json("Tensor", shape=_shape(*sides), dtype=dtype, encoding="none")


def _image(stats: Stats, size: str, channels: int, image_format: str) -> _Json:
    image_size = stats.sizes[size]
    # -1 stands for a side that differs from image to image.
    shape = _shape(image_size.height or -1, image_size.width or -1, channels)
    return _feature_json("Image", shape=shape, dtype="uint8", encodingFormat=image_format)


def _shape(*sides: int) -> _Json:
    return {"dimensions": list(map(str, sides))} if sides else {}


def _feature_json(class_name: str, **fields: Any) -> _Json:
    """Returns the JSON by which TFDS describes an instance of one of its feature classes."""
    module, fields_name = _TFDS_CLASSES[class_name]
    return {
        "pythonClassName": f"tensorflow_datasets.core.features.{module}.{class_name}",
        fields_name: fields,
    }
