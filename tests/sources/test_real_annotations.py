"""Public data sets give their true counts, and outside readers agree with the records."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert
from tests.support.annotated import lay_out, read
from tests.support.images import encoded
from tests.support.records import by_name, pixels, read_records, read_shard

EDGES = [f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]


def counts(stats):
    assert not stats.counts.rejected
    return [(split.count, sum(split.object_counts.values())) for split in stats.splits.values()]


def decoded(folder, decoder):
    import tensorflow as tf

    shards = tf.data.TFRecordDataset(sorted(map(str, folder.glob("*.tfrecord"))))
    return list(shards.map(decoder.decode).as_numpy_iterator())


@pytest.fixture(scope="module")
def coco_records(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("coco")
    options = {"include": "boxes,captions,masks,keypoints", "keep_category_ids": True}
    return out, convert(real_data / "coco", out, **options)


def test_coco_counts(coco_records):
    out, stats = coco_records
    records = read_records(out)
    assert counts(stats) == [(50, 470), (50, 382)]
    assert sum(len(record["image/caption"]) for record in records) == 500
    assert sum(sum(record.get("image/object/is_crowd", [])) for record in records) == 10
    assert (len(stats.classes), stats.object_ids[-1], stats.max_captions) == (80, 90, 5)
    assert (len(stats.keypoint_names), stats.keypoint_names[0]) == (17, "nose")


def check_against_pycocotools(path, records):
    from pycocotools.coco import COCO

    truth = COCO(path)
    assert len(records) == len(truth.imgs)
    for record in records:
        objects = truth.imgToAnns[int(record["image/source_id"][0])]
        assert record.get("image/object/class/label", []) == [o["category_id"] for o in objects]
        assert record.get("image/object/area", []) == pytest.approx(
            [o["area"] for o in objects], rel=0.05
        )
        for annotation, png in zip(objects, record.get("image/object/mask", []), strict=True):
            assert np.array_equal(pixels({"": [png]}, "")[..., 0], truth.annToMask(annotation))


def test_polygons_and_list_rle_agree_with_pycocotools(real_data, coco_records):
    path = real_data / "coco/annotations/instances_val2017.json"
    check_against_pycocotools(path, read_records(coco_records[0], "validation"))


def test_string_rle_agrees_with_pycocotools(real_data, tmp_path):
    stats = convert(real_data / "coco_rle", tmp_path, include="masks", keep_category_ids=True)
    assert counts(stats) == [(2, 50)]
    check_against_pycocotools(real_data / "coco_rle/annotations.json", read_records(tmp_path))


def test_keypoints_are_those_of_the_file(real_data, coco_records):
    truth = json.loads((real_data / "coco/annotations/person_keypoints_val2017.json").read_text())
    expected = {
        (each["image_id"], *each["keypoints"])
        for each in truth["annotations"]
        if each["num_keypoints"]
    }
    actual = set()
    for record in read_records(coco_records[0], "validation"):
        x, y, seen = (
            record.get(f"image/object/keypoint/{k}", []) for k in ("x", "y", "visibility")
        )
        size = [*record["image/width"], *record["image/height"], 1]
        points = np.rint(np.transpose([x, y, seen]) * size).reshape(-1, 51)
        assert len(points) == len(record.get("image/object/area", []))
        actual |= {(int(record["image/source_id"][0]), *each) for each in points if each.any()}
    assert actual == expected and expected


@pytest.mark.slow
@pytest.mark.parametrize("include_mask", [False, True], ids=["detection", "Mask R-CNN"])
def test_model_garden_decodes_objects(coco_records, include_mask):
    from official.vision.dataloaders.tf_example_decoder import TfExampleDecoder

    examples = decoded(coco_records[0], TfExampleDecoder(include_mask=include_mask))
    assert sum(len(each["groundtruth_boxes"]) for each in examples) == 470 + 382
    for each in examples if include_mask else ():
        shape = (len(each["groundtruth_classes"]), *each["image"].shape[:2])
        assert each["groundtruth_instance_masks"].shape == shape


def test_yolo_with_class_masks_and_model_gardens_segmentation_decoder(real_data, tmp_path):
    from official.vision.dataloaders.segmentation_input import Decoder

    stats = convert(real_data / "yolo", tmp_path, class_masks=real_data / "yolo_masks")
    assert (counts(stats), stats.classes[:2]) == ([(30, 184), (20, 142)], ["person", "bicycle"])
    key = "image/segmentation/class/encoded"
    records = by_name(read_records(tmp_path))
    assert {each[key] for each in decoded(tmp_path, Decoder())} == {
        r[key][0] for r in records.values()
    }
    for name, record in records.items():
        truth = Image.open(real_data / name.replace("images", "yolo_masks").replace("jpg", "png"))
        assert np.array_equal(pixels(record, key)[..., 0], truth)


def test_raccoon_boxes_equal_those_of_its_author(real_data, tmp_path):
    assert counts(convert(real_data / "voc_raccoon", tmp_path)) == [(40, 44)]
    ours = by_name(read_records(tmp_path))
    theirs = by_name(read_shard(real_data / "voc_raccoon_expected/test.record"))
    assert len(theirs) == 40
    for name, record in theirs.items():
        for key in (*EDGES, "image/object/class/label", "image/object/class/text"):
            assert ours[f"images/{name}"][key] == record[key]


def test_blood_cells(real_data, tmp_path):
    stats = convert(real_data / "voc_blood", tmp_path, image_size=32)
    assert [images for images, _ in counts(stats)] == [205, 87, 72]
    assert sum(objects for _, objects in counts(stats)) == 4886
    assert stats.repairs == {"object_left_out_without_area": 2}


def test_signs(real_data, tmp_path):
    stats = convert(real_data / "csv_signs", tmp_path, image_size=32)
    assert counts(stats) == [(85, 130), (13, 22), (14, 20)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "column", "options", "expected"),
    [
        ("automl_salads.csv", 1, {}, [(175, 1347), (25, 192), (25, 218)]),
        ("automl_flowers.csv", 0, {}, [(1745, 0)]),
        ("vertex_icons.jsonl", "imageGcsUri", {}, [(180, 0)]),
        ("kaggle_one_hot.csv", 0, {}, [(201, 0)]),
        ("kaggle_id_label.csv", 0, {}, [(500, 0)]),
        ("hf_objects.jsonl", "file_name", {"box_format": "xywh"}, [(319, 482), (21, 31)]),
    ],
)
def test_tables_with_stand_in_images(real_data, tmp_path, name, column, options, expected):
    lines = (real_data / "tables" / name).read_text().splitlines()
    rows = map(json.loads, lines) if "json" in name else csv.reader(lines["kaggle" in name :])
    names = {row[column].removeprefix("gs://") + ".jpg" * ("one_hot" in name) for row in rows}
    stand_in = encoded(Image.new("L", (1920, 1080) if "hf" in name else (8, 8)))
    root = lay_out(tmp_path / "images", dict.fromkeys(names, stand_in))
    source, options = real_data / "tables" / name, options | {"image_root": root}
    stats = convert(source, tmp_path / "out", image_size=8, **options)
    assert counts(stats) == expected
    assert all(len(s.labels) == (not expected[0][1]) for s in read(source, **options)[0].values())


@pytest.mark.parametrize(
    "folder",
    ["formats/assorted", "tools/cvat_small/for_images/export_task"],
    ids=["images", "cvat"],
)
def test_a_few_odd_files_or_shapes_cause_no_stop(folder, real_data, tmp_path):
    assert convert(real_data / folder, tmp_path, image_size=16, max_rejected="50%").counts.written
