"""`attach --backbone` with ResNet-18: against the bare model and Ray Data, and after an update.

    python -m benchmarks.attach PHOTOS [--images 4000] [--ray]

The input is distinct copies of the photos at 224 x 224 pixels, so both tools only decode them.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from pyarrow import parquet

from benchmarks import corpus, tools
from benchmarks.measure import Cost, measure

_PEER = Path(__file__).with_name("peers") / "resnet.py"
_PEER_PACKAGES = ("ray[data]", "jax", "keras-hub", "huggingface-hub", "safetensors", "pillow")
_BARE_BATCHES = 20
# The command, which also writes its rates from the end of the first batch to its own end.
_TIMED_COMMAND = """
import atexit, sys, time
from beam_pipeline.cli import console, run

def show_progress(_, done, total):
    if not first:
        first.extend([total - done, time.perf_counter(), time.process_time()])

def write_rates():
    count, wall, cpu = first
    with open(path, "w") as file:
        print(count / (time.perf_counter() - wall), count / (time.process_time() - cpu), file=file)

first, path = [], sys.argv.pop(1)
console._Reporter.show_progress = show_progress
atexit.register(write_rates)
run()
"""


def _squares(photos: list[Path], folder: Path) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"{number}.jpg" for number in range(len(photos))]
    for photo, path in zip(photos, paths, strict=True):
        ImageOps.fit(Image.open(photo), (224, 224)).save(path, quality=90)
    return paths


def _bare_rates() -> np.ndarray:
    """Returns the images for each second of wall time and of CPU time."""
    command = [sys.executable, _PEER, "bare", str(_BARE_BATCHES)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return np.array(done.stdout.split()[-2:], float)


def _attach(records: Path) -> tuple[Cost, np.ndarray]:
    rates = records.with_name("rates")
    flags = ["attach", records, "--backbone", "hf://timm/resnet18.a1_in1k"]
    cost = measure([sys.executable, "-c", _TIMED_COMMAND, rates, *flags])
    return cost, np.loadtxt(rates)


def _embeddings(folder: Path, id_column: str) -> np.ndarray:
    table = parquet.read_table(folder, columns=[id_column, "embedding"]).sort_by(id_column)
    return np.array(table["embedding"].to_pylist())


def _show(name: str, cost: Cost) -> None:
    print(f"{name}: {cost.seconds:.1f} s, {cost.cpu_seconds:.0f} CPU s, {cost.peak_mb:.0f} MB")


def _against_ray(source: Path, records: Path) -> None:
    locked = ("-c", str(tools.CACHE.parent / "requirements/constraints.txt"))
    python = tools.python_with("Ray Data with Keras", (*_PEER_PACKAGES, *locked))
    target = records.with_name("ray")
    _show("attach", _attach(records)[0])
    _show("Ray Data", measure([*tools.LOOPBACK_ALONE, python, _PEER, "ray", source, target]))
    ours, theirs = _embeddings(records / "attached/embedding", "id"), _embeddings(target, "path")
    print(f"The embeddings differ by at most {np.abs(ours - theirs).max():.2g}.")


def _against_the_bare_model(source: Path, records: Path) -> None:
    # Before and after, because a machine's speed drifts. The first run also fetches the weights.
    before = _bare_rates()
    first, rates = _attach(records)
    bare = (before + _bare_rates()) / 2
    _show("attach", first)
    for clock, rate, bare_rate in zip(["second", "CPU second"], rates, bare, strict=True):
        print(f"Images a {clock}: {rate:.1f}, bare {bare_rate:.1f}, {rate / bare_rate:.0%}")
    corpus.change(source, random.Random(0), only_additions=True)
    measure([sys.executable, "-m", "beam_pipeline", "update", records])
    again, _ = _attach(records)
    _show(f"attach after 1% more images, {again.seconds / first.seconds:.1%} of the first", again)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--ray", action="store_true", help="compare with Ray Data instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        photos = _squares(corpus.photos_in(arguments.photos)[: arguments.images], work / "squares")
        source = corpus.distinct_class_folders(photos, arguments.images, work / "photos")
        records = work / "records"
        measure([sys.executable, "-m", "beam_pipeline", "convert", source, records])
        if arguments.ray:
            _against_ray(source, records)
        else:
            _against_the_bare_model(source, records)


if __name__ == "__main__":
    main()
