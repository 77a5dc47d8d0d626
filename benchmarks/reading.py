"""The readers against their peers, from the fake bucket, and on a million records.

    python -m benchmarks.reading PHOTOS --work FOLDER [--only decoding batches] [--rounds 3]

Every reader makes batches of 64 with a random resized crop to 224 px and a flip. The input is 3,000
photos of 500 to 640 px, stored as they are and with a shorter side of 256 px. Each peer gets an
environment of its own in the folder, and the very JPEGs of our records. The PyTorch peers build on
the PyTorch of scripts/install_tools.sh, and SPDL needs micromamba for its FFmpeg.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import beam_pipeline
from beam_pipeline.dataset import layout, manifest_files, published
from beam_pipeline.dataset.manifest_files import ShardStarts
from beam_pipeline.dataset.record import Record
from benchmarks import corpus
from benchmarks.measure import measure
from tests.support.fake_gcs import FakeGcs

_ROOT = Path(__file__).parents[1]
_SCRIPT = _ROOT / "benchmarks/peers/readers.py"
# The options of each conversion, by the name of its folder.
_SETS: dict[str, dict[str, object]] = {"256": {"image_size": 256, "fit": "shorter"}, "full": {}}
# "bucket" is `batches` from the fake bucket. The others are functions of the peers' script.
_READERS = ["decoding", "batches", "workers", "bucket", "load"]
_READERS += ["torchvision", "torchvision_tensors", "tf_data", "tf_data_aliased"]
_READERS += ["grain", "litdata", "spdl"]
# The environment of each reader that does not run in this one, and the packages of each.
_ENVIRONMENTS = {
    "torchvision": "torchvision",
    "torchvision_tensors": "torchvision",
    "litdata": "litdata",
    "spdl": "spdl",
}
_PACKAGES = {"torchvision": [], "litdata": ["litdata"], "spdl": ["spdl", "numpy"]}
_WITH_OWN_CONTAINER = {"grain", "litdata"}
_IMAGES, _LATENCY = 3000, 0.03


def _prepare(photos: Path, work: Path) -> None:
    chosen = corpus.photos_in(photos, range(500, 641))
    source = corpus.distinct_class_folders(chosen, _IMAGES, work / "photos")
    for name, options in _SETS.items():
        records = work / name / "records"
        stats = beam_pipeline.convert(source, records, num_shards=4, **options)
        for shard in stats.shards:
            for record in map(Record, published.read_records(str(records), shard)):
                path = work / name / "pictures" / record.id
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(record.image)


def _python(name: str, work: Path) -> Path | str:
    """Returns a reader's Python, and makes its environment at the first use."""
    environment = _ENVIRONMENTS.get(name)
    if not environment:
        return sys.executable
    folder = work / "venvs" / environment
    python = folder / "bin/python"
    if not python.exists():
        if environment == "spdl":
            create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", folder]
            subprocess.run([*create, "python=3.12", "pip", "ffmpeg"], check=True)
        else:
            torch = _ROOT / ".cache/torch/bin/python"
            subprocess.run([torch, "-m", "venv", "--system-site-packages", folder], check=True)
        install = [python, "-m", "pip", "install", "-q", "psutil", *_PACKAGES[environment]]
        subprocess.run(install, check=True)
    return python


def _run(name: str, folder: Path, seconds: float) -> list[float]:
    """Returns the figures of the peers' script, and the peak memory."""
    python = _python(name, folder.parent)
    prepared = folder / f"{name}.prepared"
    if name in _WITH_OWN_CONTAINER and not prepared.exists():
        measure([python, _SCRIPT, name, folder, "--prepare"])
        prepared.touch()
    arguments = [name, folder]
    if name == "bucket":
        arguments = ["batches", folder, f"gs://bucket/{folder.name}/records"]
    command = [python, _SCRIPT, *arguments, f"--seconds={seconds}"]
    if name == "spdl":
        # Its wheel does not know where FFmpeg's libraries are.
        command = ["env", f"LD_LIBRARY_PATH={folder.parent}/venvs/spdl/lib", *command]
    cost = measure(command)
    return [*map(float, Path("rates").read_text().split()), cost.peak_mb]


def _report(title: str, runs: dict[str, np.ndarray]) -> None:
    """Prints medians. Our lead is the median of each round's ratio, which drift harms less."""
    print(f"\n{title:<22} per CPU s  our lead     per s  our lead  main process, us   peak MB")
    for name, figures in runs.items():
        per_cpu, per_second, own, peak = np.median(figures, axis=0)
        ours = runs.get("batches", figures)
        cpu_lead, lead = np.median(ours[:, :2] / figures[:, :2], axis=0)
        print(
            f"{name:<22}{per_cpu:>10,.0f}{cpu_lead:>9.2f}x{per_second:>10,.0f}{lead:>9.2f}x"
            f"{own:>18,.0f}{peak:>10,.0f}"
        )


def _million(work: Path) -> Path:
    """The first record of the data set, a million times. The shards are links to one file."""
    records, folder = work / "256/records", work / "million"
    stats = published.read_stats(str(records))
    row = next(manifest_files.read_manifest(str(records), stats)).slice(0, 1)
    length, shard = row["records"][0][0]["length"].as_py(), stats.shards[0]
    record, count, shards = (records / shard.path).read_bytes()[:length], 10_000, 100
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
    opening = (
        f"import beam_pipeline; records = beam_pipeline.open_dataset({str(folder)!r}, 'train', 224)"
    )
    starting = f"{opening}; next(records.batches(64, start_step=10**6))"
    for title, code in {"open a million records": opening, "and step 1,000,000": starting}.items():
        began = time.perf_counter()
        cost = measure([sys.executable, "-c", code])
        print(f"{title}: {time.perf_counter() - began:.1f} s, {cost.peak_mb:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=_READERS, default=_READERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the timed part of each run")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    if not (work / "million").exists():
        _prepare(arguments.photos, work)
        _million(work)
    os.chdir(work)
    for set_name in _SETS:
        folder = work / set_name
        with FakeGcs(latency=_LATENCY) as server:
            os.environ["STORAGE_EMULATOR_HOST"] = server.url
            for path in filter(Path.is_file, (folder / "records").rglob("*")):
                server.put("bucket", str(path.relative_to(work)), path.read_bytes())
            # The runs are interleaved, because a machine's speed drifts.
            rounds = [
                [_run(name, folder, arguments.seconds) for name in arguments.only]
                for _ in range(arguments.rounds)
            ]
        by_reader = np.array(rounds).swapaxes(0, 1)
        _report(set_name, dict(zip(arguments.only, by_reader, strict=True)))
    _time_to_open(work / "million")


if __name__ == "__main__":
    main()
