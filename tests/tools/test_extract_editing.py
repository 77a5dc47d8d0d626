"""YOLO files and originals show what the input said, and an edit to them changes one image."""

import csv
import json
import shutil
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from pycocotools import mask as coco_mask

from beam_pipeline import convert
from beam_pipeline.tools.extract import outlines
from tests.support.attached import attach_values, stored_values
from tests.support.containers import files_of
from tests.support.extracting import extracted, run_printed
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.records import read_stats

TRIANGLE = [20, 10, 120, 10, 20, 60]
PERSON = {"category_id": 9, "bbox": [20, 10, 100, 50], "area": 2400.5, "segmentation": [TRIANGLE]}
# A square crop of the image, which is 200 x 100, cuts this object away.
BALL = {"category_id": 4, "bbox": [0, 80, 10, 20]}
CROWD = {"category_id": 9, "bbox": [100, 0, 50, 50], "iscrowd": 1}


def write_coco(root):
    categories = [
        {"id": 4, "name": "no"},
        {"id": 9, "name": "person", "keypoints": ["nose", "left_eye", "right_eye"]},
    ]
    objects = [PERSON | {"keypoints": [60, 20, 2, 70, 30, 1, 0, 0, 0]}, BALL, CROWD]
    for number, split in enumerate(["train", "val"]):
        write(root / f"{split}/a.jpg", encoded(photo(number, (200, 100))))
        image = {"id": 50 + number, "file_name": f"{split}/a.jpg", "width": 200, "height": 100}
        annotations = [each | {"image_id": image["id"]} for each in objects]
        document = {"images": [image], "annotations": annotations, "categories": categories}
        write(root / f"{split}.json", json.dumps(document).encode())
    return root


@pytest.fixture(scope="module")
def cropped(tmp_path_factory):
    root = tmp_path_factory.mktemp("cropped")
    source = write_coco(root / "in")
    convert(source, root / "set", image_size=32, fit="crop", include="masks,keypoints")
    return root / "set"


def lines_of(path):
    return [list(map(float, line.split())) for line in path.read_text().splitlines()]


def manifest_of(folder):
    return {row["id"]: row for row in pq.read_table(folder / "manifest").to_pylist()}


def changed(folder):
    rows = manifest_of(folder)
    return {name: row["change"] for name, row in rows.items() if row["change"] != "unchanged"}


def test_yolo_files_have_the_inputs_numbers(cropped, cli, tmp_path):
    originals = ["--format=yolo", "--from_sources"]
    extracted(cli, cropped, tmp_path / "pose", *originals)
    extracted(cli, cropped, tmp_path / "seg", *originals, "--shapes=polygons")
    extracted(cli, cropped, tmp_path / "stored", "--format=yolo", "--shapes=boxes", "--split=val")

    assert yaml.safe_load((tmp_path / "pose/data.yaml").read_text()) == {
        "train": "images/train",
        "val": "images/val",
        "names": {0: "no", 1: "person"},
        "kpt_shape": [3, 3],
        "flip_idx": [0, 2, 1],
    }
    original = (cropped.parent / "in/val/a.jpg").read_bytes()
    assert (tmp_path / "pose/images/val/a.jpg").read_bytes() == original
    assert lines_of(tmp_path / "pose/labels/val/a.txt") == [
        [1, 0.35, 0.35, 0.5, 0.5, 0.3, 0.2, 2, 0.35, 0.3, 1, 0, 0, 0],
        [0, 0.025, 0.9, 0.05, 0.2, *[0] * 9],
    ]
    assert lines_of(tmp_path / "seg/labels/val/a.txt") == [
        [1, 0.1, 0.1, 0.6, 0.1, 0.1, 0.6],
        [0, 0, 0.8, 0.05, 0.8, 0.05, 1, 0, 1],
    ]
    # The crop keeps x from 50 to 150.
    assert lines_of(tmp_path / "stored/labels/val/a.txt") == [[1, 0.35, 0.35, 0.7, 0.5]]
    assert yaml.safe_load((tmp_path / "stored/data.yaml").read_text())["train"] is None


def test_one_traced_polygon_fills_exactly_its_mask():
    rng = np.random.default_rng(0)
    for density in rng.uniform(0.05, 0.95, 40):
        mask = rng.random((9, 13)) < density
        polygon = outlines.join(outlines.trace(mask)).ravel().tolist()
        [filled] = coco_mask.frPyObjects([polygon], 9, 13)
        expected = coco_mask.encode(np.asfortranarray(mask.astype(np.uint8)))
        assert coco_mask.iou([filled], [expected], [0]) == 1


@pytest.mark.slow
def test_edited_yolo_lines_relabel_one_image(cropped, cli, tmp_path):
    flags = ["--format=yolo", "--from_sources", "--shapes=boxes"]
    command = extracted(cli, cropped, tmp_path / "files", *flags)["update"]
    # A tool saves both files in its own way. In one, the person gets another class, the ball is
    # deleted, and a box is added.
    write(tmp_path / "files/labels/val/a.txt", b"0 .025 .9 .05 .2\r\n1 .35 .35 .5 .5")
    write(tmp_path / "files/labels/train/a.txt", b"0 .5 .5 .1 .2\n0 .35 .35 .5 .5\n")

    run_printed(cli, f"{command} --output NEW", tmp_path / "new")

    assert changed(tmp_path / "new") == {"train/a.jpg": "relabelled"}
    extracted(cli, tmp_path / "new", tmp_path / "coco", "--from_sources")
    document = json.loads((tmp_path / "coco/annotations/instances_train.json").read_text())
    relabelled, crowd, added = document["annotations"]
    assert {key: relabelled[key] for key in PERSON} == PERSON | {"category_id": 1}
    assert (crowd["bbox"], crowd["iscrowd"]) == (CROWD["bbox"], 1)
    assert added["bbox"] == pytest.approx([90, 40, 20, 20])


@pytest.mark.slow
def test_a_moved_file_is_relabelled_and_a_spreadsheet_changes_nothing(cli, tmp_path):
    draw_folders(tmp_path / "in", {"cat/1.5": 2, "cat/2.5": 2, "dog/1.5": 1, "dog/3.5": 3})
    with tarfile.open(tmp_path / "in.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "in", "")
    old = tmp_path / "old"
    options = {"path_pattern": "{label}/{dose}/*", "group_by": "dose", "folds": 2}
    convert(tmp_path / "in.tar.gz", old, image_size=16, **options)
    before = manifest_of(old)
    files = tmp_path / "files"
    command = extracted(cli, old, files, "--from_sources")["update"]
    assert files_of(tmp_path / "in").items() <= files_of(files).items()

    shutil.move(files / "cat/2.5", files / "cat/kept")
    shutil.move(files / "dog/3.5/000.jpg", files / "cat/000.jpg")
    with open(files / "columns.csv", newline="") as file:
        rows = [[*row[:-1], row[-1].replace(".", ",")] for row in csv.reader(file)]
    next(row for row in rows if row[1] == "dog/3.5/001.jpg")[2] = "fold 1"
    with open(files / "columns.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";", quoting=csv.QUOTE_ALL).writerows(rows)
    refused = cli("convert", files, tmp_path / "bad", "--path_pattern", "{label}/**")
    assert refused.returncode == 1 and "columns.csv, line" in refused.stderr
    table = (files / "columns.csv").read_bytes()
    write(files / "columns.csv", table.replace(b"fold 1", b""))
    run_printed(cli, command)

    assert changed(old) == {"dog/3.5/000.jpg": "relabelled"}
    after = manifest_of(old)
    assert after["dog/3.5/000.jpg"]["labels"] == ["cat"]
    for name in ("split", "dose"):
        assert {i: row[name] for i, row in after.items()} == {i: before[i][name] for i in before}


@pytest.mark.slow
def test_images_without_the_sets_masks_convert_back(cli, tmp_path):
    source = write_coco(tmp_path / "in")
    document = json.loads((source / "val.json").read_text())
    del document["annotations"][0]
    write(source / "val.json", json.dumps(document).encode())
    convert(source, tmp_path / "set", include="masks", accept="unannotated_split")

    result = extracted(cli, tmp_path / "set", tmp_path / "files", "--split=val")
    run_printed(cli, result["convert_back"], tmp_path / "new")

    assert manifest_of(tmp_path / "new")["val/a.jpg"]["object_labels"] == ["no", "person"]


def test_a_changed_input_is_refused(cli, tmp_path):
    source = write_coco(tmp_path / "in")
    convert(source, tmp_path / "set", image_size=16)
    annotations = (source / "val.json").read_bytes()

    def error(output):
        done = cli("extract", tmp_path / "set", "--from_sources", "--output", tmp_path / output)
        assert done.returncode == 1 and "shardwright update" in done.stderr
        return done.stderr

    write(source / "val.json", annotations.replace(b"[0, 80,", b"[1, 80,"))
    assert "val/a.jpg has other annotations" in error("first")
    assert not (tmp_path / "first").exists()
    write(source / "val.json", annotations)
    write(source / "train/a.jpg", encoded(photo(7, (200, 100))))
    assert "train/a.jpg has other content" in error("second")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shapes=boxes"], "--format yolo"),
        (["--from_sources", "--draw"], "Drop --draw"),
        (["--reader=a.py:f"], "--from_sources"),
    ],
)
def test_flags_that_do_not_fit(cropped, cli, tmp_path, flags, message):
    done = cli("extract", cropped, "--output", tmp_path / "files", *flags)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--from_sources"]])
def test_attached_columns_come_back_except_for_an_edited_image(cli, tmp_path, flags):
    old = tmp_path / "old"
    convert(draw_folders(tmp_path / "in", {"cat": 3, "dog": 2}), old, image_size=16)
    ids = sorted(manifest_of(old))
    grids = {name: np.full((2, 2), number, np.float16) for number, name in enumerate(ids[:4])}
    attach_values(old, {"grid": grids})
    notes = "id,note\n" + "".join(f"{name},of {name}\n" for name in ids)
    assert cli("attach", old, "--table", write(tmp_path / "t.csv", notes.encode())).returncode == 0

    result = extracted(cli, old, tmp_path / "files", "--ids", ",".join(ids[1:]), *flags)
    write(tmp_path / "files" / ids[1], encoded(photo(99, (16, 16))))
    run_printed(cli, result["convert_back"], tmp_path / "new")

    assert stored_values(tmp_path / "new", "grid") == {ids[2]: [2] * 4, ids[3]: [3] * 4}
    assert stored_values(tmp_path / "new", "note") == {name: f"of {name}" for name in ids[2:]}
    assert cli("verify", tmp_path / "new").returncode == 0
    assert not read_stats(tmp_path / "new")["ignored"]
