"""What keeping copies together costs, and how well groups are balanced.

    python -m benchmarks.splits balance
    python -m benchmarks.splits photos PHOTOS --work FOLDER [--images 30000]
    python -m benchmarks.splits thumbnails PHOTOS --work FOLDER [--images 1000000]

`balance` needs scikit-learn. The inputs of the other two are kept in the folder for the next run.
"""

import argparse
import functools
import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from beam_pipeline.dataset.manifest import RowClasses
from beam_pipeline.selection import clusters
from benchmarks import corpus
from benchmarks.measure import measure

_CASES = 200
_CLASSES = 10
_SPLITS = "--splits=train:0.8,validation:0.1,test:0.1"
# The command, which then saves the seconds from the end of encoding to the start of validation.
# Those are the steps that look for copies, move records and list the identical files.
_COMMAND = """
import pathlib, sys, time
from beam_pipeline import cli
from beam_pipeline.encoding.pool import WorkerPool
from beam_pipeline.writing import validation

marks = []
def marking(function):
    return lambda *a, **k: (function(*a, **k), marks.append(time.perf_counter()))[0]
WorkerPool.close = marking(WorkerPool.close)
validation.check_all_came_back = marking(validation.check_all_came_back)
status = cli.main(sys.argv[2:])
pathlib.Path(sys.argv[1]).write_text(str(marks[-1] - marks[-2]))
sys.exit(status)
"""


def _our_folds(labels: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    nothing = np.zeros(len(labels), bool)
    keys = np.random.default_rng(seed).integers(0, 2**64, groups.max() + 1, np.uint64)
    images = clusters.Images(
        splits=np.full(len(labels), clusters.NONE),
        is_fixed=nothing,
        is_remembered=nothing,
        is_counted=~nothing,
        is_optional=nothing,
        groups=groups,
        copies=np.full(len(labels), clusters.NONE),
        keys=keys[groups],
        classes=RowClasses(np.arange(len(labels)), labels, list(map(str, range(labels.max() + 1)))),
    )
    return clusters.assign(images, np.ones(folds)).splits


def _errors(assigned: np.ndarray, labels: np.ndarray, folds: int) -> list[float]:
    """The deviation of a class's share among folds: its mean, its worst, and that of the sizes."""
    counts = np.zeros((folds, labels.max() + 1))
    np.add.at(counts, (assigned, labels), 1)
    shares = counts[:, counts.any(axis=0)] / counts.sum(axis=0)[counts.any(axis=0)]
    worst = np.abs(shares - 1 / folds).max()
    return [shares.std(axis=0).mean(), worst, counts.sum(axis=1).std() / len(labels)]


def balance() -> None:
    from sklearn.model_selection import StratifiedGroupKFold

    rng = np.random.default_rng(0)
    results = []
    for case in range(_CASES):
        group_count = (8, 12, 20, 40, 100)[case % 5]
        classes, folds = rng.choice([2, 3, 5, 10, 30]), rng.choice([3, 5])
        sizes = np.ceil(rng.lognormal(2.5, rng.choice([0.1, 0.5, 1]), group_count)).astype(int)
        mix = rng.dirichlet(np.full(classes, 2)) * classes * rng.choice([0.1, 1, 10]) + 1e-3
        groups = np.repeat(np.arange(group_count), sizes)
        labels = np.concatenate([rng.choice(classes, n, p=rng.dirichlet(mix)) for n in sizes])
        theirs = np.zeros(len(labels), int)
        for fold, (_, rows) in enumerate(StratifiedGroupKFold(folds).split(labels, labels, groups)):
            theirs[rows] = fold
        ours = _our_folds(labels, groups, folds, case)
        results.append([_errors(ours, labels, folds), _errors(theirs, labels, folds)])
    ours, theirs = np.array(results).transpose(1, 0, 2)
    is_worse = ours > theirs + 1e-9
    for column, name in enumerate(["classes, mean", "classes, worst", "sizes"]):
        means = f"{ours[:, column].mean():.2%} against {theirs[:, column].mean():.2%}"
        print(f"{name}: {means}; worse in {is_worse[:, column].sum()} of {_CASES}")
    print(f"worse in both the mean and the sizes: {(is_worse[:, 0] & is_worse[:, 2]).sum()}")


@functools.cache
def _opened(path: Path, longest_side: int) -> Image.Image:
    image = Image.open(path).convert("RGB")
    image.thumbnail((longest_side, longest_side))
    return image


def _draw(numbers: range, photos: list[Path], folder: Path, is_small: bool) -> None:
    """Each image blends two random crops, so that it is like no other unless it is meant to be.

    Of the photos, one in fifty is a mirrored copy. Of the thumbnails, a tenth show one scene.
    """
    size = (48, 36) if is_small else (500, 375)
    for number in numbers:
        is_copy = number % 10 == 0 if is_small else number % 50 == 10
        origin = number
        if is_copy:
            origin = 0 if is_small else number - 10
        rng = np.random.default_rng(origin)
        crops = []
        for index in rng.integers(len(photos), size=2):
            image = _opened(photos[index], 2 * size[0])
            margins = rng.uniform(0, 0.25, 4) * np.tile(image.size, 2)
            box = (*margins[:2], *(image.size - margins[2:]))
            crops.append(image.resize(size, Image.Resampling.BILINEAR, box))
        image = Image.blend(*crops, 0.5)
        if is_copy and not is_small:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        path = folder / f"class{number % _CLASSES}" / f"{number:07d}.jpg"
        image.save(path, quality=75 + number % 23, comment=str(number))


def convert(photos: Path, work: Path, count: int, is_small: bool) -> None:
    folder = work / f"{'thumbnails' if is_small else 'photos'}-{count}"
    if not folder.exists():
        for number in range(_CLASSES):
            (folder / f"class{number}").mkdir(parents=True)
        draw = functools.partial(
            _draw, photos=corpus.photos_in(photos), folder=folder, is_small=is_small
        )
        with ProcessPoolExecutor() as pool:
            list(pool.map(draw, [range(start, count, 16) for start in range(16)]))
    shutil.rmtree(output := work / "output", ignore_errors=True)
    flags = ["convert", folder, output, f"--image_size={32 if is_small else 224}", _SPLITS]
    cost = measure([sys.executable, "-c", _COMMAND, work / "seconds", *flags])
    seconds = float((work / "seconds").read_text())
    stats = json.loads((output / "stats.json").read_text())
    print(f"{count:,} images: {cost}")
    print(f"between encoding and validation: {seconds:.2f} s, {seconds / cost.seconds:.1%}")
    print({name: split["count"] for name, split in stats["splits"].items()}, stats.get("clusters"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["balance", "photos", "thumbnails"])
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--work", type=Path)
    parser.add_argument("--images", type=int)
    arguments = parser.parse_args()
    if arguments.what == "balance":
        balance()
        return
    is_small = arguments.what == "thumbnails"
    count = arguments.images or (1_000_000 if is_small else 30_000)
    convert(arguments.photos, arguments.work, count, is_small)


if __name__ == "__main__":
    main()
