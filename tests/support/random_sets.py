"""Seeded inputs with awkward names and every kind of annotation, for use as a `--reader`."""

import io
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from beam_pipeline import Box, Sample
from beam_pipeline.sample import DeclaredSize, masks
from beam_pipeline.sample.geometry import Size

READER = f"{__file__}:read"
KINDS = ("labels", "boxes", "masks", "keypoints", "captions", "class_masks")
CLASSES = ["cat", "train", "images", "no", "a/b", "a_b", "7", "piña", "x: y", "unknown", "=1"]
FOLDERS = ["", "", "day 1/", "val/", "images/", "labels/x/", "masks/", "a:b/", ".hidden/"]
NAMES = ["1.jpg", "1.png", "b.JPG", "classes.jpg", "é,;'.jpg", "=x.jpg", " 2.jpg", "data", "a#%20"]
TEXTS = ["=1+1", "'-x", ' a, "b" ', "two\r\nlines", "é", "NA", "007"]
_ORIENTATION_TAG = 0x0112


def write_recipe(folder, seed, kinds):
    """Returns an input from which `read` draws 16 images with these kinds of annotation."""
    folder.mkdir(parents=True)
    (folder / "recipe.json").write_text(json.dumps([seed, list(kinds)]))
    return folder


def read(root):
    seed, kinds = json.loads((Path(root) / "recipe.json").read_text())
    rng = random.Random(seed)
    classes = rng.sample(CLASSES, 3)
    ids = rng.sample(sorted({folder + name for folder in FOLDERS for name in NAMES}), 16)
    for number, image_id in enumerate(ids):
        size = Size(rng.randrange(24, 70), rng.randrange(24, 70))
        orientation = rng.choice([1, 1, 1, 6])
        columns = {"score": rng.random(), "count": rng.randrange(-9, 9), "fold": rng.choice(TEXTS)}
        if number:
            del columns[rng.choice(list(columns))]
        else:
            columns["fold"] = TEXTS[0]
        sample = Sample(image_id, data=_image(rng, size, orientation), columns=columns)
        sample.group = rng.choice([None, f" ={number // 2}"])
        if "labels" in kinds and (number < 3 or rng.random() < 0.9):
            sample.labels = (classes[number % 3],)
        if "captions" in kinds:
            sample.captions = tuple(rng.sample(["A cat", "Ünï, 'x'", "=1"], rng.randrange(3)))
        if "class_masks" in kinds and (number < 3 or rng.random() < 0.9):
            rows = np.arange(size.height)[:, None] // rng.randrange(9, 20)
            sample.class_mask = _encoded(np.repeat(rows.astype(np.uint8), size.width, 1), "PNG")
        if "boxes" in kinds:
            if orientation == 6 and rng.random() < 0.5:
                # The annotations ignore the EXIF orientation.
                size = Size(size.height, size.width)
                sample.declared = DeclaredSize(*size)
            count = rng.randrange(number < 3, 4)
            sample.objects = tuple(_box(rng, size, classes, kinds) for _ in range(count))
        yield sample


def _encoded(pixels, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def _image(rng, size, orientation):
    shape = (size.height, size.width, 3) if orientation == 1 else (size.width, size.height, 3)
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, shape, np.uint8)
    if orientation == 1:
        return _encoded(pixels, rng.choice(["JPEG", "PNG", "BMP"]))
    exif = Image.Exif()
    exif[_ORIENTATION_TAG] = orientation
    return _encoded(pixels, "JPEG", exif=exif)


def _box(rng, size, classes, kinds):
    is_relative = rng.random() < 0.3
    width, height = (1, 1) if is_relative else size
    left = rng.choice([0, -0.02, rng.uniform(0, 0.5)]) * width
    top = rng.uniform(0, 0.5) * height
    right = rng.choice([1, 1.02, rng.uniform(0.6, 1)]) * width
    bottom = rng.uniform(0.6, 1) * height
    mask = ""
    if "masks" in kinds and rng.random() < 0.5:
        mask = masks.from_polygons([[left, top, right, top, left, bottom]])
    elif "masks" in kinds and rng.random() < 0.8:
        specks = np.random.default_rng(rng.getrandbits(32)).random((size.height, size.width)) < 0.1
        counts = coco_mask.encode(np.asfortranarray(specks.astype(np.uint8)))["counts"]
        mask = masks.from_runs(size, counts.decode())
    keypoints = ()
    if "keypoints" in kinds:
        keypoints = (0.55 * width, 0.58 * height, 2, 0, 0, 0, right, top, rng.randrange(3))
    return Box(
        rng.choice(classes),
        (left, top, right, bottom),
        relative=is_relative,
        area=rng.choice([None, rng.uniform(50, 300)]),
        crowd=rng.random() < 0.15,
        difficult=rng.random() < 0.15,
        mask=mask,
        keypoints=keypoints,
    )
