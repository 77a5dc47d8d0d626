"""`box_format` and `pad_objects=False`, against the coordinates that the input gave."""

import itertools
import json
import os
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert, open_dataset
from beam_pipeline.errors import UsageError
from beam_pipeline.training import load
from tests.support.annotated import lay_out
from tests.support.images import encoded

ROOT = Path(__file__).parents[2]
OBJECT_FIELDS = ["boxes", "box_labels", "is_crowd", "difficult", "area", "masks", "keypoints"]
# Each image is 80 x 40. An object has a class, and the x, y, width and height of its box.
OBJECTS = {
    "two.png": [("red", (0, 0, 8, 6)), ("green", (30, 12, 20, 16))],
    "one.png": [("green", (60, 20, 20, 20))],
    "three.png": [("green", (72, 0, 8, 4)), ("red", (20, 8, 12, 24)), ("green", (40, 10, 16, 8))],
    "none.png": [],
}
COLOURS = {"green": (0, 255, 0), "red": (255, 0, 0)}


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    """Coloured rectangles on black, each with a mask, and a keypoint 2 and 1 pixels inside."""
    root = tmp_path_factory.mktemp("objects")
    files, images, annotations = {}, [], []
    for number, (name, objects) in enumerate(OBJECTS.items()):
        image = Image.new("RGB", (80, 40))
        for label, (x, y, width, height) in objects:
            right, bottom = x + width, y + height
            image.paste(COLOURS[label], (x, y, right, bottom))
            annotation = {
                "id": len(annotations),
                "image_id": number,
                "category_id": 1 + list(COLOURS).index(label),
                "bbox": [x, y, width, height],
                "segmentation": [[x, y, right, y, right, bottom, x, bottom]],
                "keypoints": [x + 2, y + 1, 2],
            }
            annotations.append(annotation)
        files[name] = encoded(image, "PNG")
        images.append({"id": number, "file_name": name, "width": 80, "height": 40})
    categories = [
        {"id": number, "name": name, "keypoints": ["corner"]}
        for number, name in enumerate(COLOURS, 1)
    ]
    files["train.json"] = {"images": images, "annotations": annotations, "categories": categories}
    options = {"include": "boxes,masks,keypoints", "image_size": "80x40", "image_format": "png"}
    convert(lay_out(root / "in", files), root / "out", **options)
    return root / "out"


@pytest.mark.parametrize(
    "box_format, box, point",
    [
        ("xyxy", [60, 20, 80, 40], [62, 21, 2]),
        ("xywh", [60, 20, 20, 20], [62, 21, 2]),
        ("cxcywh", [70, 30, 20, 20], [62, 21, 2]),
        ("yxyx", [20, 60, 40, 80], [21, 62, 2]),
        ("rel_xyxy", [0.75, 0.5, 1, 1], [0.775, 0.525, 2]),
        ("rel_cxcywh", [0.875, 0.75, 0.25, 0.5], [0.775, 0.525, 2]),
        (None, [0.5, 0.75, 1, 1], [0.525, 0.775, 2]),
    ],
)
def test_each_format_with_and_without_padding(boxes, box_format, box, point):
    padded = open_dataset(boxes, box_format=box_format)["one.png"]
    np.testing.assert_allclose(padded["boxes"], [box, [0] * 4, [0] * 4], atol=1e-4)
    np.testing.assert_allclose(padded["keypoints"][:, 0], [point, [0] * 3, [0] * 3], atol=1e-4)
    records = pickle.loads(
        pickle.dumps(open_dataset(boxes, box_format=box_format, pad_objects=False))
    )
    item = records["one.png"]
    for name in OBJECT_FIELDS:
        np.testing.assert_array_equal(item[name], padded[name][:1], strict=True)
        np.testing.assert_array_equal(records["none.png"][name], padded[name][:0], strict=True)


def test_pixels_are_those_of_the_returned_image(boxes):
    options = {"box_format": "xywh", "pad_objects": False}
    for item in open_dataset(boxes, fields=["boxes", "id"], **options):
        expected = [box for _, box in OBJECTS[item["id"]]]
        np.testing.assert_allclose(item["boxes"], np.reshape(expected, (-1, 4)), atol=1e-4)
    # The image is halved, and gets 10 rows of padding above it.
    item = open_dataset(boxes, image_size=40, **options)["one.png"]
    np.testing.assert_allclose(item["boxes"], [[30, 20, 10, 10]], atol=1e-4)
    labels = open_dataset(boxes, fields=["box_labels"], **options)["three.png"]
    assert {name: values.tolist() for name, values in labels.items()} == {"box_labels": [0, 1, 0]}


def test_images_of_their_own_sizes(tmp_path):
    files = {"wide.png": (50, 20), "tall.png": (20, 60)}
    files = {name: encoded(Image.new("RGB", size), "PNG") for name, size in files.items()}
    files["boxes.csv"] = (
        "filename,class,xmin,ymin,xmax,ymax\nwide.png,a,5,2,45,9\ntall.png,a,1,30,9,55"
    )
    convert(lay_out(tmp_path / "in", files), tmp_path / "out")
    records = open_dataset(tmp_path / "out", box_format="xyxy", pad_objects=False)
    found = {item["id"]: item["boxes"].round(3).tolist() for item in records}
    assert found == {"wide.png": [[5, 2, 45, 9]], "tall.png": [[1, 30, 9, 55]]}


@pytest.mark.parametrize("workers", [0, 1])
def test_augmented_boxes_frame_their_colour_and_lost_ones_are_gone(boxes, workers):
    records = open_dataset(boxes, box_format="xyxy", pad_objects=False)
    lost = 0
    with records.batches(20, augment="resized_crop,flip", workers=workers) as batches:
        for batch, row in itertools.product(itertools.islice(batches, 3), range(20)):
            lost += len(OBJECTS[batch["id"][row]]) - len(batch["boxes"][row])
            assert len({len(batch[name][row]) for name in OBJECT_FIELDS}) == 1
            is_unframed = batch["image"][row].max(axis=-1) > 200
            for box, label in zip(batch["boxes"][row], batch["box_labels"][row], strict=True):
                assert (box[2:] > box[:2]).all()
                left, top, right, bottom = box.round().astype(int)
                inside = batch["image"][
                    row, top + 2 : max(0, bottom - 2), left + 3 : max(0, right - 3)
                ]
                assert (np.abs(inside - np.array(COLOURS[records.classes[label]])) < 60).all()
                is_unframed[max(0, top - 1) : bottom + 1, max(0, left - 1) : right + 1] = False
            assert not is_unframed.any()
    assert lost > 10


def test_a_transform_gets_and_gives_unpadded_objects(boxes):
    def wide_only(item):
        is_wide = item["boxes"][:, 2] > 10
        return {"id": item["id"], "boxes": item["boxes"][is_wide], "seen": len(item["boxes"])}

    options = {"box_format": "xywh", "pad_objects": False}
    batch = next(open_dataset(boxes, transform=wide_only, **options).batches(4))
    counts = zip(batch["id"], batch["seen"], map(len, batch["boxes"]), strict=True)
    assert set(counts) == {
        ("two.png", 2, 1),
        ("one.png", 1, 1),
        ("three.png", 3, 2),
        ("none.png", 0, 0),
    }
    renamed = open_dataset(boxes, transform=lambda item: {"labels": item["box_labels"]}, **options)
    with pytest.raises(UsageError, match=r"(?s)'labels' differ.*Only boxes, box_labels"):
        next(renamed.batches(4))


def test_the_padding_rows_of_an_evaluation_have_no_objects(boxes):
    records = open_dataset(boxes, pad_objects=False)
    for host, valid in ((0, [False, False]), (1, [True, False])):
        [batch] = records.batches(2, training=False, host=host, hosts=5)
        assert batch["valid"].tolist() == valid
        assert (batch["boxes"][1].shape, batch["masks"][1].shape) == ((0, 4), (0, 40, 80))


@pytest.mark.parametrize("in_graph", [False, True])
def test_load_takes_the_format(boxes, in_graph):
    options = {"fields": ["id", "boxes", "keypoints"], "training": False, "in_graph": in_graph}
    [batch] = load(boxes, "train", 4, box_format="cxcywh", **options).as_numpy_iterator()
    row = batch["id"].tolist().index(b"one.png")
    np.testing.assert_allclose(batch["boxes"][row, :2], [[70, 30, 20, 20], [0] * 4], atol=1e-4)
    np.testing.assert_allclose(batch["keypoints"][row, 0], [[62, 21, 2]], atol=1e-4)


def test_what_cannot_work_is_refused(boxes):
    with pytest.raises(UsageError, match=r"(?s)'pascal_voc'.*xyxy"):
        open_dataset(boxes, box_format="pascal_voc")
    with pytest.raises(UsageError, match="pad_objects"):
        open_dataset(boxes, pad_objects=False).batches(8).to_jax()


def test_a_feature_set_has_no_pixels(boxes, tmp_path):
    folder = shutil.copytree(boxes, tmp_path / "features")
    stats = json.loads((folder / "stats.json").read_text())
    stats["features"]["image/features"] = stats["features"].pop("image/encoded")
    stats["feature_map"] = {"backbone": "any", "shape": [4], "dtype": "float32"}
    (folder / "stats.json").write_text(json.dumps(stats))
    with pytest.raises(UsageError, match="rel_xyxy"):
        open_dataset(folder, fields=["boxes"], box_format="xyxy")
    records = open_dataset(folder, fields=["boxes"], box_format="rel_xyxy", pad_objects=False)
    assert records["one.png"]["boxes"].tolist() == [[0.75, 0.5, 1, 1]]


@pytest.mark.slow
@pytest.mark.skipif(
    not (ROOT / ".cache/torch/installed").exists(),
    reason="needs PyTorch: run scripts/install_tools.sh",
)
def test_the_detection_example_learns(boxes):
    flags = [boxes, "--split", "train", "--epochs", "8"]
    command = [ROOT / ".cache/torch/bin/python", ROOT / "examples/detection.py", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(losses) == 8 and losses[-1] < 0.8 * losses[0]
    assert set(re.findall(r"^(\w+\.png): ", done.stdout, re.MULTILINE)) == set(OBJECTS)
