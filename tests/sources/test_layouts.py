"""Each kind of layout that people bring, drawn, with what each of its images must get."""

import json
import os
import random
import re

import pytest

from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob
from beam_pipeline.sources.listing import inventory
from tests.support.annotated import classes_in, coco, images, labelme, lay_out, read, voc_xml

CAT, DOG = "0 .35 .35 .5 .5\n", "1 .35 .35 .5 .5\n"
NAMES = {"classes.txt": "cat\ndog\n"}


def xml(name):
    return voc_xml((name, 10, 5, 60, 30))


def one_box(*names):
    return coco(names, [{"bbox": [10, 5, 50, 25]}], ("cat",))


def meaning(sample):
    """Its split and its classes, as in `validation cat`."""
    assert sample.version and not sample.problem, sample
    return " ".join([sample.split or "train", *classes_in(sample)])


# The images with their meanings, or None for one that is left out; then the other files.
FOLDERS = {
    "wrapper": ({"Pets/cat/1.jpg": "train cat", "Pets/dog/2.jpg": "train dog"}, {}),
    "wrappers and a readme": (
        {"a/b/c/cat/1.jpg": "train cat", "a/b/c/dog/2.jpg": "train dog"},
        {"a/README.md": "Pets", "docs/how.txt": "Pets"},
    ),
    "images above classes": ({"images/a/1.jpg": "train a", "images/b/2.jpg": "train b"}, {}),
    "images above splits": (
        {"Images/train/a/1.jpg": "train a", "Images/val/b/2.jpg": "validation b"},
        {},
    ),
    "images alone": ({"imgs/1.jpg": "train", "imgs/2.jpg": "train"}, {}),
    "images in splits": ({"train/images/1.jpg": "train", "test/images/1.jpg": "test"}, {}),
    "images in classes": ({"a/images/1.jpg": "train a", "b/images/1.jpg": "train b"}, {}),
    "photos as a class": ({"photos/1.jpg": "train photos", "art/1.jpg": "train art"}, {}),
    "a wrapper in each split": (
        {"train/x/a/1.jpg": "train a", "train/x/b/2.jpg": "train b"}
        | {"test/y/a/3.jpg": "test a", "test/y/b/4.jpg": "test b"},
        {},
    ),
    "doubled splits": (
        {"pet_train/pet_train/a/1.jpg": "train a", "pet_train/pet_train/b/2.jpg": "train b"}
        | {"pet_test/pet_test/3.jpg": "test"},
        {},
    ),
    "a dummy class": (
        {"train/a/1.jpg": "train a", "train/b/2.jpg": "train b", "test/unknown/3.jpg": "test"},
        {},
    ),
    "one class in a split": (
        {"train/a/x/1.jpg": "train a", "train/b/2.jpg": "train b"}
        | {"val/a/x/3.jpg": "validation a", "val/a/y/4.jpg": "validation a"}
        | {"train/b/5.jpg": "train b", "train/b/6.jpg": "train b"},
        {},
    ),
    "a new class in test": (
        {"train/a/1.jpg": "train a", "train/b/2.jpg": "train b", "test/fox/3.jpg": "test fox"},
        {},
    ),
    "marked splits": ({"seg_train/a/1.jpg": "train a", "seg_test/a/2.jpg": "test a"}, {}),
    "one marked split": (
        {"skin_train/a/1.jpg": "train a", "val/a/2.jpg": "validation a"},
        {},
    ),
    "eval": ({"train/a/1.jpg": "train a", "eval/a/2.jpg": "validation a"}, {}),
    "evaluation beside validation": (
        {"training/a/1.jpg": "train a", "validation/a/2.jpg": "validation a"}
        | {"evaluation/a/3.jpg": "test a"},
        {},
    ),
    "classes that sound like splits": (
        {"freight_train/1.jpg": "train freight_train", "test_tube/2.jpg": "train test_tube"},
        {},
    ),
    "splits in classes": (
        {"a/train/1.jpg": "train a", "a/Val/2.jpg": "validation a", "b/train/3.jpg": "train b"},
        {},
    ),
    "lists for classes": (
        {"images/a/1.jpg": "train a", "images/b/2.jpg": "test b", "images/b/3.jpg": None},
        {"meta/train.txt": "a/1\n", "meta/test.txt": "b/2\n"},
    ),
    "numbered lists for classes": (
        {"a/1.jpg": "train a", "b/2.jpg": "validation b"},
        {"train.txt": "a/1.jpg 0\n", "val.txt": "b/2.jpg 1\n"},
    ),
    "lists for folders that are no classes": (
        {"p/1.jpg": "train a", "p/2.jpg": "train b", "q/3.jpg": "validation b"},
        {"train.txt": "p/1.jpg a\np/2.jpg b\n", "val.txt": "q/3.jpg b\n"},
    ),
    "classes that look alike": (
        {"train/caf\xe9/1.jpg": "train café", "train/cafe\u0301/2.jpg": "train café"}
        | {"train/a b/3.jpg": "train a b", "train/a\xa0b/4.jpg": "train a b"},
        {},
    ),
    "face masks": ({"mask/1.png": "train mask", "no_mask/1.png": "train no_mask"}, {}),
    "masks without the flag": (
        {"images/1.jpg": "train", "images/2.jpg": "train", "masks/1.png": None},
        {},
    ),
    "marked masks without the flag": (
        {"a/1.png": "train a", "a/1_mask.png": None, "b/2.png": "train b"},
        {},
    ),
}
ANNOTATED = {
    "yolo in any case": (
        {"Images/Train/a.jpg": "train cat", "Images/Val/b.jpg": "validation dog"},
        NAMES | {"LABELS/train/a.txt": CAT, "LABELS/valid/b.txt": DOG},
    ),
    "yolo in the singular": (
        {"image/a.jpg": "train cat", "image/b.jpg": "train"},
        NAMES | {"label/a.txt": CAT},
    ),
    "yolo in folders of any name": (
        {"shots/a.jpg": "train cat", "shots/b.jpg": "train dog", "docs/logo.png": None},
        NAMES | {"marks/a.txt": CAT, "marks/b.txt": DOG},
    ),
    "darknet": (
        {"obj/a.jpg": "train cat", "obj/b.jpg": "test dog"},
        {"obj.names": "cat\ndog", "obj/a.txt": CAT, "obj/b.txt": DOG}
        | {"train.txt": "data/obj/a.jpg", "test.txt": "data/obj/b.jpg"},
    ),
    "cvat's yolo without lists": (
        {"obj_train_data/a.jpg": "train cat", "obj_valid_data/a.jpg": "validation dog"},
        {"obj.names": "cat\ndog", "obj_train_data/a.txt": CAT, "obj_valid_data/a.txt": DOG},
    ),
    "flat labels for split images": (
        {"images/train/a.jpg": "train cat", "images/val/b.jpg": "validation dog"},
        NAMES | {"labels/a.txt": CAT, "labels/b.txt": DOG},
    ),
    "split labels for flat images": (
        {"images/a.jpg": "train cat", "images/b.jpg": "validation dog"},
        NAMES | {"labels/train/a.txt": CAT, "labels/val/b.txt": DOG},
    ),
    "one stem in many folders": (
        {f"images/day{n}/1.jpg": f"train {name}" for n, name in enumerate(["cat", "dog"])}
        | {"images/day2/1.jpg": "train"},
        NAMES | {"labels/day0/1.txt": CAT, "labels/day1/1.txt": DOG},
    ),
    "one stem in two sets": (
        {"p/shots/1.jpg": "train cat", "q/shots/1.jpg": "train dog"},
        NAMES | {"p/marks/1.txt": CAT, "q/marks/1.txt": DOG},
    ),
    "numbered kinds": (
        {"images_1/1.jpg": "train cat", "images_2/1.jpg": "train dog"},
        NAMES | {"labels_1/1.txt": CAT, "labels_2/1.txt": DOG},
    ),
    "labels of a split that is not there": (
        {"images/train/1.jpg": "train cat", "images/test/1.jpg": "test"},
        NAMES | {"labels/train/1.txt": CAT, "labels/val/1.txt": DOG},
    ),
    "predictions beside the labels": (
        {"images/a.jpg": "train cat", "runs/detect/exp/a.jpg": None},
        NAMES | {"labels/a.txt": CAT, "runs/detect/exp/labels/a.txt": DOG},
    ),
    "an old copy of the labels": (
        {"images/a.jpg": "train cat"},
        NAMES | {"labels/a.txt": CAT, "labels_old/a.txt": DOG},
    ),
    "a list of names in each folder": (
        {"p/a.jpg": "train cat", "q/b.jpg": "train dog"},
        {"p/a.txt": CAT, "p/classes.txt": "cat", "q/b.txt": CAT, "q/classes.txt": "dog"},
    ),
    "images named like other files": (
        {"readme.jpg": "train cat", "test.jpg": "train dog", "License_1.jpg": "train cat"},
        NAMES | {"readme.txt": CAT, "test.txt": DOG, "License_1.txt": CAT, "LICENSE.txt": "MIT"},
    ),
    "label studio's notes": (
        {"images/a.jpg": "train cat"},
        NAMES | {"labels/a.txt": CAT, "notes.json": {"categories": [{"id": 0, "name": "cat"}]}},
    ),
    "voc in subfolders": (
        {"day1/a.jpg": "train cat", "day2/a.jpg": "train dog"},
        {"day1/a.xml": xml("cat"), "day2/a.xml": xml("dog")},
    ),
    "voc with folders named for splits": (
        {"train_images/a.jpg": "train cat", "valid_images/a.jpg": "validation dog"},
        {"train_annotations/a.xml": xml("cat"), "valid_annotations/a.xml": xml("dog")},
    ),
    "voc with no extension": (
        {"Images/n1/a.jpg": "train cat", "Images/n2/b.jpg": "train dog"},
        {"Annotation/n1/a": xml("cat"), "Annotation/n2/b": xml("dog")},
    ),
    "voc with stems of its own": (
        {"images/a.jpg": "train cat"},
        {"annotations/ann_1.xml": xml("cat").replace("stale", "a")},
    ),
    "voc with unlisted files": (
        {"JPEGImages/a.jpg": "train cat", "JPEGImages/b.jpg": "validation dog"}
        | {"JPEGImages/c.jpg": None, "SegmentationClass/a.png": None},
        {
            f"Annotations/{n}.xml": xml(name)
            for n, name in zip("abc", ["cat", "dog", "cat"], strict=True)
        }
        | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"}
        | {"ImageSets/Layout/train.txt": "c 1", "ImageSets/Segmentation/val.txt": "a"},
    ),
    "voc with lists for another task": (
        {"JPEGImages/a.jpg": "train cat", "JPEGImages/b.jpg": "test dog"},
        {"Annotations/a.xml": xml("cat"), "Annotations/b.xml": xml("dog")}
        | {"ImageSets/Boxes/trainval.txt": "a", "ImageSets/Boxes/test.txt": "b"},
    ),
    "voc with only a list for test": (
        {"JPEGImages/a.jpg": "train cat", "JPEGImages/b.jpg": "test dog"},
        {"Annotations/a.xml": xml("cat"), "Annotations/b.xml": xml("dog")}
        | {"ImageSets/Main/test.txt": "b"},
    ),
    "two years of voc": (
        {"VOC2007/JPEGImages/a.jpg": "test cat", "VOC2012/JPEGImages/a.jpg": "train dog"},
        {"VOC2007/Annotations/a.xml": xml("cat"), "VOC2007/ImageSets/Main/test.txt": "a"}
        | {"VOC2012/Annotations/a.xml": xml("dog"), "VOC2012/ImageSets/Main/train.txt": "a"},
    ),
    "paddle's lists": (
        {"images/a.jpg": "train cat", "images/b.jpg": "validation dog"},
        {"annotations/a.xml": xml("cat"), "train.txt": "./images/a.jpg ./annotations/a.xml"}
        | {"annotations/b.xml": xml("dog"), "valid.txt": "./images/b.jpg ./annotations/b.xml"},
    ),
    "coco for each split": (
        {"train2017/a.jpg": "train cat", "val2017/a.jpg": "validation cat", "test2017/a.jpg": None},
        {f"annotations/instances_{n}2017.json": one_box("a.jpg") for n in ("train", "val")},
    ),
    "coco in each part": (
        {"monday/a.jpg": "train cat", "friday/a.jpg": "train cat"},
        {"monday/result.json": one_box("a.jpg"), "friday/result.json": one_box("a.jpg")},
    ),
    "coco and a copy": (
        {"images/a.jpg": "train cat"},
        {
            "ann.json": one_box("a.jpg"),
            "backup/ann.json": coco(["a.jpg"], [{"bbox": [1, 1, 2, 2]}], ["x"]),
        },
    ),
    "paths from a tool's own folder": (
        {"images/my a.jpg": "train cat"},
        {"result.json": one_box("..\\..\\media\\upload\\4\\my%20a.jpg")},
    ),
    "a table for images in subfolders": (
        {"images/p/a.jpg": "train cat", "images/q/b.jpg": "train dog"},
        {"labels.csv": "file,label\na.jpg,cat\nb.jpg,dog"},
    ),
    "labelme in a folder of its own": (
        {"img/a.jpg": "train cat"},
        {"json/a.json": labelme(("cat", "rectangle", [[1, 1], [9, 9]]))},
    ),
}
LAYOUTS = FOLDERS | ANNOTATED


def check(root, image_meanings, others):
    samples, scan_result = read(lay_out(root, images(*image_meanings) | others))
    wanted = {name: each for name, each in image_meanings.items() if each}
    assert {name: meaning(sample) for name, sample in samples.items()} == wanted
    assert scan_result.diagnostics.ignored.total() >= len(image_meanings) - len(wanted)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_layout(tmp_path, kind):
    check(tmp_path, *LAYOUTS[kind])


@pytest.mark.parametrize("wrapper", ["archive (1)/pets-v2/", "data/", "test_project/"])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_layout_in_a_wrapper(tmp_path, kind, wrapper):
    image_meanings, others = LAYOUTS[kind]
    check(
        tmp_path,
        *({wrapper + name: each[name] for name in each} for each in (image_meanings, others)),
    )


SPELLINGS = {
    "train": ["train", "training", "train2017", "training_set", "{}_train", "obj_train_data"],
    "validation": ["val", "valid", "validation", "dev", "eval", "{}_val", "obj_valid_data"],
    "test": ["test", "testing", "test_images", "{}_test", "TestSet"],
}


def drawn_set(rng, form, prefix, images_each):
    """One set in one of its many spellings: its files, and the meaning of each image's number."""
    case = rng.choice([str, str.upper, str.title])
    wrapper = "".join(rng.choices(["Pets/", "archive/", "v1.0/", "my data/"], k=rng.randrange(3)))
    is_marked, files, meanings = rng.random() < 0.3, {}, {}
    for split, spellings in SPELLINGS.items():
        folder = case(rng.choice([s for s in spellings if ("{" in s) == is_marked]).format("pet"))
        image_folder, labels = (
            wrapper + "/".join([case(kind), folder][:: 1 if form.endswith("first") else -1])
            for kind in ("images", "labels")
        )
        rows = []
        for number in range(len(meanings), len(meanings) + images_each):
            name, label = f"{prefix}{number}", ["cat", "dog"][number % 2]
            meanings[number] = f"{split} {label}"
            parent = f"{wrapper}{folder}/{label}" if form == "folders" else image_folder
            files[f"{parent}/{name}{case('.jpg')}"] = b"x"
            rows.append(f"{name}.jpg,{label}\n")
            if form.startswith("yolo"):
                files[f"{labels}/{name}.txt"] = [CAT, DOG][number % 2]
            elif form.startswith("voc"):
                files[f"{labels}/{name}.xml"] = xml(label)
        if form.startswith("table"):
            files[f"{wrapper}{folder}.csv"] = "file,label\n" + "".join(rows)
    return files | {f"{wrapper}classes.txt": "cat\ndog"}, meanings


FORMS = ["folders", "yolo first", "yolo last", "voc first", "voc last", "table first", "table last"]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("form", FORMS)
def test_a_set_means_the_same_however_it_is_spelled(tmp_path, form, seed, monkeypatch):
    rng = random.Random(f"{form} {seed}")
    # So that a few files are more than the inventory keeps.
    monkeypatch.setattr(inventory, "_EXAMPLES_PER_GROUP", rng.choice([2, 64]))
    prefix = rng.choice(["", "License_plate_", "readme", "test_", "train.", "classes", "mask_"])
    files, meanings = drawn_set(rng, form, prefix, images_each=6)
    samples, _ = read(lay_out(tmp_path, files))
    numbered = {int(re.search(r"(\d+)\.\w+$", n)[1]): meaning(each) for n, each in samples.items()}
    assert numbered == meanings


@pytest.mark.parametrize("max_groups", [4, 12])
def test_more_folders_than_the_inventory_keeps(tmp_path, monkeypatch, max_groups):
    monkeypatch.setattr(inventory, "_MAX_GROUPS", max_groups)
    monkeypatch.setattr(inventory, "_EXAMPLES_PER_GROUP", 4)
    names = [f"{split}/clip{n}/1" for split in ("train", "val") for n in range(20)]
    splits = {name: "train" if "train" in name else "validation" for name in names}
    classes = {f"all/{n}.jpg": f"{splits[n]} {n.split('/')[1]}" for n in names}
    check(tmp_path / "classes", classes, {})
    labels = {f"labels/{name}.txt": [CAT, DOG][n % 2] for n, name in enumerate(names)}
    image_meanings = {
        f"images/{name}.jpg": f"{splits[name]} {['cat', 'dog'][n % 2]}"
        for n, name in enumerate(names)
    }
    check(tmp_path / "yolo", image_meanings, labels | NAMES)


@pytest.mark.parametrize("seed", range(5))
def test_an_inventory_does_not_depend_on_the_order_of_arrival(monkeypatch, seed):
    monkeypatch.setattr(inventory, "_MAX_GROUPS", 9)
    monkeypatch.setattr(inventory, "_EXAMPLES_PER_GROUP", 3)
    rng = random.Random(seed)
    names = {
        "/r/" + "/".join(rng.choices("abc", k=3)) + rng.choice([".jpg", ".txt"]) for _ in range(60)
    }
    files, results = [Blob(name, rng.randrange(9), "1") for name in sorted(names)], []
    for size in (1, 7, len(files)):
        rng.shuffle(files)
        total = inventory.Inventory("/r")
        for start in range(0, len(files), size):
            total.merge(inventory.Inventory.of("/r", files[start : start + size]))
        results.append(total.groups)
    assert results[0] == results[1] == results[2]
    assert sum(group.count for group in results[0]) == len(files) and len(results[0]) <= 9


def test_one_annotation_file_among_thousands_of_images_and_their_own_files(tmp_path):
    names = [f"{number:04d}" for number in range(1100)]
    files = {f"{name}.jpg": b"x" for name in names} | {f"{name}.json": "{}" for name in names}
    samples, _ = read(lay_out(tmp_path, files | {"zzz.json": one_box("1099.jpg")}))
    assert {name: meaning(each) for name, each in samples.items()} == {"1099.jpg": "train cat"}


def test_a_few_labels_among_thousands_of_images(tmp_path):
    files = {f"images/{number}.jpg": b"x" for number in range(1100)}
    samples, _ = read(lay_out(tmp_path, files | NAMES | {"labels/777.txt": DOG}))
    assert [name for name in samples if samples[name].objects] == ["images/777.jpg"]
    assert len(samples) == 1100


@pytest.mark.parametrize(
    "kind", ["wrapper", "darknet", "voc with unlisted files", "coco for each split"]
)
def test_a_bucket_is_listed_once(tmp_path, fake_bucket, fake_gcs, kind):
    image_meanings, others = LAYOUTS[kind]
    url = fake_bucket.upload(lay_out(tmp_path, images(*image_meanings) | others), "set")
    fake_gcs.requests.clear()
    assert read(url)[0].keys() == {name for name in image_meanings if image_meanings[name]}
    assert [request.action for request in fake_gcs.requests].count("list") == 1


def test_a_small_table_leads_to_no_walk_of_the_folders_beside_it(tmp_path, monkeypatch):
    files = images("a.jpg", "Cats/b.jpg", "vast/deep/c.jpg") | {"t.csv": "a.jpg,x\ncats/b.jpg,y"}
    lay_out(tmp_path, files)
    seen, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: seen.append(str(path)) or scandir(path))
    assert list(read(tmp_path / "t.csv")[0]) == ["Cats/b.jpg", "a.jpg"]
    assert not [path for path in seen if "deep" in path]


def test_a_yaml_file_leads_only_to_its_own_folders(tmp_path):
    files = images("set/images/val/a.jpg", "other/b.jpg") | {"set/labels/val/a.txt": DOG}
    lay_out(tmp_path, files | {"d.yaml": "names: [cat, dog]\npath: set\nval: images/val"})
    samples, scan_result = read(tmp_path / "d.yaml")
    assert [meaning(each) for each in samples.values()] == ["validation dog"]
    assert not scan_result.diagnostics.ignored


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("Keras YOLO", "_annotations.txt", "a.jpg 4,3,20,15,0\n"),
        ("WIDER FACE", "gt.txt", "a.jpg\n1\n4 3 20 15 0 0 0 0 0 0\n"),
        ("Supervisely", "ann/a.jpg.json", json.dumps({"objects": [{"classTitle": "cat"}]})),
        ("BDD100K", "det.json", json.dumps([{"name": "a.jpg", "labels": [{"box2d": {}}]}])),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, file, content):
    lay_out(tmp_path, images("images/a.jpg") | {file: content})
    with pytest.raises(DataError, match=f"(?s){file} is in the {name} format.*--input_format=flat"):
        read(tmp_path)
    assert list(read(tmp_path, input_format="flat")[0]) == ["images/a.jpg"]


def test_a_table_whose_image_column_has_an_unusual_name(tmp_path):
    lay_out(tmp_path, images("images/a.jpg") | {"t.csv": "patient,label\na,cat\n"})
    with pytest.raises(DataError, match="--image_column=patient"):
        read(tmp_path)
    assert read(tmp_path, image_column="patient")[0]["images/a.jpg"].labels == ("cat",)


@pytest.mark.parametrize(
    ("pattern", "labels"),
    [
        ("prefix", [(), ("cat",), ("great_dane",)]),
        (r"^([a-z])", [(), ("c",), ("g",)]),
    ],
)
def test_labels_in_file_names(tmp_path, pattern, labels):
    lay_out(tmp_path, images("train/cat.12.jpg", "train/great_dane_7.jpg", "test/1.jpg"))
    samples, _ = read(tmp_path, label_pattern=pattern)
    assert [each.labels for each in samples.values()] == labels
    assert [each.split for each in samples.values()] == ["test", "train", "train"]


# The folder for the flag, and each image with its mask.
MASKS = {
    "beside, with a mark": ("", {"a.jpg": "a_mask.png", "b.png": "b_mask.png"}),
    "beside, as PNG": ("", {"a.jpg": "a.png", "b.jpg": "b.png"}),
    "beside, in each split": (
        "train",
        {"train/a.jpg": "train/a_mask.png", "val/a.jpg": "val/a_mask.png"},
    ),
    "both with endings": ("", {"1_sat.jpg": "1_mask.png", "2_sat.jpg": "2_mask.png"}),
    "both with endings, apart": (
        "manual",
        {
            "images/21_training.tif": "manual/21_manual1.gif",
            "images/22_training.tif": "manual/22_manual1.gif",
        },
    ),
    "with a beginning": (
        "masks",
        {"images/img_1.png": "masks/mask_1.png", "images/img_2.png": "masks/mask_2.png"},
    ),
    "an ending of its own": (
        "truth",
        {"photos/a.png": "truth/a_L.png", "photos/b.png": "truth/b_L.png"},
    ),
    "in each split": (
        "",
        {"train/images/a.png": "train/masks/a.png", "val/images/a.png": "val/masks/a.png"},
    ),
    "in each split, one named": (
        "train/masks",
        {"train/images/a.jpg": "train/masks/a.png", "val/images/a.jpg": "val/masks/a.png"},
    ),
    "trainannot": ("", {"train/a.png": "trainannot/a.png", "val/a.png": "valannot/a.png"}),
    "splits in the masks": (
        "gt",
        {"train/a.jpg": "gt/training/a.png", "val/a.jpg": "gt/validation/a.png"},
    ),
    "flat for all splits": ("masks", {"train/a.jpg": "masks/a.png", "val/b.jpg": "masks/b.bmp"}),
    "cityscapes": (
        "gtFine",
        {
            f"leftImg8bit/{s}/ulm/1_leftImg8bit.png": f"gtFine/{s}/ulm/1_gtFine_labelIds.png"
            for s in ("train", "val")
        },
    ),
}


@pytest.mark.parametrize("wrapper", ["", "segmentation/"])
@pytest.mark.parametrize("kind", MASKS)
def test_masks_are_found_and_never_taken_for_images(tmp_path, kind, wrapper):
    folder, pairs = MASKS[kind]
    pairs = {wrapper + image: wrapper + mask for image, mask in pairs.items()}
    others = [
        mask.replace("labelIds", end) for mask in pairs.values() for end in ("color", "instanceIds")
    ]
    lay_out(tmp_path, images(*pairs, *pairs.values(), *others))
    samples, _ = read(tmp_path, class_masks=tmp_path / wrapper / folder)
    mask_uris = {name: each.class_mask and each.class_mask.uri for name, each in samples.items()}
    assert mask_uris == {image: str(tmp_path / mask) for image, mask in pairs.items()}
    assert not any(each.problem for each in samples.values())
