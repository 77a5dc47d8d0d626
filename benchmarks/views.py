"""Views: the time to open one of a million records, and the bytes that one downloads.

    python -m benchmarks.views PHOTOS --work FOLDER [--runs 3]

The million records are one tiny record over and over, with a manifest of distinct ids and scores.
They also get two attached columns: a number, and an embedding that takes 1 GB in all.
Each is opened in a new process, and the time includes all imports. The bucket is a loopback fake.
"""

import argparse
import hashlib
import os
import statistics
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import beam_pipeline
from beam_pipeline.dataset import commits, keys, layout, manifest, manifest_files, published
from beam_pipeline.dataset.attached_list import ColumnSource
from beam_pipeline.dataset.manifest_files import ROWS_PER_FILE, ShardStarts
from beam_pipeline.dataset.stats import Feature
from beam_pipeline.sample import hashing, tables
from beam_pipeline.writing import attach
from benchmarks import corpus
from benchmarks.measure import Cost, measure
from tests.support.fake_gcs import FakeGcs

_MILLION = 1_000_000
_IMAGES = 2000
_CONTAINERS = ["tfrecord", "webdataset", "array_record", "parquet"]
_OPENINGS = [
    "'train'",
    "'train', where='score > 9'",
    "'train', where='score > 9', fields=['image', 'score']",
    "'train[:10%]'",
    "'train[:10%]', where='score > 5'",
    "'train', where='aesthetic > 9'",
    "'train', fields=['image', 'embedding']",
]
_EMBEDDING_LENGTH = 512
_ROWS_IN_A_FILE = 25_000
_READ_BATCHES = """
import itertools, beam_pipeline
records = beam_pipeline.open_dataset({folder!r}, fields={fields})
for batch in itertools.islice(records.batches(1000, workers=0), 200): pass"""
_TENTHS = [("train", "hash(sha256) % 10 = 0"), ("train[:10%]", None)]


def _make_million(photos: Path, folder: Path) -> None:
    """Writes a data set of a million copies of one record. Its shards are links to one file."""
    beam_pipeline.convert(photos, folder, image_size=8, limit=1)
    stats = published.read_stats(str(folder))
    rows = tables.concat(manifest_files.read_manifest(str(folder), stats))
    rows = rows.filter(manifest.is_written(rows))
    [shard] = stats.shards
    record = (folder / shard.path).read_bytes()
    (folder / shard.path).write_bytes(record * ROWS_PER_FILE)
    copies = rows.take([0] * ROWS_PER_FILE)
    names = [f"class{number % 1000:04d}/image_{number:07d}.jpg" for number in range(_MILLION)]
    shuffled = np.argsort(hashing.positions("order", 0, map(str.encode, names)))
    scores = np.random.default_rng(0).uniform(0, 10, _MILLION)
    stats.shards, stats.manifest = [], []
    for number, part in enumerate(shuffled.reshape(-1, ROWS_PER_FILE)):
        path = f"{number}.tfrecord"
        os.link(folder / shard.path, folder / path)
        sizes = {"path": path, "count": len(part), "bytes": len(part) * len(record)}
        stats.shards.append(shard.model_copy(update=sizes))
        ids = [names[index] for index in part]
        columns = {
            "id": pa.array(ids),
            "sha256": pa.array([hashlib.sha256(name.encode()).hexdigest() for name in ids]),
            keys.COLUMN_PREFIX + "score": pa.array(scores[part]).cast(pa.string()),
        }
        starts = ShardStarts(shard.size, [path], [0])
        locations = starts.record_locations(0, [len(record)] * len(part))
        table = tables.with_columns(copies, columns)
        table = manifest_files.with_record_locations(table, [locations])
        stats.manifest.append(layout.manifest_path("train", number))
        data = manifest_files.to_parquet([table], {"score": "float"})
        (folder / stats.manifest[-1]).write_bytes(data)
    score = Feature(dtype="float", is_list=False, records=_MILLION)
    stats.features[keys.COLUMN_PREFIX + "score"] = score
    stats.counts.dropped = 0
    stats.counts.found = stats.counts.written = stats.splits["train"].count = _MILLION
    (folder / layout.STATS).write_bytes(stats.to_json())
    # `attach` refuses a folder with shards that its last commit does not name.
    commit = commits.read(str(folder), 1)
    for name in {*stats.manifest, *(each.path for each in stats.shards)} - set(commit.names):
        size = (folder / name).stat().st_size
        commit.files.append(commits.StagedFile(name=name, path=name, size=size, crc32c=""))
    Path(commits.path_of(str(folder), 1)).write_text(commit.model_dump_json())


def _attach_columns(folder: Path) -> None:
    rng = np.random.default_rng(0)
    run = attach.begin(str(folder), ColumnSource(kind="function", name="random"))
    for piece in run.rows():
        for start in range(0, len(piece), _ROWS_IN_A_FILE):
            rows = piece[start : start + _ROWS_IN_A_FILE]
            embeddings = rng.random((len(rows), _EMBEDDING_LENGTH), np.float32).astype(np.float16)
            run.write(rows, {"aesthetic": rng.uniform(0, 10, len(rows)), "embedding": embeddings})
    run.publish()


def _time_openings(folder: Path, runs: int) -> None:
    print(f"{'A million records':<58}seconds  CPU s  peak MB")
    programs = {
        arguments: f"import beam_pipeline; beam_pipeline.open_dataset({str(folder)!r}, {arguments})"
        for arguments in _OPENINGS
    }
    for fields in (["label"], ["label", "embedding"]):
        programs[f"200,000 rows of {fields}"] = _READ_BATCHES.format(
            folder=str(folder), fields=fields
        )
    for arguments, code in programs.items():
        costs = [measure([sys.executable, "-c", code]) for _ in range(runs)]
        cost = Cost(*map(statistics.median, zip(*costs, strict=True)))
        print(f"{arguments:<58}{cost.seconds:>7.2f}{cost.cpu_seconds:>7.2f}{cost.peak_mb:>9.0f}")


def _count_downloads(folder: Path, server: FakeGcs) -> None:
    """Prints what opening a tenth and reading it once downloads, with the manifest."""
    for path in filter(Path.is_file, folder.rglob("*")):
        server.put("bucket", f"{folder.name}/{path.relative_to(folder)}", path.read_bytes())
    stats = published.read_stats(str(folder))
    rows = tables.concat(manifest_files.read_manifest(str(folder), stats, ["id", "records"]))
    lengths = {row["id"]: row["records"][0]["length"] for row in rows.to_pylist()}
    for split, where in _TENTHS:
        server.bytes_read.clear()
        server.requests.clear()
        view = beam_pipeline.open_dataset(f"gs://bucket/{folder.name}", split, where=where)
        batches = view.batches(32, training=False, pad=False, workers=0)
        own_bytes = sum(lengths[image_id] for batch in batches for image_id in batch["id"])
        ratio = server.bytes_read.total() / own_bytes
        title = f"{folder.name}, {where or split}"
        print(f"{title:<44}{len(view):>8,}{ratio:>18.2f}{len(server.requests):>10,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="Its JPEGs are varied to make up the count.")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    work = options.work.resolve()
    if not (work / "million").exists():
        photos = corpus.photos_in(options.photos)
        source = corpus.distinct_class_folders(photos, _IMAGES, work / "photos")
        beam_pipeline.convert(source, work / "tfrecord", image_size=224, num_shards=2)
        for container in _CONTAINERS[1:]:
            beam_pipeline.convert(work / "tfrecord", work / container, container=container)
        _make_million(source, work / "million")
        _attach_columns(work / "million")
    _time_openings(work / "million", options.runs)
    print(f"\n{'A tenth, from the bucket':<44} records  bytes / its own  requests")
    with FakeGcs() as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.url
        for container in _CONTAINERS:
            _count_downloads(work / container, server)


if __name__ == "__main__":
    main()
