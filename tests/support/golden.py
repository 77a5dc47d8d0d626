"""Conversions whose results are pinned, and what is pinned of them.

`python -m tests.support.golden` rewrites the pins. Only run that with a release installed.
"""

import hashlib
import json
import random
import tempfile
from pathlib import Path

import numpy as np

from tests.support.annotated import coco, json_lines, lay_out, voc_xml
from tests.support.handmade import png
from tests.support.records import pixels, read_list, read_shard, read_stats

PINS = Path(__file__).parents[1] / "dataset/released/golden.json"
CLASSES = {"cat": 14, "dog": 7, "émeu": 3}
NAMES = [f"{name}/{n}.ppm" for name, count in CLASSES.items() for n in range(count)]
_SHARES = "train:0.5,validation:0.3,test:0.2"
_PICTURES = ("image/encoded", "image")
_MASKS = ("image/object/mask", "image/segmentation/class/encoded")


def picture(name):
    """A PPM of 100 x 50 in four colours. No library has a say in its bytes."""
    colours = np.frombuffer(hashlib.sha256(name.encode()).digest()[:12], np.uint8)
    return b"P6 100 50 255\n" + colours.reshape(2, 2, 3).repeat(25, 0).repeat(50, 1).tobytes()


def _pictures(names, prefix=""):
    return {prefix + name: picture(name) for name in names}


def _boxes(name):
    rng = random.Random(name)
    corners = [(int(rng.random() * 70), int(rng.random() * 30)) for _ in range(2)]
    return [(kind, x, y, x + 35, y + 15) for kind, (x, y) in enumerate(corners)]


def _coco():
    outlined = [
        {"image_id": number, "category_id": kind + 1, "bbox": [x, y, right - x, bottom - y]}
        | {"segmentation": [[x, y, right, y, x, bottom]], "keypoints": [x + 1, y + 1, 2]}
        for number, name in enumerate(NAMES[:8], start=1)
        for kind, x, y, right, bottom in _boxes(name)
    ]
    categories = [{"name": name, "keypoints": ["nose"]} for name in ("zebra", "ant")]
    return coco(NAMES[:8], [*outlined, {"caption": "Four colours."}], categories)


def _yolo(name):
    return "".join(f"{k} {(x + 17) / 100} {(y + 7) / 50} 0.3 0.3\n" for k, x, y, *_ in _boxes(name))


_STEMS = [str(number) for number in range(8)]
_FLAT = [f"{stem}.ppm" for stem in _STEMS]
INPUTS = {
    "folders": _pictures(NAMES) | {"dog/bad.jpg": b"bad", "dog/twin.ppm": picture(NAMES[0])},
    "split folders": _pictures(NAMES, "train/") | _pictures(NAMES[::5], "valid/") | {"a.txt": "a"},
    "table": _pictures(NAMES)
    | {
        "rows.csv": "file,labels,patient,age\n"
        + "".join(f"{n},{n[:3]} {'ab'[i % 2]},p{i // 3},{i}.5\n" for i, n in enumerate(NAMES))
    },
    "automl": _pictures(_FLAT)
    | {"rows.csv": "".join(f"TEST,{n},a,0.{n[0]},0.1,,,0.9,0.8,,\n" for n in _FLAT)},
    "vertex": _pictures(_FLAT)
    | {
        "rows.jsonl": json_lines(
            *({"imageGcsUri": n, "classificationAnnotation": {"displayName": n[0]}} for n in _FLAT)
        )
    },
    "coco": _pictures(NAMES[:8]) | {"boxes.json": _coco()},
    "voc": _pictures(_FLAT, "JPEGImages/")
    | {f"Annotations/{stem}.xml": voc_xml(*_boxes(stem)) for stem in _STEMS}
    | {"ImageSets/Main/train.txt": "0\n1\n2\n3\n4\n", "ImageSets/Main/val.txt": "5\n6\n7\n"},
    "yolo": _pictures(_FLAT, "images/train/")
    | {f"labels/train/{stem}.txt": _yolo(stem) for stem in _STEMS}
    | {"data.yaml": "train: images/train\nnames: [zebra, ant]\n"},
    "class masks": _pictures(_FLAT, "images/")
    | {f"masks/{stem}.png": png(np.tri(50, 100, 9 * int(stem)) * 3) for stem in _STEMS},
}
_TABLE = {"input_format": "table", "label_separator": "space"}
CASES = {
    "defaults": ("folders", {}),
    "splits": ("folders", {"splits": _SHARES, "seed": 7, "image_size": "24x16", "num_shards": 2}),
    "folds": ("folders", {"splits": "train:0.8,test:0.2", "folds": 3, "channels": 1}),
    "caps": ("split folders", {"max_per_class": 5, "limit": 9, "duplicates": "drop"}),
    "kaggle": ("split folders", {"layout": "kaggle", "image_size": "8,16", "hosts": 2}),
    "vocabulary": (
        "folders",
        {"class_names": "émeu,owl,dog,cat", "label_offset": 1, "image_size": 20, "fit": "shorter"}
        | {"channels": 4, "interpolation": "nearest", "duplicates": "drop", "index": True},
    ),
    "groups": ("table", _TABLE | {"folds": 2, "group_by": "patient", "keep_columns": "age"}),
    "automl": ("automl", {"image_size": 32, "fit": "stretch", "interpolation": "bilinear"}),
    "vertex": ("vertex", {"image_size": 32, "fit": "longer", "quality": 60}),
    "coco": (
        "coco",
        {"input_format": "coco", "include": "captions,masks,keypoints", "image_size": 40}
        | {"keep_category_ids": True, "splits": _SHARES},
    ),
    "voc": ("voc", {"image_size": 32, "fit": "crop"}),
    "yolo": ("yolo", {"splits": "train:0.75,validation:0.25", "image_format": "png"}),
    "class masks": ("class masks", {"class_masks": "masks", "image_size": 32}),
}


def converted(case, scratch):
    """The exact facts of a conversion, and apart from them the colours of its pictures."""
    from beam_pipeline import convert

    name, options = CASES[case]
    source, out = lay_out(scratch / "in", INPUTS[name]), scratch / "out"
    if "class_masks" in options:
        options = options | {"class_masks": source / options["class_masks"]}
    convert(source, out, **options)
    stats, records, colours = read_stats(out), {}, []
    # Where shards are cut depends on the encoder's version, so they are joined.
    for shard in stats["shards"]:
        for record in read_shard(out / shard["path"]):
            records.setdefault(f"{shard['split']} {shard['size']}", []).append(_line(record))
            colours += _quarters(pixels(record, next(k for k in _PICTURES if k in record)))
    kept = "counts classes splits object_ids features rejects drops repairs ignored warnings"
    facts = {key: stats[key] for key in kept.split()}
    for split in facts["splits"].values():  # Later releases may add fields.
        for key in split.keys() - {"count", "class_counts", "unlabelled", "object_counts"}:
            del split[key]
    rejects = [row["id"] for row in read_list(out, "rejected")]
    return facts | {"rejected": rejects, "records": records}, colours


def _line(record):
    """The id, the source id, and a digest of every value but the picture."""
    values = {key: each for key, each in record.items() if key not in _PICTURES}
    for key in values.keys() & set(_MASKS):
        values[key] = [pixels({key: [mask]}, key).tolist() for mask in values[key]]
    [name] = record.get("image/filename") or record["id"]
    [number] = record.get("image/source_id", [b"-"])
    digest = hashlib.sha256(repr(sorted(values.items())).encode()).hexdigest()[:12]
    return f"{name.decode()} {number.decode()} {digest}"


def _quarters(image):
    halves = np.array_split(image, 2)
    return [round(part.mean()) for half in halves for part in np.array_split(half, 2, axis=1)]


if __name__ == "__main__":
    pins = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            facts, colours = converted(case, Path(scratch))
        pins[case] = {"facts": facts, "colours": bytes(colours).hex()}
    PINS.write_text(json.dumps(pins, indent=1, ensure_ascii=False) + "\n")
