"""Generates the Python code that the report shows for loading a data set.

Text that comes from a user goes into the code only as string literals.
"""

from typing import NamedTuple

from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.stats import Feature, Stats

_TF_DTYPES = {"bytes": "tf.string", "float": "tf.float32", "int64": "tf.int64"}
# The TensorFlow snippet parses those of these keys that the data set has.
_KEYS_TO_PARSE = (
    keys.ENCODED,
    keys.FEATURES,
    keys.LABEL,
    keys.CAPTION,
    *keys.BOX_CORNERS,
    keys.OBJECT_LABEL,
    keys.OBJECT_MASK,
    *keys.KEYPOINTS,
    keys.CLASS_MASK,
)
_BATCH_SIZE = 32
# The snippet resizes to this side if the images are stored at their original sizes.
_IMAGE_SIDE = 224


class Snippet(NamedTuple):
    """Code that loads a data set, and the name of the library that it uses."""

    library: str
    code: str


def _literal(text: str) -> str:
    """Returns a Python string literal, in double quotes unless the text holds a quote."""
    literal = repr(text)
    if "'" in text or '"' in text:
        return literal
    return f'"{literal[1:-1]}"'


def with_shardwright(
    folder: str, stats: Stats, size: str, split_counts: dict[str, int], where: str | None
) -> str:
    """Returns code that reads a batch with `training.load`, from the first of `split_counts`.

    The counts are those of the images that match `where`.
    """
    split = next(iter(split_counts))
    batch_size = min(_BATCH_SIZE, split_counts[split])
    arguments = [_literal(folder), _literal(split), f"batch_size={batch_size}"]
    if where:
        arguments.append(f"where={_literal(where)}")
    # `image_size` chooses among several stored sizes, or gives images of varying size one shape.
    if not stats.feature_map and (len(stats.sizes) > 1 or not stats.sizes[size].width):
        image_size = _IMAGE_SIDE if size == layout.ORIGINAL else _literal(size)
        arguments.append(f"image_size={image_size}")
    return (
        "from beam_pipeline.training import load\n\n"
        f"dataset = load({', '.join(arguments)})\n"
        "batch = next(iter(dataset))"
    )


def without_shardwright(folder: str, stats: Stats, size: str) -> Snippet:
    """Returns code that reads the first split with the usual library for its container."""
    if stats.container == layout.TFRECORD:
        return Snippet("TensorFlow", _with_tensorflow(folder, stats, size))
    split = _literal(next(iter(stats.splits)))
    # Only a data set with several sizes has a subfolder for each size.
    subfolder = size if len(stats.sizes) > 1 else ""
    if stats.container == "array_record":
        directory = _literal(f"{folder}/{subfolder}".rstrip("/"))
        code = (
            "import tensorflow_datasets as tfds\n\n"
            f"dataset = tfds.builder_from_directory({directory}).as_data_source({split})"
        )
        return Snippet("TFDS", code)
    arguments = f"{_literal(folder)}, {_literal(subfolder or 'default')}, split={split}"
    code = f"import datasets\n\ndataset = datasets.load_dataset({arguments})"
    return Snippet("Hugging Face", code)


def _with_tensorflow(folder: str, stats: Stats, size: str) -> str:
    """Returns example code that reads the first split at one size with TensorFlow alone."""
    split = next(iter(stats.splits))
    shard_filter = f'(s["split"], s["size"]) == ({_literal(split)}, {_literal(size)})'
    feature_lines = ""
    for key in _KEYS_TO_PARSE:
        if key in stats.features:
            stored_key = LAYOUTS[stats.layout].stored_key(key)
            feature_lines += f'    "{stored_key}": {_feature_spec(stats.features[key], stats)},\n'
    return f"""\
import json
import tensorflow as tf

folder = {_literal(folder)}
shards = json.load(tf.io.gfile.GFile(f"{{folder}}/stats.json"))["shards"]
files = [f"{{folder}}/{{s['path']}}" for s in shards if {shard_filter}]
features = {{
{feature_lines}}}

def parse(record):
    example = tf.io.parse_single_example(record, features)
    {_decoding_line(stats)}
    return example

dataset = tf.data.TFRecordDataset(files).map(parse)"""


def _feature_spec(feature: Feature, stats: Stats) -> str:
    if feature.is_list or feature.records < stats.counts.written:
        return f"tf.io.RaggedFeature({_TF_DTYPES[feature.dtype]})"
    return f"tf.io.FixedLenFeature([], {_TF_DTYPES[feature.dtype]})"


def _decoding_line(stats: Stats) -> str:
    """Returns the line of example code that decodes a record's image or features."""
    feature_map = stats.feature_map
    if feature_map:
        raw = f'tf.io.decode_raw(example.pop("{keys.FEATURES}"), {_literal(feature_map.dtype)})'
        return f'example["features"] = tf.reshape({raw}, {feature_map.shape})'
    key = LAYOUTS[stats.layout].stored_key(keys.ENCODED)
    decode = "decode_png" if stats.image_format == "png" else "decode_jpeg"
    return f'example["image"] = tf.io.{decode}(example.pop("{key}"), channels={stats.channels})'
