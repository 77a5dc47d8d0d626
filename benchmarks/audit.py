"""What `audit` finds among real photos with planted faults, and what a million rows cost it.

    python -m benchmarks.audit PHOTOS --work FOLDER [--rows 1000000]

PHOTOS has class folders. FOLDER/planted stays, for other tools to be run on.
"""

import argparse
import base64
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from pyarrow import parquet

import beam_pipeline
from beam_pipeline.dataset import manifest
from benchmarks.measure import measure

_ROWS_PER_FILE = 50_000
_FAULTS = {
    "recompressed": lambda image: image,
    "halved": lambda image: image.reduce(2),
    "enlarged": lambda image: image.resize((image.width * 3 // 2, image.height * 3 // 2)),
    "squashed": lambda image: image.resize((224, 224)),
    "cropped": lambda image: image.crop((image.width // 10, 0, image.width, image.height)),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "blurry": lambda image: image.filter(ImageFilter.GaussianBlur(5)),
    "dark": lambda image: image.point(lambda level: level // 8),
    "blank": lambda image: Image.new("RGB", image.size, image.getpixel((0, 0))),
}
_COPIES = {"duplicate", "near_duplicate", "leak"}


def planted(photos: Path, work: Path) -> None:
    shutil.copytree(photos, source := work / "planted", dirs_exist_ok=True)
    made: Counter[str] = Counter()
    for number, path in enumerate(sorted(photos.rglob("*.jpg"))):
        fault = list(_FAULTS)[number % len(_FAULTS)]
        copy = (source / path.relative_to(photos)).with_suffix(f".{fault}.jpg")
        _FAULTS[fault](Image.open(path).convert("RGB")).save(copy, quality=30 + number % 7 * 10)
        made[fault] += 1
    beam_pipeline.convert(source, work / "records", image_size=224, overwrite=True)
    suspects = beam_pipeline.audit(work / "records").suspects
    twinned = {name for each in suspects if each.issue in _COPIES for name in (each.id, each.other)}
    for fault, count in made.items():
        is_junk = fault in ("blurry", "dark", "blank")
        names = {each.id for each in suspects if each.issue == fault} if is_junk else twinned
        print(f"{fault}: {sum(name.endswith(f'.{fault}.jpg') for name in names)} of {count}")


def many_rows(work: Path, rows: int) -> None:
    """A tenth of them are within a few bits of one hash."""
    rng, stats = np.random.default_rng(0), json.loads((work / "records/stats.json").read_text())
    (work / "many/manifest").mkdir(parents=True, exist_ok=True)
    crowd = rng.integers(0, 2, 256, np.uint8), base64.b64encode(rng.bytes(192)).decode()

    def row(number: int) -> dict:
        bits, colours = rng.integers(0, 2, 256, np.uint8), base64.b64encode(rng.bytes(192)).decode()
        if number % 10 == 0:
            bits, colours = crowd[0] ^ (rng.random(256) < 0.02), crowd[1]
        metrics = {"phash": np.packbits(bits).tobytes().hex(), "colours": colours, "sharpness": 0.5}
        source = {"source_width": 640, "source_height": 480, "sha256": rng.bytes(32).hex()}
        known = {"id": f"photos/{number:09d}.jpg", "status": manifest.WRITTEN, "split": "train"}
        return known | {"labels": ["a"], "darkest": 0, "lightest": 255} | metrics | source

    stats["manifest"] = []
    for start in range(0, rows, _ROWS_PER_FILE):
        table = manifest.from_dicts(list(map(row, range(start, start + _ROWS_PER_FILE))))
        stats["manifest"].append(name := f"manifest/train-{start}.parquet")
        parquet.write_table(table.select(manifest.SCHEMA.names), work / "many" / name)
    stats["counts"]["written"] = rows
    (work / "many/stats.json").write_text(json.dumps(stats))
    command = [sys.executable, "-m", "beam_pipeline", "audit", work / "many"]
    print(f"{rows:,} rows:", measure([*command, f"--output={work}/many.csv"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=1_000_000, help="a multiple of 50,000")
    arguments = parser.parse_args()
    planted(arguments.photos, arguments.work)
    many_rows(arguments.work, arguments.rows)


if __name__ == "__main__":
    main()
