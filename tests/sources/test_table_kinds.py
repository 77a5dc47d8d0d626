"""Tables in JSON, numbered captions, numbers without zeros, class codes and per-folder tables."""

import json
import shutil

import pytest

from beam_pipeline.errors import DataError
from tests.support.annotated import boxes, checked, coco, images, lay_out, read, shown


def karpathy(*rows):
    """Each row is a folder or None, a file name and a split."""
    listed = []
    for number, (folder, name, split) in enumerate(rows):
        sentences = [{"tokens": ["images"], "raw": f"{word} {name}"} for word in ("See", "Or")]
        row = {"sentids": [1, 2], "filename": name, "imgid": number, "split": split}
        row |= {"sentences": sentences}
        listed.append({"filepath": folder, "cocoid": 7} | row if folder else row)
    return {"images": listed, "dataset": "snaps"}


def warnings_of(result):
    return "\n".join(result.diagnostics.warnings)


@pytest.mark.parametrize("given", ["", "dataset_snaps.json"])
def test_karpathys_rows_name_their_folders_and_splits(tmp_path, given):
    rows = [
        ("val2014", "a.jpg", "test"),
        ("val2014", "b.jpg", "restval"),
        ("val2014", "c.jpg", "val"),
        ("train2014", "a.jpg", "train"),
    ]
    files = images(*(f"{folder}/{name}" for folder, name, _ in rows))
    files["dataset_snaps.json"] = karpathy(*rows)
    files["dataset_other.json"] = karpathy((None, "elsewhere.jpg", "train"))
    samples, _ = checked(lay_out(tmp_path, files) / given)
    assert shown(samples, "split") == {
        "train2014/a.jpg": "train",
        "val2014/a.jpg": "test",
        "val2014/b.jpg": "train",
        "val2014/c.jpg": "validation",
    }
    assert samples["val2014/b.jpg"].captions == ("See b.jpg", "Or b.jpg")
    assert not any(shown(samples, "labels").values())


def test_a_fault_far_into_a_json_table_names_its_line(tmp_path):
    rows = ",\n".join([json.dumps({"file": "a.jpg", "label": "cat"})] * 3 + ["7"])
    lay_out(tmp_path, images("a.jpg") | {"rows.json": f'{{"data": [\n{rows}]}}'})
    with pytest.raises(DataError, match=r"rows\.json, line 5: it is not a JSON object"):
        read(tmp_path)


def test_json_lists_for_each_split_may_repeat_an_image_or_list_its_captions(tmp_path):
    files = images("images/val2014/a.jpg", "images/val2014/b.jpg", "images/train2014/c.jpg")
    files["annotations/snaps_train.json"] = [
        {"caption": "One", "image": "val2014/a.jpg", "image_id": "snap_1"},
        {"caption": "Two", "image": "train2014/c.jpg", "image_id": "snap_3"},
        {"caption": "Three", "image": "val2014/a.jpg", "image_id": "snap_1"},
    ]
    files["annotations/snaps_test.json"] = [{"image": "val2014/b.jpg", "caption": ["Four", "Five"]}]
    samples, _ = checked(lay_out(tmp_path, files))
    assert {name: (each.split, each.captions) for name, each in samples.items()} == {
        "images/train2014/c.jpg": ("train", ("Two",)),
        "images/val2014/a.jpg": ("train", ("One", "Three")),
        "images/val2014/b.jpg": ("test", ("Four", "Five")),
    }


@pytest.mark.parametrize("key", [None, "data", "images", "annotations"])
def test_rows_of_labels_may_lie_inside_an_object(tmp_path, key):
    rows = [{"img": "a.jpg", "category": "cat"}, {"img": "b.jpg", "category": "dog"}]
    files = images("a.jpg", "b.jpg") | {"rows.json": {"version": 1, key: rows} if key else rows}
    samples, _ = checked(lay_out(tmp_path, files))
    assert shown(samples, "labels") == {"a.jpg": ("cat",), "b.jpg": ("dog",)}


NUMBERED = [f"{number:03}.jpg" for number in range(1, 7)]


@pytest.mark.parametrize(
    "stray",
    [
        {"sources.json": [{"file": "001.jpg", "licence": "CC0"}]},
        {"output.json": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5], "score": 0.5}]},
        {"captions_results.json": [{"image_id": 1, "caption": "A cat"}]},
        {"kinds.json": [{"id": 1, "label": "cat"}, {"id": 2, "label": "dog"}]},
        {"kinds.csv": "id,label\n1,cat\n2,dog\n"},
    ],
    ids=lambda stray: next(iter(stray)),
)
def test_other_lists_beside_coco_are_not_tables(tmp_path, stray):
    document = coco(NUMBERED, [{"bbox": [0, 0, 5, 5]}])
    document["images"][0]["caption"] = "A cat"
    _, result = checked(lay_out(tmp_path, images(*NUMBERED) | {"all.json": document} | stray))
    assert result.metadata.input_formats == {"coco"}


def test_a_csv_wins_over_the_same_labels_in_json(tmp_path):
    files = {"labels.csv": "file,label\na.jpg,cat\n", "all.json": [{"file": "a.jpg", "label": 0}]}
    samples, result = checked(lay_out(tmp_path, files | images("a.jpg")))
    assert shown(samples, "labels") == {"a.jpg": ("cat",)}
    assert "all.json was not read" in warnings_of(result)


@pytest.mark.parametrize("name", ["Snap.token.txt", "captions.txt", "results_2013.token"])
def test_numbered_captions_are_plain_text(tmp_path, name):
    lines = 'a.jpg#0\t"Stop , it says\na.jpg#1\tPlayer #2 ; b.jpg\n\nb.jpg#0 A dog\n'
    samples, _ = checked(lay_out(tmp_path, images("snaps/a.jpg", "snaps/b.jpg") | {name: lines}))
    assert shown(samples, "captions") == {
        "snaps/a.jpg": ('"Stop , it says', "Player #2 ; b.jpg"),
        "snaps/b.jpg": ("A dog",),
    }


def test_a_line_without_a_caption_number_is_an_error(tmp_path):
    lay_out(tmp_path, images("a.jpg") | {"a.token.txt": "a.jpg#0\tA cat\nthat sleeps\n"})
    with pytest.raises(DataError, match=r"a\.token\.txt, line 2: it has no image"):
        read(tmp_path)


@pytest.mark.parametrize("is_zipped", [False, True])
def test_numbered_captions_follow_the_lists_beside_them(tmp_path, is_zipped):
    names = ["a.jpg", "b.jpg", "c.jpg", "d.jpg", "unlisted.jpg"]
    files = images(*(f"Snap_Dataset/{name}" for name in names))
    named = [*names, "gone.jpg.1"]
    texts = {
        "Snap8k.token.txt": "".join(f"{name}#0\tDogs run\n" for name in named),
        "Snap8k.lemma.token.txt": "".join(f"{name}#0\tDog run\n" for name in named),
        "Snap_8k.trainImages.txt": "a.jpg\nb.jpg\n",
        "Snap_8k.devImages.txt": "c.jpg\n",
        "Snap_8k.testImages.txt": "d.jpg\n",
        "ExpertAnnotations.txt": "d.jpg\ta.jpg#2\t1\t1\t1\n",
        "CrowdAnnotations.txt": "d.jpg\ta.jpg#2\t0.0\t0\t3\n",
        "readme.txt": "Please cite the paper.\n",
    }
    files |= {f"Snap_text/{name}": text for name, text in texts.items()}
    source = lay_out(tmp_path / "snaps", files)
    if is_zipped:
        source = shutil.make_archive(str(source), "zip", source)
    samples, _ = checked(source)
    assert [each.split for each in samples.values()] == ["train", "train", "validation", "test"]
    assert set(shown(samples, "captions").values()) == {("Dogs run",)}


@pytest.mark.parametrize("given", ["", "kinds.csv"])
@pytest.mark.parametrize(("digits", "suffix"), [(3, ""), (12, ".jpg")])
def test_numbers_get_the_zeros_of_their_files(tmp_path, digits, suffix, given):
    numbers = range(1, 151)
    files = images(*(f"lot/{number:0{digits}}.jpg" for number in numbers))
    files["kinds.csv"] = "id,class\n" + "".join(f"{n}{suffix},kind{n}\n" for n in numbers)
    samples, _ = checked(lay_out(tmp_path, files) / given)
    assert shown(samples, "labels") == {f"lot/{n:0{digits}}.jpg": (f"kind{n}",) for n in numbers}
    assert all(shown(samples, "size").values())


def test_a_number_means_the_file_that_is_spelled_like_it(tmp_path):
    files = images("1.jpg", "01.jpg", "02.jpg") | {"a.csv": "image,class\n1,x\n01,y\n02,z\n"}
    samples, _ = checked(lay_out(tmp_path, files))
    assert shown(samples, "labels") == {"01.jpg": ("y",), "02.jpg": ("z",), "1.jpg": ("x",)}


@pytest.mark.parametrize("names", [("01.jpg", "001.jpg"), ("a/01.jpg", "b/001.jpg")])
def test_a_number_that_fits_two_files_is_not_guessed(tmp_path, names):
    lay_out(tmp_path, images(*names) | {"a.csv": "image,class\n1.jpg,x\n"})
    with pytest.raises(DataError, match="were not found"):
        checked(tmp_path / "a.csv")


def test_each_split_may_have_its_own_number_of_digits(tmp_path):
    files = images("train/001.jpg", "val/01.jpg")
    files |= {"train.csv": "id,class\n1,x\n", "val.csv": "id,class\n1,y\n"}
    samples, _ = checked(lay_out(tmp_path, files))
    assert shown(samples, "labels") == {"train/001.jpg": ("x",), "val/01.jpg": ("y",)}


CODED = images("a.jpg", "b.jpg") | {
    "boxes.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax\n"
    "a,/m/01,0.1,0.6,0.1,0.6\nb,/m/02,0,0.5,0,0.5\nb,/m/03,0,1,0,1\n"
}


@pytest.mark.parametrize("given", ["", "boxes.csv"])
@pytest.mark.parametrize("header", ["", "LabelName,DisplayName\n"])
def test_a_second_file_names_the_codes(tmp_path, header, given):
    names = header + '/m/00,Bat\n/m/01,"Cat, wild"\n/m/02,Bat\n/m/03,Dog\n'
    counts = "/m/01,1\n/m/02,1\n/m/03,1\n"
    lay_out(tmp_path, CODED | {"descriptions.csv": names, "counts.csv": counts})
    samples, result = checked(tmp_path / given)
    assert boxes(samples) == {
        "a.jpg": [("Cat, wild", 10, 5, 60, 30)],
        "b.jpg": [("Bat (/m/02)", 0, 0, 50, 25), ("Dog", 0, 0, 100, 50)],
    }
    assert not warnings_of(result)


def test_codes_stay_if_two_files_name_them_differently(tmp_path):
    files = {"de.csv": "/m/01,Katze\n/m/02,Hund\n", "en.csv": "/m/01,Cat\n/m/02,Dog\n"}
    samples, result = checked(lay_out(tmp_path, CODED | files))
    assert samples["a.jpg"].objects[0].label == "/m/01"
    assert "name the classes differently" in warnings_of(result)


def test_each_of_many_class_folders_may_have_its_own_table(tmp_path):
    header = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\n"
    folders = [f"Final_Training/Images/{number:05}" for number in range(65)]
    folders.append("Final_Test/Images")
    files = images(*(f"{folder}/a.jpg" for folder in folders))
    for number, folder in enumerate(folders):
        files[f"{folder}/GT.csv"] = f"{header}a.jpg;100;50;5;6;40;30;{number}\n"
    samples, _ = checked(lay_out(tmp_path, files))
    assert boxes(samples) == {
        f"{folder}/a.jpg": [(str(number), 5, 6, 40, 30)] for number, folder in enumerate(folders)
    }
