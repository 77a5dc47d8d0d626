"""The readers against their peers, from the fake bucket, and on a million records.

    python -m benchmarks.reading PHOTOS --work FOLDER [--only batches load]

The input is 6,000 distinct photos at 224 px. Each peer gets a venv of its own in the folder, and
the very JPEGs of our records. ImageFolder needs the PyTorch of scripts/install_tools.sh.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import beam_pipeline
from beam_pipeline.dataset import layout, manifest_files, published
from beam_pipeline.dataset.manifest_files import ShardStarts
from beam_pipeline.dataset.record import Record
from benchmarks import corpus
from benchmarks.measure import measure
from tests.support.commands import UV
from tests.support.fake_gcs import FakeGcs

_ROOT = Path(__file__).parents[1]
_PEERS = {
    "webdataset": ["webdataset", "pillow"],
    "datasets": ["datasets", "pillow"],
    "grain": ["grain", "array_record", "pillow"],
}
_AUGMENTS = ["flip", "flip,turn,brightness,crop"]
_IMAGES, _RUNS, _LATENCY = 6000, 3, 0.03


def _prepare(photos: Path, work: Path) -> None:
    source = corpus.distinct_class_folders(corpus.photos_in(photos), _IMAGES, work / "photos")
    stats = beam_pipeline.convert(source, work / "records", image_size=224, num_shards=4)
    for shard in stats.shards:
        for record in map(Record, published.read_records(str(work / "records"), shard)):
            (path := work / "pictures" / record.id).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(record.image)


def _python(name: str, work: Path) -> Path | str:
    if name not in _PEERS:
        return _ROOT / ".cache/torch/bin/python" if name == "image_folder" else sys.executable
    if not (python := work / "venvs" / name / "bin/python").exists():
        subprocess.run([*UV, "venv", "-p", sys.executable, python.parents[1]], check=True)
        subprocess.run([*UV, "pip", "install", "-p", python, *_PEERS[name]], check=True)
        measure([python, _ROOT / "benchmarks/peers/readers.py", name, work, "prepare"])
    return python


def _run(name: str, folder: Path | str, augment: str, work: Path) -> list[float]:
    script = _ROOT / "benchmarks/peers/readers.py"
    cost = measure([_python(name, work), script, name, folder, augment])
    return [*map(float, Path("rates").read_text().split()), cost.peak_mb]


def _million(work: Path) -> Path:
    """The first record of the data set, a million times. The shards are links to one file."""
    stats, folder = published.read_stats(str(work / "records")), work / "million"
    row = next(manifest_files.read_manifest(str(work / "records"), stats)).slice(0, 1)
    length, shard = row["records"][0][0]["length"].as_py(), stats.shards[0]
    record, count, shards = (work / "records" / shard.path).read_bytes()[:length], 50_000, 20
    (folder / layout.MANIFEST).mkdir(parents=True)
    (folder / "0.tfrecord").write_bytes(record * count)
    stats.shards, stats.manifest = [], []
    for number in range(shards):
        stats.manifest.append(layout.manifest_path("train", number))
        sizes = {"path": f"{number}.tfrecord", "count": count, "bytes": count * length}
        stats.shards.append(shard.model_copy(update=sizes))
        with contextlib.suppress(FileExistsError):
            os.link(folder / "0.tfrecord", folder / f"{number}.tfrecord")
        record_locations = ShardStarts(shard.size, [f"{number}.tfrecord"], [0]).record_locations(
            0, [length] * count
        )
        table = manifest_files.with_record_locations(row.take([0] * count), [record_locations])
        (folder / stats.manifest[-1]).write_bytes(manifest_files.to_parquet([table], {}))
    stats.counts.found = stats.counts.written = stats.splits["train"].count = count * shards
    (folder / layout.STATS).write_bytes(stats.to_json())
    return folder


def _time_to_open(folder: Path) -> None:
    opening = f"import beam_pipeline; records = beam_pipeline.open_dataset({str(folder)!r})"
    starting = f"{opening}; next(records.batches(64, start_step=10**6))"
    for title, code in {"open a million records": opening, "and step 1,000,000": starting}.items():
        began = time.perf_counter()
        cost = measure([sys.executable, "-c", code])
        print(f"{title}: {time.perf_counter() - began:.1f} s, {cost.peak_mb:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["batches", "load", *_PEERS, "image_folder"])
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    if not (records := work / "records").exists():
        _prepare(arguments.photos, work)
        _million(work)
    os.chdir(work)
    ours = [name for name in arguments.only if name in ("batches", "load")]
    cases = [(name, records if name in ours else work, "") for name in arguments.only]
    cases += [(name, records, augment) for augment in _AUGMENTS for name in ours]
    cases += [(name, "gs://bucket/records", "") for name in ours]
    with FakeGcs(latency=_LATENCY) as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.url
        for path in filter(Path.is_file, records.rglob("*")):
            server.put("bucket", str(path.relative_to(work)), path.read_bytes())
        # Interleaved, because a machine's speed drifts.
        rounds = [[_run(*case, work) for case in cases] for _ in range(_RUNS)]
    for (name, folder, augment), runs in zip(cases, zip(*rounds, strict=True), strict=True):
        per_cpu, per_second, peak = map(statistics.median, zip(*runs, strict=True))
        title = f"{name} {augment or ('from the bucket' if '://' in str(folder) else '')}"
        print(f"{title:<36}{per_cpu:>7,.0f} per CPU s{per_second:>7,.0f} per s{peak:>7,.0f} MB")
    _time_to_open(work / "million")


if __name__ == "__main__":
    main()
