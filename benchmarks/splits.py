"""What keeping copies together costs, and how well groups are balanced.

    python -m benchmarks.splits balance
    python -m benchmarks.splits photos PHOTOS --work FOLDER [--images 30000]
    python -m benchmarks.splits thumbnails PHOTOS --work FOLDER [--images 1000000] [--prism FILE]

`balance` needs scikit-learn. The inputs of the other two are kept in the folder for the next run.
A local run prints the timeline of `benchmarks.stages`.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import numpy as np

from beam_pipeline.dataset.manifest import RowClasses
from beam_pipeline.selection import clusters
from benchmarks import corpus, tools
from benchmarks.measure import measure

_CASES = 200
_SPLITS = "--splits=train:0.8,validation:0.1,test:0.1"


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


def convert(photos: Path, work: Path, count: int, is_small: bool, prism: Path | None) -> None:
    """Of the photos, one in fifty is a mirrored copy. Of the thumbnails, a tenth show one scene."""
    folder = work / f"{'thumbnails' if is_small else 'photos'}-{count}"
    if not folder.exists():
        size, copies = ((48, 36), "one scene") if is_small else ((500, 375), "mirrored")
        corpus.blends(corpus.photos_in(photos), count, folder, size, copies)
    shutil.rmtree(output := work / "output", ignore_errors=True)
    flags = [folder, output, f"--image_size={32 if is_small else 224}", _SPLITS]
    command = [sys.executable, "-m", "benchmarks.stages", *flags]
    if prism:
        flags += ["--runner=PrismRunner", f"--prism_location={prism}", "--quiet"]
        command = [*tools.LOOPBACK_ALONE, sys.executable, "-m", "beam_pipeline", "convert", *flags]
    cost = measure(command, shows_output=True)
    stats = json.loads((output / "stats.json").read_text())
    print(f"{count:,} images: {cost}")
    print("version", stats["version"])
    print({name: split["count"] for name, split in stats["splits"].items()}, stats.get("clusters"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["balance", "photos", "thumbnails"])
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--work", type=Path)
    parser.add_argument("--images", type=int)
    parser.add_argument("--prism", type=Path, help="Prism's program, to run the graph there")
    arguments = parser.parse_args()
    if arguments.what == "balance":
        balance()
        return
    is_small = arguments.what == "thumbnails"
    count = arguments.images or (1_000_000 if is_small else 30_000)
    convert(arguments.photos, arguments.work, count, is_small, arguments.prism)


if __name__ == "__main__":
    main()
