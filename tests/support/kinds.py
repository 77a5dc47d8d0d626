"""An input and its options for each kind of thing that records hold."""

import numpy as np
from PIL import Image

import beam_pipeline
from tests.support.annotated import box_set, coco, images, lay_out
from tests.support.images import draw_folders, encoded, write


def _people(root):
    made = coco(["a.jpg", "b.jpg"], [])
    made["categories"] = [{"id": 7, "name": "per: son", "keypoints": ["nose", "eye"]}]
    person = {"image_id": made["images"][0]["id"], "category_id": 7, "bbox": [10.3, 5.1, 50, 25]}
    made["annotations"] = [
        person | {"keypoints": [20.7, 9, 2, 0, 0, 0], "iscrowd": 1, "difficult": 1}
    ]
    made["annotations"] += [
        {"image_id": person["image_id"], "caption": text} for text in ("A", "é")
    ]
    return lay_out(root, {"train.json": made} | images("a.jpg", "b.jpg"))


def _folders(root):
    return draw_folders(root, {"train/cat": 5, "train/dog": 4, "val/cat": 2, "test": 1})


def _segmented(root):
    draw_folders(root / "images", {"": 3})
    for n in range(3):
        ids = np.repeat(np.arange(64, dtype=np.uint8)[None] // (20 + n), 48, axis=0)
        write(root / f"masks/{n:03d}.png", encoded(Image.fromarray(ids), "PNG"))
    return root


def _table(root):
    draw_folders(root, {"": 2})
    rows = "image,label,caption,age,code\n000.jpg,a;b,A cat,1.5,007\n001.jpg,b,A dog,2,x\n"
    return write(root / "rows.csv", rows.encode())


SETS = {
    "sizes": (_folders, {"image_size": "24,40x20", "quality": 70, "label_offset": 1, "seed": 3}),
    "kaggle": (_folders, {"image_size": "16,24", "layout": "kaggle", "folds": 2}),
    "sprites": (_folders, {"channels": 4}),
    "polygons": (
        lambda root: box_set(root, "labelme")[0],
        {"image_size": "33,64", "include": "masks"},
    ),
    "class masks": (_segmented, {"image_size": 40}),
    "columns": (_table, {"keep_columns": "age,code", "label_separator": ";"}),
    "keypoints": (
        _people,
        {"image_size": 37, "include": "keypoints,captions", "keep_category_ids": True},
    ),
}


def make(root, kind, output="old", **more):
    """Its input is `root/in`."""
    draw, options = SETS[kind]
    masks = {"class_masks": root / "in/masks"} if kind == "class masks" else {}
    beam_pipeline.convert(draw(root / "in"), root / output, **options | masks | more)
    return root / output
