"""Large inputs made of hard links to a few real photos."""

import argparse
import functools
import json
import os
import random
import shutil
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, help="any folder of JPEGs; they are repeated")
    parser.add_argument("--sides", type=int, nargs=2, default=(1, 10**5), help="longer side, px")
    parser.add_argument("--camera", type=Path, help="a folder of full-size camera JPEGs")
    parser.add_argument("--coco", type=Path, help="a COCO folder with train2017")


def photos_in(folder: Path, longer_side: range = range(1, 10**6)) -> list[Path]:
    """The upright colour JPEGs: not every peer handles anything else."""
    found = []
    for path in sorted(folder.rglob("*.[jJ][pP]*[gG]")):
        try:
            with Image.open(path) as image:
                plain = image.mode == "RGB" and image.getexif().get(0x0112, 1) == 1
                if plain and image.format in ("JPEG", "MPO") and max(image.size) in longer_side:
                    image.draft(None, (1, 1))
                    image.load()
                    found.append(path)
        except OSError:
            continue
    if not found:
        raise SystemExit(f"{folder} has no JPEG whose longer side is in {longer_side}.")
    return found


def thumbnails(photos: list[Path], folder: Path) -> list[Path]:
    folder.mkdir()
    small = [folder / f"{number}.jpg" for number in range(len(photos))]
    for photo, path in zip(photos, small, strict=True):
        Image.open(photo).resize((96, 72)).save(path)
    return small


def link_all(sources: list[Path], targets: list[Path]) -> None:
    """Repeats the sources. Each is copied once, so that the originals stay untouched."""
    for number, target in enumerate(targets):
        target.parent.mkdir(parents=True, exist_ok=True)
        if number < len(sources):
            shutil.copyfile(sources[number], target)
        else:
            os.link(targets[number % len(sources)], target)


def class_folders(photos: list[Path], count: int, folder: Path) -> Path:
    link_all(photos, [folder / f"class{n % _CLASSES}" / f"{n:06d}.jpg" for n in range(count)])
    return folder


def distinct_class_folders(photos: list[Path], count: int, folder: Path) -> Path:
    """Copies that differ by a JPEG comment, so that none is a duplicate."""
    sources = [photo.read_bytes() for photo in photos]
    for number in range(_CLASSES):
        (folder / f"class{number}").mkdir(parents=True)
    for number in range(count):
        data, comment = sources[number % len(sources)], b"\xff\xfe\x00\x0a%08d" % number
        path = folder / f"class{number % _CLASSES}" / f"{number:07d}.jpg"
        path.write_bytes(data[:2] + comment + data[2:])
    return folder


@functools.cache
def _opened(path: Path, longest_side: int) -> Image.Image:
    image = Image.open(path).convert("RGB")
    image.thumbnail((longest_side, longest_side))
    return image


def _draw_blends(
    numbers: range, photos: list[Path], folder: Path, size: tuple[int, int], copies: str
) -> None:
    for number in numbers:
        origin = number
        if copies == "one scene" and number % 10 == 0:
            origin = 0
        is_mirrored = copies == "mirrored" and number % 50 == 10
        if is_mirrored:
            origin = number - 10
        rng = np.random.default_rng(origin)
        crops = []
        for index in rng.integers(len(photos), size=2):
            image = _opened(photos[index], 2 * size[0])
            margins = rng.uniform(0, 0.25, 4) * np.tile(image.size, 2)
            box = (*margins[:2], *(image.size - margins[2:]))
            crops.append(image.resize(size, Image.Resampling.BILINEAR, box))
        image = Image.blend(*crops, 0.5)
        if is_mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        path = folder / f"class{number % _CLASSES}" / f"{number:07d}.jpg"
        image.save(path, quality=75 + number % 23, comment=str(number))


def blends(
    photos: list[Path], count: int, folder: Path, size: tuple[int, int], copies: str = "none"
) -> Path:
    """Each image blends two random crops, so that it is like no other unless it is meant to be.

    With `copies="mirrored"`, one in fifty is a mirrored copy. With "one scene", a tenth are alike.
    """
    for number in range(_CLASSES):
        (folder / f"class{number}").mkdir(parents=True)
    draw = functools.partial(_draw_blends, photos=photos, folder=folder, size=size, copies=copies)
    with ProcessPoolExecutor() as pool:
        list(pool.map(draw, [range(start, count, 16) for start in range(16)]))
    return folder


def change(folder: Path, rng: random.Random, only_additions: bool) -> None:
    """Of 1% of the files, a quarter each is added, deleted, edited and moved to another class."""
    files, classes = sorted(folder.glob("*/*.jpg")), sorted(folder.iterdir())
    for number, path in enumerate(rng.sample(files, len(files) // 100)):
        data, name = path.read_bytes(), f"{rng.getrandbits(64):x}.jpg"
        other = data[:2] + b"\xff\xfe\x00\x0a" + rng.randbytes(8) + data[2:]
        if only_additions or number % 4 == 0:
            path.with_name(name).write_bytes(other)
        elif number % 4 == 1:
            path.unlink()
        elif number % 4 == 2:
            path.write_bytes(other)
        else:
            path.rename(rng.choice([each for each in classes if each != path.parent]) / name)


def coco(original: Path, count: int, folder: Path) -> Path:
    """Repeats the images of a COCO folder's train2017, each with its objects."""
    data = json.loads((original / "annotations/instances_train2017.json").read_bytes())
    objects = defaultdict(list)
    for item in data["annotations"]:
        objects[item["image_id"]].append(item)
    sources, images, annotations = data["images"][:count], [], []
    for number in range(1, count + 1):
        image = sources[(number - 1) % len(sources)]
        images.append(image | {"id": number, "file_name": f"{number:012d}.jpg"})
        for item in objects[image["id"]]:
            annotations.append(item | {"id": len(annotations), "image_id": number})
    link_all(
        [original / "train2017" / image["file_name"] for image in sources],
        [folder / "train2017" / image["file_name"] for image in images],
    )
    (folder / "annotations").mkdir()
    text = json.dumps(data | {"images": images, "annotations": annotations})
    (folder / "annotations/instances_train2017.json").write_text(text)
    return folder
