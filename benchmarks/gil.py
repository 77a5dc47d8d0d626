"""The share of encoding, or of reading, that holds the GIL, which bounds what threads can gain.

python -m benchmarks.gil PHOTOS [--sides 500 640] [--camera DIR] [--coco DIR]
python -m benchmarks.gil PHOTOS --reading

It samples a one-core conversion, or batches on one thread, with py-spy, which may need root.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import beam_pipeline
from benchmarks import corpus, tools
from tests.support.commands import UV

_SAMPLES_A_SECOND = 200
_READ = """
import itertools, sys, beam_pipeline
records = beam_pipeline.open_dataset(sys.argv[1], "train", 224)
for _ in itertools.islice(records.batches(64, augment=sys.argv[2], threads=1), 200):
    pass
"""
_AUGMENTS = ["resized_crop,flip", "resized_crop,flip,randaugment,erase,mixup,cutmix"]


def samples(command: Sequence[object], within: str, scratch: Path, *flags: str) -> Counter[str]:
    """Counts the samples inside the module `within`, by the function of ours that was running."""
    spy = [*UV, "tool", "run", "py-spy", "record"]
    settings = ["--format=raw", "--function", f"--rate={_SAMPLES_A_SECOND}", "--nonblocking"]
    profile, found = scratch / "profile", Counter[str]()
    arguments = [*spy, *settings, *flags, "-o", profile, "--", *command]
    subprocess.run(list(map(str, arguments)), capture_output=True, check=False)
    for line in profile.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if within in stack and "<module> (beam_pipeline" not in stack:
            ours = [frame for frame in stack.split(";") if "beam_pipeline" in frame]
            found[ours[-1]] += int(count)
    return found


def report(work: str, command: Callable[[], Sequence[object]], within: str, scratch: Path) -> None:
    busy = samples(command(), within, scratch)
    holding = samples(command(), within, scratch, "--gil")
    print(f"{work}: {holding.total() / busy.total():.0%} holds the GIL")
    for name, count in busy.most_common(10):
        print(f"{count / busy.total():6.0%} {name}")


def report_encoding(work: str, source: Path, scratch: Path, option: str) -> None:
    convert = tools.shardwright(option, "--workers=1")
    report(
        f"encoding {work}",
        lambda: convert.command(source, scratch / "out"),
        "encoding/encoder.py",
        scratch,
    )


def report_reading(photos: list[Path], scratch: Path) -> None:
    source = corpus.distinct_class_folders(photos, len(photos), scratch / "photos")
    beam_pipeline.convert(source, scratch / "256 px", image_size=256, fit="shorter")
    beam_pipeline.convert(source, scratch / "full size")
    for stored in ("256 px", "full size"):
        for augment in _AUGMENTS:
            command = [sys.executable, "-c", _READ, scratch / stored, augment]
            report(f"{augment} from {stored}", command.copy, "reading/", scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    corpus.add_arguments(parser)
    parser.add_argument("--reading", action="store_true", help="sample batches, not encoding")
    asked = parser.parse_args()
    photos = corpus.photos_in(asked.photos, range(asked.sides[0], asked.sides[1] + 1))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if asked.reading:
            report_reading(photos, scratch)
            return
        works = {
            "photos": (photos, 10_000, 224),
            "thumbnails": (corpus.thumbnails(photos, scratch / "small"), 20_000, 64),
        }
        if asked.camera:
            works["camera photos"] = corpus.photos_in(asked.camera), 200, 224
        for work, (files, count, size) in works.items():
            source = corpus.class_folders(files, count, scratch / work)
            report_encoding(work, source, scratch, f"--image_size={size}")
        if asked.coco:
            source = corpus.coco(asked.coco, 10_000, scratch / "coco")
            report_encoding("COCO with boxes", source, scratch, "--include=boxes")


if __name__ == "__main__":
    main()
