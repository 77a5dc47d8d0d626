"""The same photos from each container, on disk and from the fake bucket; and to each container.

    python -m benchmarks.containers PHOTOS --work FOLDER [--images 30000] [--bucket_images 10000]

The input is distinct copies of the photos of 500 to 640 px.
"""

import argparse
import os
import shutil
import statistics
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from beam_pipeline.dataset.layout import SUFFIXES
from benchmarks import corpus
from benchmarks.measure import Cost, measure
from tests.support.fake_gcs import FakeGcs

_ROWS_PER_GROUP, _ROWS_PER_FILE = 100, 4000


def _zip(folder: Path, files: list[Path], path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in files:
            archive.write(file, file.relative_to(folder))


def _tar(folder: Path, files: list[Path], path: Path) -> None:
    settings = {"mode": "w:gz", "compresslevel": 1} if path.suffix == ".gz" else {"mode": "w"}
    with tarfile.open(path, format=tarfile.GNU_FORMAT, **settings) as archive:
        for file in files:
            archive.add(file, file.relative_to(folder))


def _parquet(folder: Path, files: list[Path], path: Path) -> None:
    """As the Hugging Face Hub stores images."""
    path.mkdir()
    for start in range(0, len(files), _ROWS_PER_FILE):
        rows = [
            {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": file.parent.name}
            for file in files[start : start + _ROWS_PER_FILE]
        ]
        table = pa.Table.from_pylist(rows)
        parquet.write_table(table, path / f"train-{start}.parquet", _ROWS_PER_GROUP)


_PACKERS = {"set.zip": _zip, "set.tar": _tar, "set.tar.gz": _tar, "parquet": _parquet}


def _inputs(photos: list[Path], count: int, work: Path, names: list[str]) -> dict[str, Path]:
    """What an earlier run left there is used again."""
    inputs = {name: work / str(count) / name for name in ("folder", *names)}
    if not (folder := inputs["folder"]).exists():
        corpus.distinct_class_folders(photos, count, folder)
    for name in (name for name in names if not inputs[name].exists()):
        _PACKERS[name](folder, sorted(folder.glob("*/*")), inputs[name])
    return inputs


def _compare(commands: dict[str, list[object]], output: Path | str, runs: int) -> None:
    """In turns, so that all meet the same drift. Rates are shares of the first one's."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for number, (name, flags) in enumerate([*commands.items()] * runs):
        shutil.rmtree(output, ignore_errors=True)
        os.sync()
        command = [
            sys.executable,
            "-m",
            "beam_pipeline",
            "convert",
            *flags,
            f"--output={output}/{number}",
        ]
        costs[name].append(measure([*command, "--image_size", 224]))
    for name, its in costs.items():
        pairs = zip(next(iter(costs.values())), its, strict=True)
        rate = statistics.median(first.seconds / own.seconds for first, own in pairs)
        seconds, cpu, peak = map(statistics.median, zip(*its, strict=True))
        print(f"{name}: {seconds:.1f} s, {rate:.0%}, {cpu:.0f} CPU s, {peak:.0f} MB", flush=True)


def _from_a_bucket(inputs: dict[str, Path], output: Path, runs: int) -> None:
    with FakeGcs(0.03) as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.url
        for path in [*inputs["folder"].glob("*/*"), inputs["set.tar"]]:
            server.put("bucket", str(path.relative_to(inputs["folder"].parent)), path.read_bytes())
        commands = {f"gs://bucket/{name}": ["--input", f"gs://bucket/{name}"] for name in inputs}
        _compare(commands, output, runs)
        print("To the bucket too:")
        _compare(commands, "gs://bucket/out", runs)


def _to_each_container(folder: Path, work: Path, runs: int) -> None:
    shutil.rmtree(records := work / "records", ignore_errors=True)
    measure([sys.executable, "-m", "beam_pipeline", "convert", folder, records, "--image_size=224"])
    commands = {f"photos to {name}": ["--input", folder, "--container", name] for name in SUFFIXES}
    for name in list(SUFFIXES)[1:]:
        commands[f"tfrecord to {name}"] = ["--input", records, "--container", name]
    _compare(commands, work / "out", runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--images", type=int, default=30_000)
    parser.add_argument("--bucket_images", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=("inputs", "bucket", "outputs"))
    arguments = parser.parse_args()
    photos, work = corpus.photos_in(arguments.photos, range(500, 641)), arguments.work
    if arguments.only in (None, "inputs"):
        inputs = _inputs(photos, arguments.images, work, list(_PACKERS))
        _compare({n: ["--input", path] for n, path in inputs.items()}, work / "out", arguments.runs)
    if arguments.only in (None, "outputs"):
        _to_each_container(
            _inputs(photos, arguments.images, work, [])["folder"], work, arguments.runs
        )
    if arguments.only in (None, "bucket"):
        inputs = _inputs(photos, arguments.bucket_images, work, ["set.tar"])
        _from_a_bucket(inputs, work / "out", arguments.runs)


if __name__ == "__main__":
    main()
