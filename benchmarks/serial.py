"""What the main process does alone, for each image of a large conversion with --splits.

    python -m benchmarks.serial PHOTOS --work FOLDER [--images 100000 1000000]

The inputs are distinct thumbnails of the photos. They are kept in the folder for the next run.
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks import corpus
from benchmarks.measure import measure

# Worker processes start from 4,000 small images, so this run has all of the fixed costs.
_START_UP = 4000
_FLAGS = ["--image_size", "64", "--splits", "train:0.8,validation:0.1,test:0.1"]
# The command, which then saves the CPU time of its own threads.
_COMMAND = """
import pathlib, sys, time
from beam_pipeline import cli
status = cli.main(sys.argv[2:])
pathlib.Path(sys.argv[1]).write_text(str(time.process_time()))
sys.exit(status)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--images", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    work, fixed = arguments.work, 0.0
    if not (work / "thumbnails").exists():
        work.mkdir(parents=True, exist_ok=True)
        corpus.thumbnails(corpus.photos_in(arguments.photos), work / "thumbnails")
    for count in (_START_UP, *arguments.images):
        if not (folder := work / str(count)).exists():
            corpus.distinct_class_folders(sorted((work / "thumbnails").iterdir()), count, folder)
        shutil.rmtree(output := work / "output", ignore_errors=True)
        flags = ["convert", "--input", folder, "--output", output, *_FLAGS]
        cost = measure([sys.executable, "-c", _COMMAND, work / "cpu", *flags])
        own = float((work / "cpu").read_text())
        fixed = fixed or own
        each = f"{(own - fixed) / (count - _START_UP) * 1e6:.1f}" if count > _START_UP else "-"
        print(
            f"{count:>9,} images: {cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s, "
            f"{cost.peak_mb:.0f} MB; main process {own:.1f} CPU s, {each} µs an image"
        )


if __name__ == "__main__":
    main()
