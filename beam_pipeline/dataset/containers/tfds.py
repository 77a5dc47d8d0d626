"""The files with which TensorFlow Datasets opens TFRecords and ArrayRecords."""

import json
import posixpath
from typing import Any

from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.stats import Feature, Stats

_TFDS_MODULES = {
    "FeaturesDict": "features_dict",
    "ClassLabel": "class_label_feature",
    "Image": "image_feature",
    "Sequence": "sequence_feature",
    "Tensor": "tensor_feature",
}
_TFDS_DTYPES = {"bytes": "string", "float": "float32", "int64": "int64"}
# TFDS derives this name from the key. Under any other it silently calls the classes "0", "1".
_TFDS_LABELS = keys.LABEL.replace("/", ".") + ".labels.txt"


def side_files(stats: Stats) -> dict[str, str]:
    # TFDS has no pattern for file names that carry a record count.
    if stats.layout != "standard":
        return {}
    folders = layout.ShardLayout(stats.layout, tuple(stats.sizes))
    return {
        posixpath.join(folders.folder(size), name): text
        for size in stats.sizes
        for name, text in _tfds_files(stats, size).items()
    }


def _tfds_files(stats: Stats, size: str) -> dict[str, str]:
    splits = [
        {
            "name": split,
            "shardLengths": [str(shard.count) for shard in stats.shards_of(split, size)],
            "numBytes": str(sum(shard.bytes for shard in stats.shards_of(split, size))),
            "filepathTemplate": "{SPLIT}-{SHARD_X_OF_Y}.{FILEFORMAT}",
        }
        for split in stats.splits
    ]
    info = {
        "name": "shardwright",
        "version": "1.0.0",
        "fileFormat": stats.container,
        "splits": splits,
    }
    features = {
        key: _tfds_feature(stats, size, key, feature) for key, feature in stats.features.items()
    }
    if keys.ENCODED in features and keys.LABEL in features:
        pair = [{"featureKey": keys.ENCODED}, {"featureKey": keys.LABEL}]
        info["supervisedKeys"] = {"tuple": {"items": pair}}  # type: ignore[assignment]
    files = {
        "dataset_info.json": json.dumps(info, indent=1),
        "features.json": json.dumps(_tfds("FeaturesDict", features=features), indent=1),
    }
    if keys.LABEL in features:
        unused = [f"unused_{number}" for number in range(stats.label_offset)]
        names = [name.replace("\n", "\\n").replace("\r", "\\r") for name in stats.classes]
        files[_TFDS_LABELS] = "".join(f"{name}\n" for name in unused + names)
    return files


def _tfds_feature(stats: Stats, size: str, key: str, feature: Feature) -> dict[str, Any]:
    if key == keys.ENCODED:
        sides = stats.sizes[size]
        shape = [str(side or -1) for side in (sides.height, sides.width, stats.channels)]
        return _tfds(
            "Image", shape={"dimensions": shape}, dtype="uint8", encodingFormat=stats.image_format
        )
    if key == keys.LABEL:
        item = _tfds("ClassLabel", numClasses=str(len(stats.classes) + stats.label_offset))
    else:
        item = _tfds("Tensor", shape={}, dtype=_TFDS_DTYPES[feature.dtype], encoding="none")
    # Only a sequence may be absent from a record, as the label is from an unlabelled test image.
    if feature.is_list or feature.records < stats.counts.written:
        return _tfds("Sequence", feature=item, length="-1")
    return item


def _tfds(kind: str, **fields: Any) -> dict[str, Any]:
    return {
        "pythonClassName": f"tensorflow_datasets.core.features.{_TFDS_MODULES[kind]}.{kind}",
        kind[0].lower() + kind[1:]: fields,
    }
