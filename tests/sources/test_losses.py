"""An input that would lose much of itself stops the run, and an ordinary one does not."""

import json
import zipfile

import pytest
from PIL import Image

from beam_pipeline import convert
from beam_pipeline.errors import DataError
from beam_pipeline.sources.joining.warnings import input_warnings
from beam_pipeline.stops import StopError
from tests.support.annotated import (
    checked,
    coco,
    images,
    label_studio_task,
    labelme,
    lay_out,
    via_image,
    voc_xml,
)
from tests.support.records import read_records
from tests.support.stops import way_with

YOLO = "0 .5 .5 .2 .2\n"
VOC = voc_xml(("cat", 1, 1, 9, 9))
LABELME = labelme(("cat", "rectangle", [[1, 1], [9, 9]]))
BOX = {"bbox": [1, 1, 5, 5]}
LINE = {"name": "polyline", "all_points_x": [1, 9], "all_points_y": [1, 9]}


def files_named(pattern, names, content):
    return {pattern.format(name): content for name in names}


def images_named(pattern, names):
    return images(*map(pattern.format, names))


def yolo(split, names, labelled, content=YOLO):
    return images_named(f"images/{split}/{{}}.jpg", names) | files_named(
        f"labels/{split}/{{}}.txt", labelled, content
    )


def voc(names, annotated, **lists):
    files = images_named("JPEGImages/{}.jpg", names) | files_named(
        "Annotations/{}.xml", annotated, VOC
    )
    return files | {f"ImageSets/Main/{split}.txt": "\n".join(lists[split]) for split in lists}


def table(names, more=""):
    return {"labels.csv": "".join(f"{name}.jpg,cat\n" for name in names) + more}


A, ABC = images("a.jpg"), images_named("{}.jpg", "abc")
PETS = images("cat/a.jpg", "dog/b.jpg")
# The stop's name, the words of its message, the input, and how many images it gives if accepted.
STOPPED = {
    "yolo": ("missing_annotations", "2 of 3 train", yolo("train", "abc", "a"), 3),
    "yolo, one split": (
        "missing_annotations",
        "2 of 2 validation",
        yolo("train", "abcde", "abcde") | yolo("val", "fg", ""),
        7,
    ),
    "yolo, part of test": (
        "missing_annotations",
        "2 of 3 test",
        yolo("train", "abc", "abc") | yolo("test", "def", "d"),
        6,
    ),
    "voc with lists": (
        "missing_annotations",
        "1 of 1 validation",
        voc("abc", "ab", train="ab", val="c"),
        3,
    ),
    "captions": ("missing_annotations", "2 of 3 train", ABC | {"a.txt": "A cat."}, 3),
    "class files": ("missing_annotations", "2 of 3 train", ABC | {"a.cls": "0"}, 3),
    "voc": ("unannotated_images", "2 of 3 images", voc("abc", "a"), 1),
    "labelme, one split": (
        "unannotated_images",
        "1 of 1 validation",
        images_named("train/{}.jpg", "ab")
        | files_named("train/{}.json", "ab", LABELME)
        | images("val/c.jpg"),
        2,
    ),
    "table": ("unannotated_images", "2 of 3 images", ABC | table("a"), 1),
    "short list": ("unlisted_images", "2 of 3 images", voc("abc", "abc", train="a"), 1),
    "coco without a split's images": (
        "missing_images",
        "instances_train.json annotates the train",
        images("val/a.jpg")
        | {"annotations/instances_val.json": coco(["a.jpg"], [BOX])}
        | {"annotations/instances_train.json": coco(["b.jpg"], [BOX])},
        1,
    ),
    "yolo without a split's images": (
        "missing_images",
        "labels/val annotates the validation",
        yolo("train", "a", "a") | yolo("val", "", "b"),
        1,
    ),
    "class files without images": (
        "missing_images",
        "images of 3 annotation files",
        images_named("{}.jpg", "ab") | files_named("{}.cls", "abcde", "0"),
        2,
    ),
    "via": (
        "unread_shapes",
        "1 of 1 .*polyline",
        A | {"v.json": via_image("a.jpg", ({}, LINE))},
        1,
    ),
    "labelme": ("unread_shapes", "point", A | {"a.json": labelme(("x", "point", [[1, 2]]))}, 1),
    "label studio": (
        "unread_shapes",
        "brush",
        A | {"e.json": [label_studio_task("a.jpg", ("brushlabels", {"rle": [1]}))]},
        1,
    ),
    "cvat": (
        "unread_shapes",
        "cuboid",
        A | {"c.xml": '<annotations><image name="a.jpg"><cuboid label="x"/></image></annotations>'},
        1,
    ),
    "coco": ("unread_shapes", "1 of 1", A | {"c.json": coco(["a.jpg"], [{"bbox": []}])}, 1),
    "flat boxes": ("unread_shapes", "1 of 1", A | {"a.xml": voc_xml(("x", 5, 5, 5, 9))}, 1),
    "masks": ("unread_annotations", "masks", images("images/a.jpg", "masks/a.png"), 1),
    "unknown sidecars": (
        "unread_annotations",
        r"\.mat",
        ABC | files_named("{}.mat", "abc", "1"),
        3,
    ),
    "unknown json": (
        "unread_annotations",
        r"labels\.json",
        images_named("{}.jpg", ["ab", "cd"]) | {"labels.json": {"answers": {"ab": 1, "cd": 0}}},
        2,
    ),
    "list beside folders": ("unread_list", r"test\.txt", PETS | {"test.txt": "dog/b.jpg"}, 2),
    "list beside a table": ("unread_list", r"val\.txt", ABC | table("abc") | {"val.txt": "c"}, 3),
    "one list twice": ("overlapping_splits", "2 images", voc("ab", "ab", train="ab", val="ab"), 2),
    "one contradicting row": (
        "several_labels",
        "1 of 21 images",
        images_named("{}.jpg", range(21)) | table(range(21), "7.jpg,dog\n"),
        21,
    ),
}
ORDINARY = {
    "a test split without labels": yolo("train", "a", "a") | yolo("test", "bcd", ""),
    "an unannotated test folder": voc("a", "a") | images_named("test/{}.jpg", "bcd"),
    "empty label files": yolo("train", "a", "a") | yolo("train", "bcd", "bcd", ""),
    "a test split without images": yolo("train", "a", "a") | yolo("test", "", "b"),
    "only background and ignored shapes": A
    | {"a.json": labelme(("__ignore__", "rectangle", [[1, 1], [9, 9]]))},
    "images with notes": ABC | {"info.json": {"year": 2020}, "test.txt": "Hello there"},
    "a bare list of the images": ABC | {"images.txt": "a.jpg\nb.jpg\nc.jpg\n"},
    "a list beside a column of splits": ABC
    | {"t.csv": "file,label,split\na.jpg,x,train\nb.jpg,x,train\nc.jpg,x,test", "test.txt": "c"},
    "a multi-label table": ABC | table("abc", "a.jpg,dog\n"),
}


@pytest.mark.parametrize("case", STOPPED)
def test_a_large_loss_stops_unless_it_is_accepted(tmp_path, case):
    name, words, files, count = STOPPED[case]
    with pytest.raises(StopError, match=f"(?s){words}.*--accept={name}"):
        checked(lay_out(tmp_path, files))
    assert len(checked(tmp_path, accept=name)[0]) == count


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_input_does_not_stop(tmp_path, case):
    _, scan_result = checked(lay_out(tmp_path, ORDINARY[case]))
    assert "without an annotation file" not in " ".join(input_warnings(scan_result.diagnostics))


def test_what_the_user_did_not_ask_for_is_no_loss(tmp_path):
    assert len(checked(lay_out(tmp_path / "1", ABC | table("a")) / "labels.csv")[0]) == 1
    assert (
        len(checked(lay_out(tmp_path / "2", yolo("train", "abc", "a")), include="labels")[0]) == 3
    )
    listed = lay_out(tmp_path / "3", PETS | {"test.txt": "dog/b.jpg"})
    assert len(checked(listed, splits="train:0.5,test:0.5")[0]) == 2


def test_archives_that_each_have_the_same_annotation_file_stop(tmp_path):
    folder = lay_out(tmp_path / "files", images_named("{}.jpg", "abcdefgh"))
    (tmp_path / "in").mkdir()
    for number, names in enumerate(["abcd", "efgh"]):
        with zipfile.ZipFile(tmp_path / f"in/part{number}.zip", "w") as archive:
            files = [f"{name}.jpg" for name in names]
            archive.writestr("set/annotations.json", json.dumps(coco(files, [BOX])))
            for name in files:
                archive.write(folder / name, f"set/{name}")
    with pytest.raises(StopError, match=r"(?s)their own annotations\.json.*repeated_files"):
        checked(tmp_path / "in", output=tmp_path / "out")


def test_a_few_missing_files_are_reported_and_strict_refuses_them(tmp_path):
    source = lay_out(tmp_path / "in", yolo("train", "abcd", "ab"))
    with pytest.raises(DataError, match=r"without its annotations: 2, such as .*/c\.jpg"):
        convert(source, tmp_path / "out", strict=True)


def test_each_of_several_inputs_is_judged_on_its_own(tmp_path):
    whole = lay_out(tmp_path / "whole", yolo("train", "abcde", "abcde"))
    half = lay_out(tmp_path / "half", yolo("train", "fgh", "f"))
    with pytest.raises(StopError, match="2 of 3 train images"):
        convert([whole, half], tmp_path / "out")


def test_the_printed_command_reads_the_masks_and_nothing_is_published_before(tmp_path, cli):
    source = lay_out(tmp_path / "in", images("images/a.jpg"))
    (source / "masks").mkdir()
    Image.new("L", (100, 50), 1).save(source / "masks/a.png")
    stopped = cli("convert", source, tmp_path / "out")
    assert stopped.returncode == 1 and not list(tmp_path.glob("out/*.*"))
    assert cli(*way_with("--class_masks", stopped.stderr)).returncode == 0
    [record] = read_records(tmp_path / "out")
    assert "image/segmentation/class/encoded" in record
