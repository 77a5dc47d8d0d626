"""Archives and files of records, written by their own libraries."""

import io
import tarfile
import zipfile
from pathlib import Path

from tests.support.images import encoded, photo, write

ARCHIVE_KINDS = ("zip", "stored.zip", "tar", "tar.gz", "tar.bz2", "tar.xz")


def jpeg(seed, size=(40, 30)):
    return encoded(photo(seed, size))


def files_of(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def packed(files, kind="zip"):
    """`files` is a dict, or pairs of a name and bytes."""
    buffer, pairs = io.BytesIO(), files.items() if isinstance(files, dict) else files
    if kind.endswith("zip"):
        method = zipfile.ZIP_STORED if kind == "stored.zip" else zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(buffer, "w", method) as archive:
            for name, data in pairs:
                archive.writestr(name, data)
    else:
        with tarfile.open(fileobj=buffer, mode=f"w:{kind[4:]}") as archive:
            for name, data in pairs:
                info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def pack(path, files):
    name = Path(path).name
    return write(path, packed(files, next(k for k in ARCHIVE_KINDS[::-1] if name.endswith(k))))


def serialized(row):
    import tensorflow as tf

    example = tf.train.Example()
    for key, value in row.items():
        values = value if isinstance(value, list) else [value]
        values = [each.encode() if isinstance(each, str) else each for each in values]
        kind = {bytes: "bytes", int: "int64", float: "float"}[type(values[0]) if values else float]
        getattr(example.features.feature[key], f"{kind}_list").value.extend(values)
    return example.SerializeToString()


def write_tfrecord(path, rows, compression=""):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(write(path, b"")), compression) as writer:
        for row in rows:
            writer.write(serialized(row))
    return Path(path)


def write_array_record(path, rows):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(write(path, b"")), "group_size:2")
    for row in rows:
        writer.write(serialized(row))
    writer.close()
    return Path(path)


def write_parquet(path, rows, **settings):
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.Table.from_pylist(rows), write(path, b""), **settings)
    return Path(path)
