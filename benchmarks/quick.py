"""What each image costs in Python calls and in CPU time, measured in under two minutes.

    python -m benchmarks.quick [--against COMMIT] [--photos FOLDER]

Run it before and after a change. CPU times drift on a shared machine, and counts of calls do not.
With --against, that commit runs at the same time on another core, with the same libraries.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import corpus
from benchmarks.measure import OFFLINE

_ROOT = Path(__file__).parents[1]
_DRAWN_PHOTOS = 20
# Each input comes in three sizes, which `quick_jobs.cost_per_image` explains.
_COUNTS = {"thumbnails": (300, 3300, 9000), "photos": (100, 400, 1400)}

# The value of each figure, by its name.
Figures = dict[str, float]


def draw_photos(folder: Path) -> list[Path]:
    """Returns JPEGs of 500 x 375 px, with about as much detail as photos of that size have."""
    folder.mkdir()
    rng, paths = np.random.default_rng(0), []
    for number in range(_DRAWN_PHOTOS):
        shapes = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
        pixels = np.asarray(shapes.resize((500, 375), Image.Resampling.NEAREST))
        pixels = pixels + rng.normal(0, 8, (375, 500, 1))
        paths.append(folder / f"{number}.jpg")
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(paths[-1], quality=90)
    return paths


def make_inputs(photos: list[Path], folder: Path) -> None:
    """Writes class folders such as `thumbnails/300`, each with that many distinct images."""
    sources = {"photos": photos, "thumbnails": corpus.thumbnails(photos, folder / "small")}
    for kind, counts in _COUNTS.items():
        for count in counts:
            corpus.distinct_class_folders(sources[kind], count, folder / kind / str(count))


def package_at(commit: str, folder: Path) -> Path:
    """Returns a folder that holds `beam_pipeline` as it was at a commit."""
    archive = subprocess.check_output(["git", "archive", commit, "beam_pipeline"], cwd=_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def figures_of(package: Path, photos: list[Path], folder: Path) -> Figures:
    """Runs the jobs in a process of their own, which imports `beam_pipeline` from `package`."""
    folder.mkdir()
    make_inputs(photos, folder)
    search_path = os.pathsep.join(map(str, [package, _ROOT]))
    environment = os.environ | OFFLINE | {"PYTHONPATH": search_path}
    # Without cached bytecode, imports take over twice as long as they do for users.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "benchmarks.quick_jobs"]
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))


def print_table(commit: str | None, now: Figures, earlier: Figures | None = None) -> None:
    print(f"{'':<50}{'now':>9}" + (f"{commit:>10}{'change':>9}" if earlier else ""))
    for name, value in now.items():
        line = f"{name:<50}{value:>9,.0f}"
        if earlier:
            line += f"{earlier[name]:>10,.0f}{value / earlier[name] - 1:>+9.1%}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="a commit to compare with")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs, in place of drawn ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        work = Path(scratch)
        if arguments.photos:
            photos = corpus.photos_in(arguments.photos)
        else:
            photos = draw_photos(work / "drawn")
        runs = [pool.submit(figures_of, _ROOT, photos, work / "now")]
        if arguments.against:
            package = package_at(arguments.against, work / "package")
            runs.append(pool.submit(figures_of, package, photos, work / "earlier"))
        print_table(arguments.against, *(run.result() for run in runs))


if __name__ == "__main__":
    main()
