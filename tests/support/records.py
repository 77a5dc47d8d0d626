"""Reads data sets with TensorFlow and the standard library, never with the code under test."""

import json
from pathlib import Path


def read_stats(folder):
    return json.loads(Path(folder, "stats.json").read_text())


def read_shard(path):
    """Each record as a dict of lists."""
    import tensorflow as tf

    records = []
    for payload in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
        features = tf.train.Example.FromString(payload).features.feature
        records.append(
            {k: list(getattr(f, f.WhichOneof("kind")).value) for k, f in features.items()}
        )
    return records


def read_records(folder, split=None, size=None):
    return [
        record
        for shard in read_stats(folder)["shards"]
        if split in (None, shard["split"]) and size in (None, shard["size"])
        for record in read_shard(Path(folder, shard["path"]))
    ]


def name_of(record):
    return record["image/filename"][0].decode()


def by_name(records):
    return {name_of(record): record for record in records}


def pixels(record, key="image/encoded"):
    import tensorflow as tf

    data = record[key][0]
    if tf.io.is_jpeg(data):
        # The default, fast transform makes red and blue about one level too dark.
        return tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE").numpy()
    return tf.io.decode_png(data).numpy()


def read_list(folder, name):
    """The rows of `rejected` or `duplicates`."""
    paths = sorted(Path(folder, name).glob("*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def published(folder):
    """The bytes of each file but the tool's own bookkeeping."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    named = {str(path.relative_to(folder)): path for path in files}
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith("_")}


def shard_bytes(folder):
    return {n: data for n, data in published(folder).items() if n.endswith((".tfrecord", ".tfrec"))}


def read_manifest(folder, removed=False):
    """The rows by their ids, as DuckDB reads them: those of the input, or those that left it."""
    import duckdb

    table = duckdb.read_parquet(f"{folder}/manifest/*.parquet")
    rows = [dict(zip(table.columns, values, strict=True)) for values in table.fetchall()]
    rows = [row for row in rows if (row["status"] == "removed") == removed]
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


def totals(folder):
    """What a data set holds, counted from its records, and its classes and splits."""
    records, stats = read_records(folder), read_stats(folder)
    return {
        "images": len(records),
        "boxes": sum(len(each.get("image/object/bbox/xmin", ())) for each in records),
        "masks": sum("image/segmentation/class/encoded" in each for each in records),
        "captions": sum(len(each.get("image/caption", ())) for each in records),
        "classes": stats["classes"],
        "class_count": len(stats["classes"]),
        "splits": {split: each["count"] for split, each in stats["splits"].items()},
    }
