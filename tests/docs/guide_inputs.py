"""Draws the inputs that the guides name, each in the current folder and under that name."""

import tempfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageOps

from beam_pipeline import convert, open_dataset
from tests.support import annotated
from tests.support.annotated import lay_out
from tests.support.containers import files_of, pack, packed, write_parquet
from tests.support.images import encoded, photo, write

SIZE = (320, 240)
PETS = {"cats": 36, "dogs": 24}
# The function that draws each input, by the input's name.
INPUTS = {}


def draws(name):
    def register(function):
        INPUTS[name] = function
        return function

    return register


def draw_missing(paths):
    """Draws each known input that one of the paths starts with, unless it exists."""
    for path in paths:
        name = path.partition("/")[0]
        if name in INPUTS and not Path(name).exists():
            INPUTS[name](Path(name))


def jpeg(name):
    """A photo that is the same for the same name, and unlike that of any other name."""
    seed = list(str(name).encode())
    image = photo(seed, SIZE)
    # Without some crisp edges, `audit` would report every photo as blurry.
    for ends in np.random.default_rng(seed).integers(0, SIZE * 2, (8, 4)).tolist():
        ImageDraw.Draw(image).line(ends, "black", width=3)
    return encoded(image)


def numbered(counts, first=0):
    """The paths of some JPEGs. `counts` has their number in each folder."""
    return [
        f"{folder}/{number:03d}.jpg".lstrip("/")
        for folder, count in counts.items()
        for number in range(first, first + count)
    ]


def jpegs(root, names):
    return {name: jpeg(root / name) for name in names}


def draw(root, names):
    lay_out(root, jpegs(root, names))


def lines(*rows):
    return "".join(f"{row}\n" for row in rows)


def upload_photos(bucket):
    for name, data in jpegs(Path("photos"), numbered(PETS)).items():
        bucket.put(f"photos/{name}", data)


def tiny_backbone():
    """The path of a model that only halves its input five times."""
    import keras

    if not Path("tiny.keras").exists():
        maps = images = keras.Input((None, None, 3))
        for _ in range(5):
            maps = keras.layers.Conv2D(4, 2, 2)(maps)
        keras.Model(images, maps).save("tiny.keras")
    return "tiny.keras"


# Folders of images.


@draws("photos")
def _photos(root):
    draw(root, numbered(PETS))


@draws("new_photos")
def _new_photos(root):
    draw(root, numbered({"cats": 6, "dogs": 4}, first=100))


@draws("week2")
def _week2(root):
    draw(root, numbered({"cats": 5, "rabbits": 10}))


@draws("dogs-vs-cats")
def _classes_in_names(root):
    draw(root, [f"train/{pet}.{number}.jpg" for pet in ("cat", "dog") for number in range(10)])


@draws("scraped")
def _scraped(root):
    """With two bad files, one that is no image, and three copies."""
    draw(root, numbered(PETS))
    write(root / "cats/cut.jpg", jpeg("cut")[:3000])
    write(root / "dogs/404.jpg", b"<html>Not found</html>")
    write(root / "notes.txt", b"Scraped in May.")
    for number in range(3):
        with Image.open(root / f"cats/{number:03d}.jpg") as image:
            write(root / f"cats/mirrored{number}.jpg", encoded(ImageOps.mirror(image)))


@draws("pets")
def _similar_classes(root):
    draw(root, numbered({"Cat": 8, "cat": 2, "dog": 8}))


@draws("repo")
def _repository(root):
    counts = {f"dataset/{name}": 4 for name in ("kettle", "ladle", "sieve")}
    draw(root, [*numbered(counts), "docs/banner.jpg"])


@draws("traps")
def _camera_traps(root):
    counts = {f"cam{camera}/{animal}": 3 for camera in range(10) for animal in ("deer", "fox")}
    draw(root, numbered(counts))


def twelve_bits(seed):
    return np.asarray(photo(seed, SIZE)).astype(np.uint16) * 16


@draws("scans")
def _scans(root):
    for seed, name in enumerate(numbered({"healthy": 6, "fractured": 6})):
        image = Image.fromarray(twelve_bits(seed)[..., 0])
        write((root / name).with_suffix(".png"), encoded(image, "PNG"))


@draws("sentinel")
def _satellite_images(root):
    for seed in range(6):
        bands = np.dstack([twelve_bits(seed), twelve_bits(seed + 100)])
        path = write(root / f"{('forest', 'river')[seed % 2]}/{seed}.tif", b"")
        tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")


# Annotated images.


@draws("coco")
def _coco(root):
    for split, count in {"train": 16, "val": 8}.items():
        names = numbered({"": count}, first=0 if split == "train" else 100)
        draw(root / f"{split}2017", names)
        shape = {"bbox": [40, 30, 160, 120], "segmentation": [[40, 30, 200, 30, 200, 150]]}
        numbers = range(1, count + 1)
        boxes = [shape | {"id": n, "image_id": n, "category_id": 1 + n % 2} for n in numbers]
        captions = [{"id": n, "image_id": n, "caption": "A pet."} for n in numbers]
        instances = annotated.coco(names, boxes, ("cat", "dog"), SIZE)
        files = {
            f"instances_{split}2017.json": instances,
            f"captions_{split}2017.json": {"images": instances["images"], "annotations": captions},
        }
        lay_out(root / "annotations", files)


YOLO_IMAGES = numbered({"train": 12}) + numbered({"val": 4}, first=100)


def draw_yolo(root, labelled):
    draw(root / "images", YOLO_IMAGES)
    for number, name in enumerate(labelled):
        lay_out(root / "labels", {name.replace(".jpg", ".txt"): f"{number % 2} 0.5 0.5 0.4 0.3\n"})
    lay_out(
        root, {"data.yaml": lines("train: images/train", "val: images/val", "names: [cat, dog]")}
    )


@draws("yolo")
def _yolo(root):
    draw_yolo(root, YOLO_IMAGES)


@draws("half_copied")
def _yolo_without_most_labels(root):
    draw_yolo(root, YOLO_IMAGES[9:])


@draws("yolo_masks")
def _class_masks(root):
    for number, name in enumerate(YOLO_IMAGES):
        mask = Image.new("L", SIZE)
        mask.paste(1 + number % 2, (96, 84, 224, 156))
        write((root / name).with_suffix(".png"), encoded(mask, "PNG"))


@draws("visdrone")
def _visdrone(root):
    for number in range(8):
        draw(root, [f"images/{number}.jpg"])
        boxes = lines(f"{200 + number},150,40,30,1,4,0,0", f"20,{90 + number},15,35,1,1,0,1")
        lay_out(root, {f"annotations/{number}.txt": boxes})


@draws("boxes.csv")
def _table_of_boxes(path):
    draw_missing(["photos"])
    rows = [f"photos/{name},{name[:3]},40,30,200,150" for name in numbered(PETS)]
    path.write_text(lines("filename,class,xmin,ymin,xmax,ymax", *rows))


@draws("labels.csv")
def _table_of_labels(path):
    breeds = {"cats": ("siamese", "persian"), "dogs": ("beagle", "pug")}
    rows = [f"{name},{breeds[name[:4]][n % 2]},{n % 10}" for n, name in enumerate(numbered(PETS))]
    path.write_text(lines("file,breed,score", *rows))


FACES = numbered({"": 30})
AGES = [f"{name},{20 + number}" for number, name in enumerate(FACES)]


@draws("faces")
def _faces(root):
    draw(root, FACES)
    lay_out(root, {"ages.csv": lines("file,age", *AGES)})


@draws("ages.csv")
def _ages(path):
    draw_missing(["faces"])
    path.write_text(lines("file,age", *(f"faces/{row}" for row in AGES)))


@draws("celeba")
def _celeba(root):
    names = numbered({"": 12})
    draw(root / "img_align_celeba", names)
    splits = [f"{name} {max(0, number % 4 - 1)}" for number, name in enumerate(names)]
    signs = [f"{name} {(-1) ** (n // 4)} {(-1) ** (n // 8)}" for n, name in enumerate(names)]
    files = {
        "list_eval_partition.txt": lines(*splits),
        "list_attr_celeba.txt": lines(len(names), "Eyeglasses Smiling", *signs),
    }
    lay_out(root, files)


XRAYS = numbered({"healthy": 30}) + numbered({"fractured": 30}, first=30)


@draws("xrays")
def _xrays(root):
    draw(root, XRAYS)


@draws("patients.csv")
def _patients(path):
    rows = [f"{name},p{number // 3:02d}" for number, name in enumerate(XRAYS)]
    path.write_text(lines("file,patient", *rows))


# Archives and records.


@draws("photos.zip")
@draws("more.zip")
def _zip(path):
    pack(path, jpegs(path, numbered(PETS)))


@draws("coco-zips")
def _folder_of_zips(root):
    with tempfile.TemporaryDirectory() as folder:
        _coco(Path(folder))
        files = files_of(folder)
    for part in ("train2017", "val2017", "annotations"):
        members = {name: data for name, data in files.items() if name.startswith(part)}
        pack(root / f"{part}.zip", members)


@draws("ILSVRC2012_img_train.tar")
def _tar_of_tars(path):
    classes = ("n01440764", "n01443537")
    inner = {name: jpegs(path, [f"{name}_{n}.JPEG" for n in range(4)]) for name in classes}
    pack(path, {f"{name}.tar": packed(files, "tar") for name, files in inner.items()})


@draws("stereo")
def _webdataset(root):
    members = {}
    for number in range(8):
        members |= jpegs(root, [f"{number:03d}.left.jpg", f"{number:03d}.right.jpg"])
        members[f"{number:03d}.coarse.cls"] = b"%d" % (number % 2)
        members[f"{number:03d}.fine.cls"] = b"%d" % (number % 4)
    pack(root / "00000.tar", members)


@draws("food")
def _parquet(root):
    for split, count in {"train": 16, "validation": 4}.items():
        rows = []
        for number in range(count):
            image = {"bytes": jpeg(f"{split}{number}"), "path": f"{split}{number}.jpg"}
            rows.append({"image": image, "label": ("pizza", "ramen")[number % 2]})
        write_parquet(root / f"data/{split}-00000-of-00001.parquet", rows)


# Data sets, and what belongs to them.


@draws("records")
def _records(root):
    draw_missing(["photos"])
    rows = [f"{name},{number * 7 % 101 / 10}" for number, name in enumerate(numbered(PETS))]
    table = write("photo_scores.csv", lines("file,score", *rows).encode())
    splits = "train:0.8,validation:0.2"
    convert("photos", root, image_size=64, splits=splits, table=str(table), keep_columns="score")


@draws("boxes")
def _boxes(root):
    draw_missing(["coco"])
    convert("coco", root, image_size=64, include="boxes,masks,captions")


@draws("scores.csv")
def _scores(path):
    draw_missing(["records"])
    ids = [name for split in ("train", "validation") for name in open_dataset("records", split).ids]
    rows = [f"{name},{number * 7 % 101 / 10}" for number, name in enumerate(sorted(ids))]
    path.write_text(lines("id,aesthetic", *rows))
