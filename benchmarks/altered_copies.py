"""What embeddings find among real photos with planted copies, and how many false pairs they give.

    python -m benchmarks.altered_copies PHOTOS [PHOTOS ...] --work FOLDER

Each folder is audited as it is, without its labels. Every second photo then gets one altered copy,
and the set is audited again and updated with `--duplicates drop_near`. Pairs that the hashes find
among the untouched photos are true copies, and count neither way.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance
from pyarrow import parquet

import beam_pipeline

_BACKBONE = "hf://timm/resnet18.a1_in1k"
Pairs = set[frozenset[str]]


def _crop(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    width, height = rng.uniform(0.8, 0.95, 2)
    left, top = rng.uniform(0, 1 - width), rng.uniform(0, 1 - height)
    box = np.array([left, top, left + width, top + height]) * (image.size * 2)
    return image.crop(tuple(box.astype(int)))


def _tilt(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.rotate(rng.uniform(2, 8) * rng.choice([-1, 1]), Image.Resampling.BICUBIC)


def _tone(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    for change in (ImageEnhance.Color, ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = change(image).enhance(rng.uniform(0.7, 1.3))
    pixels = np.asarray(image) * rng.uniform(0.85, 1.15, 3)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _hue(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    pixels = np.array(image.convert("HSV"))
    pixels[..., 0] += np.uint8(rng.integers(10, 40))
    return Image.frombytes("HSV", image.size, pixels.tobytes()).convert("RGB")


def _mix(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return _tone(_crop(_tilt(image, rng), rng), rng)


_CHANGES = {"crop": _crop, "tilt": _tilt, "tone": _tone, "hue": _hue, "mix": _mix}


def _embed(records: Path) -> None:
    beam_pipeline.attach(records, backbone=_BACKBONE)


def _audited_pairs(records: Path) -> Pairs:
    suspects = beam_pipeline.audit(records).suspects
    return {frozenset((s.id, s.other)) for s in suspects if s.issue.endswith("duplicate")}


def _dropped_pairs(records: Path, output: Path) -> Pairs:
    beam_pipeline.update(records, output, duplicates="drop_near")
    rows = parquet.read_table(output / "manifest", columns=["id", "detail"]).to_pylist()
    return {frozenset((row["id"], row["detail"].split()[-1])) for row in rows if row["detail"]}


def _print_score(method: str, pairs: Pairs, true_pairs: Pairs, planted: list[str]) -> None:
    """A planted copy is found if it is paired with any version of its own photo."""
    photo_of = {min(pair).split(".")[0]: max(pair).split(".")[0] for pair in true_pairs}
    found: set[str] = set()
    false = set()
    for pair in pairs:
        photos = frozenset(photo_of.get(name.split(".")[0], name.split(".")[0]) for name in pair)
        if len(photos) == 1:
            found |= pair
        else:
            false.add(photos)
    score = f"{len(found & set(planted))} of {len(planted)} copies, " if planted else ""
    examples = sorted(map(sorted, false))[:3]
    print(f"  {method}: {score}{len(false)} false pairs {examples or ''}", flush=True)


def run(photos: Path, work: Path, rng: np.random.Generator) -> None:
    shutil.rmtree(work, ignore_errors=True)
    source = work / "photos"
    records = work / "records"
    source.mkdir(parents=True)
    paths = []
    for path in sorted(path for path in photos.rglob("*") if path.suffix in (".jpg", ".png")):
        name = f"{path.parent.name}_{path.stem.replace('.', '_')}{path.suffix}"
        paths.append(shutil.copy(path, source / name))
    beam_pipeline.convert(source, records, image_size=224)
    true_pairs = _audited_pairs(records)

    def compare(stage: str, planted: list[str]) -> None:
        print(f"{photos.name}, {len(paths)} photos, {stage}:")
        _embed(records)
        _print_score("audit", _audited_pairs(records), true_pairs, planted)
        dropped = _dropped_pairs(records, work / f"dropped {stage}")
        _print_score("drop_near", dropped, true_pairs, planted)

    compare("untouched", [])
    planted = []
    for number, path in enumerate(paths[::2]):
        kind = list(_CHANGES)[number % len(_CHANGES)]
        copy = _CHANGES[kind](Image.open(path).convert("RGB"), rng)
        planted.append(f"{path.stem}.{kind}.jpg")
        copy.save(source / planted[-1], quality=int(rng.integers(60, 95)))
    beam_pipeline.update(records)
    compare("planted", planted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    for photos in arguments.photos:
        run(photos, arguments.work / photos.name, rng)


if __name__ == "__main__":
    main()
