"""What `audit` finds among real photos with planted faults, and what a million rows cost it.

    python -m benchmarks.audit PHOTOS --work FOLDER [--rows 1000000] [--embeddings]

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
import pyarrow as pa
from PIL import Image, ImageFilter
from pyarrow import parquet

import beam_pipeline
from beam_pipeline.dataset import attached, layout, manifest, published
from beam_pipeline.dataset.attached_list import (
    AttachedColumn,
    AttachedList,
    ColumnSource,
    ValueFile,
)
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


def _write_embeddings(folder: Path, rows: int) -> None:
    """They lie around 1,000 topics. Of each hundred rows, the third is a copy of the second."""
    rng = np.random.default_rng(1)
    topics = rng.standard_normal((1000, 512), np.float32)
    (folder / "attached/embedding").mkdir(parents=True)
    files = []
    for start in range(0, rows, _ROWS_PER_FILE):
        numbers = np.arange(start, start + _ROWS_PER_FILE)
        vectors = rng.standard_normal((len(numbers), 512), np.float32)
        vectors += topics[numbers // 4 % 1000]
        vectors[2::100] = vectors[1::100] + 0.4 * rng.standard_normal(vectors[1::100].shape)
        ids = pa.array([f"photos/{number:09d}.jpg" for number in numbers])
        data = attached.to_parquet("embedding", ids, ids, vectors)
        (folder / (path := f"attached/embedding/{start}.parquet")).write_bytes(data)
        files.append(ValueFile(path=path, count=len(ids), bytes=len(data), crc32c="", hash_sum="0"))
    column = AttachedColumn(
        dtype="float32",
        shape=[512],
        source=ColumnSource(kind="table", name="drawn"),
        shards=published.read_stats(str(folder)).shards_digest,
        files=files,
    )
    listed = AttachedList(columns={"embedding": column})
    (folder / layout.ATTACHED_LIST).write_bytes(listed.to_json())


def many_rows(work: Path, rows: int, with_embeddings: bool) -> None:
    """A tenth of them are within a few bits of one hash. All point at the planted set's records."""
    shutil.rmtree(work / "many", ignore_errors=True)
    shutil.copytree(work / "records", work / "many", ignore=shutil.ignore_patterns("manifest"))
    places = parquet.read_table(work / "records/manifest")["records"].to_pylist()
    rng, stats = np.random.default_rng(0), json.loads((work / "records/stats.json").read_text())
    (work / "many/manifest").mkdir(parents=True, exist_ok=True)
    crowd = rng.integers(0, 2, 256, np.uint8), base64.b64encode(rng.bytes(192)).decode()

    def row(number: int) -> dict:
        bits, colours = rng.integers(0, 2, 256, np.uint8), base64.b64encode(rng.bytes(192)).decode()
        if number % 10 == 0:
            bits, colours = crowd[0] ^ (rng.random(256) < 0.02), crowd[1]
        if with_embeddings and number % 100 in (1, 2):
            colours = base64.b64encode(np.random.default_rng(number // 100).bytes(192)).decode()
        metrics = {"phash": np.packbits(bits).tobytes().hex(), "colours": colours, "sharpness": 0.5}
        source = {"source_width": 640, "source_height": 480, "sha256": rng.bytes(32).hex()}
        known = {"id": f"photos/{number:09d}.jpg", "status": manifest.WRITTEN, "split": "train"}
        known |= {"labels": [str(number // 4 % 10)], "records": places[number % len(places)]}
        return known | {"darkest": 0, "lightest": 255} | metrics | source

    stats["manifest"] = []
    for start in range(0, rows, _ROWS_PER_FILE):
        table = manifest.from_dicts(list(map(row, range(start, start + _ROWS_PER_FILE))))
        stats["manifest"].append(name := f"manifest/train-{start}.parquet")
        parquet.write_table(table.select(manifest.SCHEMA.names), work / "many" / name)
    stats["counts"]["written"] = rows
    (work / "many/stats.json").write_text(json.dumps(stats))
    if with_embeddings:
        _write_embeddings(work / "many", rows)
    command = [sys.executable, "-m", "beam_pipeline", "audit", work / "many"]
    print(f"{rows:,} rows:", measure([*command, f"--output={work}/many.csv"]))
    if with_embeddings:
        lines = [line.split(",") for line in (work / "many.csv").read_text().splitlines()]
        found = sum(line[0].endswith("02.jpg") and line[4].endswith("01.jpg") for line in lines)
        print(f"Planted copies that were found: {found:,} of {rows // 100:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=1_000_000, help="a multiple of 50,000")
    parser.add_argument("--embeddings", action="store_true", help="of 512 numbers, for each row")
    arguments = parser.parse_args()
    planted(arguments.photos, arguments.work)
    many_rows(arguments.work, arguments.rows, arguments.embeddings)


if __name__ == "__main__":
    main()
