"""Folders that a release wrote, and how they were made.

`python -m tests.support.released` makes those that are missing. Only run that with the release
installed. The folders called `1` alone are older than this script.
"""

import os
import shutil
import tempfile
from pathlib import Path

from PIL import ImageFilter

from tests.support import golden
from tests.support.annotated import lay_out
from tests.support.fake_gcs import FakeGcs
from tests.support.images import encoded, triangle
from tests.support.places import InBucket

DATA_SETS = Path(__file__).parents[1] / "dataset/released"
MODELS = Path(__file__).parents[1] / "training/released"
BACKBONE = ["--backbone", "backbone.keras", "--pixel_range", "0..1"]
_FOUR = {name: golden.picture(name) for name in golden.NAMES[12:16]}
# The input and the flags of each.
CONVERSIONS = {
    "1-kaggle": (_FOUR, "--layout kaggle --image_size 8 --splits train:0.5,validation:0.5"),
    "1-sizes": (_FOUR | {"cat/bad.jpg": b"bad"}, "--image_size 8,16x8 --index --max_rejected 1"),
    "1-masks": (golden.INPUTS["coco"], "--input_format coco --include masks --image_size 32"),
    "2": (_FOUR, "--container parquet --image_size 8"),
    "2-array_record": (_FOUR, "--container array_record --image_size 8"),
    "2-webdataset": (_FOUR, "--container webdataset --image_size 8"),
    "3": (_FOUR, "--image_size 8"),
}
IN_TFRECORDS = [name for name in CONVERSIONS if name.startswith("1")]
_TWELVE = {name: golden.picture(name) for name in golden.NAMES[6:18]}
_DELIVERY = {"images/émeu/0.ppm": golden.picture("émeu/0.ppm"), "images/cat/6.ppm": None}
_CONVERT = "convert gs://bucket/images gs://bucket/out"
_SPLIT = f"{_CONVERT} --image_size 8 --splits train:0.5,validation:0.5"
_ALL_OF_COCO = f"{_CONVERT} --input_format coco --include captions,masks,keypoints --image_size 32"
ATTACHED_TABLE = "".join(
    f'{{"id": "{name}", "score": {n}.5, "note": "é{n}", "grid": [[{n}], [1]]}}\n'
    for n, name in enumerate(list(_FOUR)[:3])
)


def _under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


# Data sets with a manifest. A step is a command, or files to put in the bucket (None deletes one).
HISTORIES = {
    "1-manifest": [_under("images", _TWELVE), _SPLIT],
    "1-updated": [_under("images", _TWELVE), _SPLIT, _DELIVERY, "update gs://bucket/out"],
    "1-appended": [
        _under("images", _TWELVE),
        f"{_SPLIT} --num_shards 2",
        _DELIVERY,
        "update gs://bucket/out --append",
    ],
    "1-cleaned": [
        _under("images", golden.INPUTS["folders"]) | {"out.txt": "cat/1.ppm\n"},
        f"{_SPLIT} --duplicates drop --exclude gs://bucket/out.txt --drop_classes émeu "
        "--rename_classes dog=wolf --max_per_class 5 --max_rejected 1",
    ],
    "1-grouped": [
        _under("images", golden.INPUTS["table"]),
        f"{_CONVERT} --image_size 8 --input_format table --label_separator space --folds 2 "
        "--group_by patient --keep_columns age",
    ],
    "1-merged": [
        _under("images", _TWELVE) | {"more/émeu/0.ppm": golden.picture("émeu/0.ppm")},
        "convert --input gs://bucket/images --input gs://bucket/more --output gs://bucket/out "
        "--image_size 8",
    ],
    # This is the data set of which the next one is a copy.
    "1-original": [_under("images", _TWELVE), f"{_CONVERT} --image_size 8"],
    "1-copied": [
        _under("images", _TWELVE),
        "convert gs://bucket/images gs://bucket/first --image_size 8",
        "convert gs://bucket/first gs://bucket/out",
    ],
    "1-class_masks": [
        _under("images", golden.INPUTS["class masks"]),
        f"{_CONVERT} --class_masks gs://bucket/images/masks --image_size 32",
    ],
    # The sharpness of both was measured as blurry.
    "1-drawings": [
        {
            "images/sharp.jpg": encoded(triangle(0)),
            "images/soft.jpg": encoded(triangle(60).filter(ImageFilter.GaussianBlur(6))),
        },
        f"{_CONVERT} --image_size 128",
    ],
    "2-appended": [
        _under("images", _TWELVE),
        f"{_SPLIT} --num_shards 2 --container webdataset",
        _DELIVERY,
        "update gs://bucket/out --append",
    ],
    "2-objects": [_under("images", golden.INPUTS["coco"]), f"{_ALL_OF_COCO} --container parquet"],
    "2-captions": [
        _under("images", golden.INPUTS["coco"]),
        f"{_ALL_OF_COCO} --container webdataset",
    ],
    "3-remembering": [
        _under("images", _TWELVE) | {"out.txt": "cat/7.ppm\n"},
        f"{_SPLIT} --exclude gs://bucket/out.txt --rename_classes dog=wolf",
        _DELIVERY,
        "update gs://bucket/out",
    ],
    "3-attached": [
        _under("images", _FOUR) | {"table.jsonl": ATTACHED_TABLE},
        f"{_CONVERT} --image_size 8",
        "attach gs://bucket/out --table gs://bucket/table.jsonl",
        "update gs://bucket/out",
    ],
    "3-columns": [
        _under("images", golden.INPUTS["table"]),
        f"{_CONVERT} --image_size 8 --input_format table --label_separator space "
        "--keep_columns age,patient",
    ],
}
ONE_DEVICE = ["--cpu_devices", "1", "--batch_size", "2"]
# The data set and the flags of each. They are trained for one epoch.
TRAININGS = {
    "1-vae": ("1", "vae --latent_size 2"),
    "1-detector": (
        "1-masks",
        "detector --backbone preset --weights none --pixel_range 0..1 --steps_per_epoch 40 "
        "--learning_rate 0.03 --warmup_epochs 0",
    ),
    "2-detector": (
        "1-masks",
        "detector --backbone preset --pixel_range 0..1 --steps_per_epoch 40 "
        "--learning_rate 0.02 --warmup_epochs 0 --pyramid_width 8",
    ),
    "2-folds": ("1-grouped", f"classifier {' '.join(BACKBONE)} --fold all"),
    "2-features": ("1-features", "classifier"),
}


def conversion(name, bucket):
    """Fills a new fake bucket, whose versions are then the same each time. Gives the command."""
    files, flags = CONVERSIONS[name]
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(filter(Path.is_file, lay_out(scratch, files).rglob("*"))):
            bucket.put(f"images/{path.relative_to(scratch)}", path.read_bytes())
    return ["convert", "--input=gs://bucket/images", "--output=gs://bucket/out", *flags.split()]


def relive(name, server):
    """Takes every step of a history in a new fake bucket. Gives its last command."""
    for step in HISTORIES[name]:
        if isinstance(step, str):
            _run(step.split())
            continue
        for path, data in sorted(step.items()):
            if data is None:
                server.remove("bucket", path)
            else:
                server.put("bucket", path, _as_bytes(data))
    return HISTORIES[name][-1].split()


def _as_bytes(data):
    with tempfile.TemporaryDirectory() as scratch:
        return (lay_out(scratch, {"file": data}) / "file").read_bytes()


def training(name, epochs):
    paths = ["--data", "records", "--model_dir", "model", "--epochs", str(epochs)]
    return ["train", *TRAININGS[name][1].split(), *paths, *ONE_DEVICE]


def prediction(name, output):
    paths = ["--data", "records", "--model_dir", "model", "--output", output]
    if name == "2-folds":
        # Loose photos belong to no fold, so every fold's model answers.
        lay_out("photos", _FOUR)
        paths[:2] = ["--input", "photos"]
    else:
        paths += ["--split", "train"]
    scores = ["--scores"] if TRAININGS[name][1].startswith("classifier") else []
    return ["predict", *paths, *scores, *ONE_DEVICE]


def _run(command):
    from beam_pipeline.cli import main

    assert main(command) == 0


def _convert(name):
    with FakeGcs() as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.url
        _run(conversion(name, bucket := InBucket(server)))
        lay_out(DATA_SETS / name, bucket.files("out"))


def _record_history(name):
    with FakeGcs() as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.url
        bucket = InBucket(server)
        relive(name, server)
        lay_out(DATA_SETS / name, bucket.files("out"))


def _extract_features():
    shutil.copy(MODELS / "1/backbone.keras", ".")
    _run(["features", "--data", str(DATA_SETS / "1"), "--output", "out", *BACKBONE, *ONE_DEVICE])
    shutil.copytree("out", DATA_SETS / "1-features")


def _write_narrow_preset():
    """Its first block must be wide. As zeros, which stay frozen, it packs to little."""
    import keras_hub

    backbone = keras_hub.models.ResNetBackbone(
        [64], [3], [64, 4, 4, 4], [1, 1, 1, 1], [1, 2, 2, 2], "basic_block"
    )
    for variable in backbone.weights:
        if variable.shape[2:] == (64, 64):
            variable.assign(variable * 0)
    backbone.save_to_preset("preset")


def _train(name):
    shutil.copytree(DATA_SETS / TRAININGS[name][0], "records")
    if "detector" in name:
        _write_narrow_preset()
    if name == "2-folds":
        shutil.copy(MODELS / "1/backbone.keras", ".")
    _run(training(name, epochs=1))
    _run(prediction(name, "predictions"))
    shutil.rmtree("records")
    shutil.make_archive(str(MODELS / name), "xztar")


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    jobs = {DATA_SETS / name: (_convert, name) for name in CONVERSIONS}
    jobs |= {DATA_SETS / name: (_record_history, name) for name in HISTORIES}
    jobs[DATA_SETS / "1-features"] = (_extract_features,)
    jobs |= {MODELS / f"{name}.tar.xz": (_train, name) for name in TRAININGS}
    for result, (make, *arguments) in jobs.items():
        if not result.exists():
            os.chdir(tempfile.mkdtemp())
            make(*arguments)
