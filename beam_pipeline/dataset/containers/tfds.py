"""Writes the files with which TensorFlow Datasets (TFDS) opens TFRecord and ArrayRecord shards."""

import json
import posixpath
from typing import Any

from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.stats import Feature, Stats

# The module of each feature class in `tensorflow_datasets.core.features`.
_TFDS_MODULES = {
    "FeaturesDict": "features_dict",
    "ClassLabel": "class_label_feature",
    "Image": "image_feature",
    "Sequence": "sequence_feature",
    "Tensor": "tensor_feature",
}
_TFDS_DTYPES = {"bytes": "string", "float": "float32", "int64": "int64"}
# TFDS derives this file name from the label's key. If the file has any other name, TFDS silently
# calls the classes "0", "1" and so on.
_LABELS_FILE = keys.LABEL.replace("/", ".") + ".labels.txt"


def side_files(stats: Stats) -> dict[str, str]:
    """Returns the text of each TFDS metadata file by its path, with one set of files per size.

    The Kaggle layout gets none, because TFDS has no pattern for file names with a record count.
    """
    if stats.layout != "standard":
        return {}
    shard_layout = layout.ShardLayout(stats.layout, tuple(stats.sizes))
    files = {}
    for size in stats.sizes:
        for name, text in _files_for_size(stats, size).items():
            files[posixpath.join(shard_layout.folder(size), name)] = text
    return files


def _files_for_size(stats: Stats, size: str) -> dict[str, str]:
    """Returns the text of each TFDS metadata file for one stored size, by file name."""
    splits = [
        {
            "name": split,
            "shardLengths": [str(shard.count) for shard in stats.shards_of(split, size)],
            "numBytes": str(sum(shard.bytes for shard in stats.shards_of(split, size))),
            "filepathTemplate": "{SPLIT}-{SHARD_X_OF_Y}.{FILEFORMAT}",
        }
        for split in stats.splits
    ]
    info: dict[str, Any] = {
        "name": "shardwright",
        "version": "1.0.0",
        "fileFormat": stats.container,
        "splits": splits,
    }
    features = {
        key: _tfds_feature(stats, size, key, feature) for key, feature in stats.features.items()
    }
    if keys.ENCODED in features and keys.LABEL in features:
        input_and_target = [{"featureKey": keys.ENCODED}, {"featureKey": keys.LABEL}]
        info["supervisedKeys"] = {"tuple": {"items": input_and_target}}
    files = {
        "dataset_info.json": json.dumps(info, indent=1),
        "features.json": json.dumps(_feature_json("FeaturesDict", features=features), indent=1),
    }
    if keys.LABEL in features:
        unused = [f"unused_{number}" for number in range(stats.label_offset)]
        names = [name.replace("\n", "\\n").replace("\r", "\\r") for name in stats.classes]
        files[_LABELS_FILE] = "".join(f"{name}\n" for name in unused + names)
    return files


def _tfds_feature(stats: Stats, size: str, key: str, feature: Feature) -> dict[str, Any]:
    """Returns the entry of TFDS's `features.json` that describes one record key."""
    if key == keys.ENCODED:
        image_size = stats.sizes[size]
        # -1 stands for a side that differs from image to image.
        shape = [str(side or -1) for side in (image_size.height, image_size.width, stats.channels)]
        return _feature_json(
            "Image", shape={"dimensions": shape}, dtype="uint8", encodingFormat=stats.image_format
        )
    if key == keys.LABEL:
        item = _feature_json("ClassLabel", numClasses=str(len(stats.classes) + stats.label_offset))
    else:
        item = _feature_json("Tensor", shape={}, dtype=_TFDS_DTYPES[feature.dtype], encoding="none")
    # TFDS allows only a sequence to be absent from a record. So a key that some records lack, such
    # as the label of an unlabelled test image, must be declared as a sequence.
    if feature.is_list or feature.records < stats.counts.written:
        return _feature_json("Sequence", feature=item, length="-1")
    return item


def _feature_json(class_name: str, **fields: Any) -> dict[str, Any]:
    """Returns the JSON by which TFDS describes an instance of one of its feature classes."""
    module = _TFDS_MODULES[class_name]
    camel_case_name = class_name[0].lower() + class_name[1:]
    return {
        "pythonClassName": f"tensorflow_datasets.core.features.{module}.{class_name}",
        camel_case_name: fields,
    }
