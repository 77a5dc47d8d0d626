"""Start-up time, memory on huge photos, and the time to stop.

python -m benchmarks.limits PHOTOS
"""

import argparse
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks import corpus, tools
from benchmarks.measure import measure

_FIFTY_MEGAPIXELS = (8160, 6144)
_QUICK_IMPORT = """
import os
from beam_pipeline.pipeline import quick_import
quick_import.import_beam_for_local_run()
os._exit(0)
"""


def start_up(photos: list[Path], scratch: Path) -> Iterator[str]:
    source, target = corpus.class_folders(photos, 10, scratch / "ten"), scratch / "records"
    command = [tools.SHARDWRIGHT.python(), "-m", "beam_pipeline"]
    beam_alone = [command[0], "-c", "import apache_beam, os; os._exit(0)"]
    makers = {
        "ten images, whole command": lambda: tools.SHARDWRIGHT.command(source, target),
        "importing all of Beam": lambda: beam_alone,
        "importing the Beam of a local run": lambda: [command[0], "-c", _QUICK_IMPORT],
        "--help": lambda: [*command, "--help"],
        "convert --help": lambda: [*command, "convert", "--help"],
        "inspect": lambda: [*command, "inspect", target],
    }
    rounds = [[measure(make()).seconds for make in makers.values()] for _ in range(7)]
    for name, seconds in zip(makers, zip(*rounds, strict=True), strict=True):
        yield f"{name}: {statistics.median(seconds):.2f} s"


def huge_photos(photos: list[Path], scratch: Path) -> Iterator[str]:
    huge = Image.open(photos[0]).resize(_FIFTY_MEGAPIXELS)
    kinds = {"JPEG": {"quality": 98}, "PNG": {"compress_level": 1}}
    for kind, settings in kinds.items():
        huge.save(path := scratch / kind, kind, **settings)
        source = corpus.class_folders([path], 12, scratch / f"huge {kind}")
        for flags in (["--image_size=224"], []):
            cost = measure(tools.shardwright(*flags).command(source, scratch / "records"))
            yield f"50-megapixel {kind}, {flags[0] if flags else 'own size'}: {cost.peak_mb:.0f} MB"


def interruption(photos: list[Path], scratch: Path) -> Iterator[str]:
    source, delays = corpus.class_folders(photos, 10_000, scratch / "many"), []
    for after in (0.3, 1, 2, 3, 4, 6, 9):
        with subprocess.Popen(
            tools.SHARDWRIGHT.command(source, scratch / "records"),
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as run:
            time.sleep(after)
            sent = time.perf_counter()
            run.send_signal(signal.SIGINT)
        delays.append(time.perf_counter() - sent)
        if run.returncode != 130:
            raise SystemExit(f"Ctrl-C after {after} s gave exit status {run.returncode}.")
    yield f"Ctrl-C, slowest of {len(delays)}: {max(delays):.2f} s"


def main() -> None:
    parts = {part.__name__: part for part in (start_up, huge_photos, interruption)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="any folder of JPEGs; they are repeated")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    asked = parser.parse_args()
    photos = corpus.photos_in(asked.photos)
    tools.CACHE.mkdir(exist_ok=True)
    for name in asked.only:
        with tempfile.TemporaryDirectory(dir=tools.CACHE) as scratch:
            for line in parts[name](photos, Path(scratch)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
