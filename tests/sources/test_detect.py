"""Which source reads an input, and how rows find their images."""

import random

import pytest

import beam_pipeline
from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset.samples import to_row
from beam_pipeline.errors import DataError
from beam_pipeline.sources.joining import join
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.rows import AnnotationRow, FileEntry
from beam_pipeline.sources.scan_result import Diagnostics
from tests.support.annotated import (
    BOX_SETS,
    TRUE_BOXES,
    box_set,
    boxes,
    coco,
    images,
    lay_out,
    read,
    results,
    shown,
    voc_xml,
)

PETS = images("cats/a.jpg", "dogs/b.jpg")


@pytest.mark.parametrize(
    "stray",
    [
        {"prices.csv": "id,price\n1,2.5\n"},
        {"old.csv": "file,label\ngone.jpg,cat\n"},
        {"info.json": {"images": 2}},
        {"other.json": coco(["gone.jpg"], [])},
        {"pom.xml": "<project/>"},
        {"cats/a.xml": voc_xml()},
        {"train.yaml": "names: [a, b]"},
    ],
)
def test_class_folders_with_a_stray_file_stay_class_folders(tmp_path, stray):
    samples, scan_result = read(lay_out(tmp_path, PETS | stray | {"notes.txt": "0 1 2 3 4"}))
    assert shown(samples, "labels") == {"cats/a.jpg": ("cats",), "dogs/b.jpg": ("dogs",)}
    assert (scan_result.metadata.input_formats, scan_result.diagnostics.ignored.total()) == (
        {"folders"},
        2,
    )


def test_a_file_that_was_not_read_is_mentioned(tmp_path):
    source = lay_out(tmp_path / "in", PETS | {"cats/a.xml": voc_xml()})
    [warning] = beam_pipeline.convert(source, tmp_path / "out").warnings
    assert "cats/a.xml" in warning and "--input_format voc" in warning
    assert list(read(source, input_format="voc")[0]) == ["cats/a.jpg"]


def test_class_folders_with_a_table_of_their_images_need_a_flag(tmp_path):
    lay_out(tmp_path, PETS | {"best.csv": "file,label\ncats/a.jpg,cute\n"})
    with pytest.raises(
        DataError, match=r"(?s)best\.csv.*--input_format=table.*--input_format=folders"
    ):
        read(tmp_path)
    assert shown(read(tmp_path, input_format="table")[0], "labels") == {"cats/a.jpg": ("cute",)}
    assert len(read(tmp_path, input_format="folders")[0]) == 2


def test_two_formats_or_two_tables_need_a_choice(tmp_path):
    box_set(tmp_path, "voc"), box_set(tmp_path, "table")
    with pytest.raises(DataError, match=r"2 ways: voc .* table"):
        read(tmp_path)
    lay_out(tmp_path, {"more.csv": "a.jpg,cat"})
    with pytest.raises(DataError, match=r"boxes\.csv, .*more\.csv"):
        read(tmp_path, input_format="table")


KAGGLE = images("train_images/1.jpg", "test_images/1.jpg") | {
    "train.csv": "id,age,label\n1,3,cat\n",
    "test.csv": "id,age\n1,4\n",
    "sample_submission.csv": "id,label\n1,dog\n",
}


def test_a_table_for_each_split(tmp_path):
    samples, _ = read(lay_out(tmp_path, KAGGLE), label_column="label")
    assert {name: (each.split, each.labels) for name, each in samples.items()} == {
        "train_images/1.jpg": ("train", ("cat",)),
        "test_images/1.jpg": ("test", ()),
    }


def test_a_test_table_without_the_label_gets_none(tmp_path):
    assert read(lay_out(tmp_path, KAGGLE))[0]["test_images/1.jpg"].labels == ()


def test_splits_divides_a_train_table(tmp_path):
    samples, _ = read(lay_out(tmp_path, KAGGLE), splits="train:0.8,validation:0.2")
    assert shown(samples, "split") == {"train_images/1.jpg": None, "test_images/1.jpg": "test"}


def test_a_folder_that_happens_to_be_called_dev_is_no_split(tmp_path):
    lay_out(tmp_path, images("dev/a.jpg") | {"dev/t.csv": "a.jpg,cat"})
    assert read(tmp_path / "dev/t.csv")[0]["a.jpg"].split is None


def test_bare_names_are_found_in_several_folders(tmp_path):
    files = images("images_1/a.jpg", "images_2/b.jpg", "images_1/c.jpg", "images_2/c.jpg")
    samples, _ = read(lay_out(tmp_path, files | {"t.csv": "id,label\na,x\nb,y\nc,z\n"}))
    assert samples.pop("c").problem[0] == "ambiguous"
    assert shown(samples, "labels") == {"images_1/a.jpg": ("x",), "images_2/b.jpg": ("y",)}


def test_a_split_column_tells_files_of_one_name_apart(tmp_path):
    table = {"t.csv": "id,label,split\n1,x,train\n1,y,test\n"}
    samples, _ = read(lay_out(tmp_path, images("train/1.jpg", "test/1.jpg") | table))
    assert shown(samples, "labels") == {"train/1.jpg": ("x",), "test/1.jpg": ("y",)}


@pytest.mark.parametrize("old", ["gs://far/img/", "/home/ann/img/", "C:\\img\\", "https://x/img/"])
@pytest.mark.parametrize("copy", ["", "img/"])
def test_image_root_re_roots(tmp_path, old, copy):
    names = [f"{copy}cats/1.jpg", f"{copy}dogs/1.jpg"]
    lay_out(tmp_path, {"t.csv": f"{old}cats/1.jpg,cat\n{old}dogs/1.jpg,dog\n"})
    samples, _ = read(tmp_path / "t.csv", image_root=lay_out(tmp_path / "copy", images(*names)))
    assert shown(samples, "labels") == dict(zip(names, [("cat",), ("dog",)], strict=True))


def test_two_addresses_that_were_copied_to_one_file_are_rejected(tmp_path):
    text = "gs://far/cats/1.jpg,cat\ngs://far/dogs/1.jpg,dog\ngs://far/dogs/2.jpg,dog\n"
    lay_out(tmp_path, images("1.jpg", "2.jpg") | {"t.csv": text})
    samples, _ = read(tmp_path / "t.csv", image_root=tmp_path)
    assert (samples["1.jpg"].problem[0], samples["2.jpg"].problem) == ("ambiguous", None)


def test_a_wrong_image_root_shows_the_paths_tried(tmp_path):
    lay_out(tmp_path, {"t.csv": "gs://far/cats/1.jpg,cat\n"})
    with pytest.raises(DataError, match=f"(?s)  {tmp_path}/x/cats/1.jpg\n.*--image_root"):
        read(tmp_path / "t.csv", image_root=tmp_path / "x")


@pytest.mark.parametrize("name", ["../private.jpg", "x/../../private.jpg", "..\\private.jpg"])
@pytest.mark.parametrize("rows_before", [0, 40])
def test_a_path_may_not_climb_out_unless_allowed(tmp_path, name, rows_before):
    inside = [f"{number}.jpg" for number in range(rows_before)]
    lay_out(tmp_path / "set", images(*inside) | {"t.csv": ",cat\n".join([*inside, name, ""])})
    lay_out(tmp_path, images("private.jpg"))
    with pytest.raises(DataError, match=f"line {rows_before + 1}: .*\n.*--allow_outside_root"):
        read(tmp_path / "set/t.csv")
    samples, _ = read(tmp_path / "set/t.csv", allow_outside_root=True)
    assert str(tmp_path / "private.jpg") in shown(samples, "uri").values()


def test_a_table_in_a_bucket_may_not_name_local_files(tmp_path, fake_bucket):
    lay_out(tmp_path, images("private.jpg"))
    fake_bucket.put("set/a.jpg", b"x")
    fake_bucket.put("set/t.csv", f"gs://bucket/set/a.jpg,x\n{tmp_path}/private.jpg,x\n")
    with pytest.raises(DataError, match=r"line 2: .*local file"):
        read("gs://bucket/set/t.csv")


def test_a_name_is_corrected_only_to_a_file_that_no_other_row_names(tmp_path):
    files = images("A.JPG", "b.png", "c.png", "e\u0301.jpg")
    text = "a.jpg,1\nb.jpg,2\nc.png,3\nc.jpg,4\né.jpg,5\n"
    samples, scan_result = read(lay_out(tmp_path, files | {"t.csv": text}))
    labels = {name: each.labels[0] for name, each in samples.items() if each.version}
    assert labels == {"A.JPG": "1", "b.png": "2", "c.png": "3", "e\u0301.jpg": "5"}
    assert "c.jpg" in samples and scan_result.diagnostics.repairs == {"file_name_corrected": 3}


@pytest.mark.parametrize("name", BOX_SETS)
def test_samples_do_not_depend_on_the_order_of_arrival(tmp_path, name, monkeypatch):
    folder, options = box_set(tmp_path, name)
    expected, _ = read(folder, **options)
    monkeypatch.setattr(annotation_files, "_ROWS_TO_HOLD", 1)
    config = Config(input=folder, output="/nowhere", **options).view(SourceOptions)
    items = [i for i in results(config) if isinstance(i, AnnotationRow | FileEntry)]
    of_a = [item for item in items if item.key == b"a"]
    for seed in range(10):
        random.Random(seed).shuffle(of_a)
        assert list(join.join(of_a, config, Diagnostics())) == [to_row(expected["a.jpg"])]


@pytest.mark.parametrize("name", BOX_SETS)
def test_in_a_bucket_every_image_has_its_version_from_a_listing(
    tmp_path, fake_bucket, name, monkeypatch
):
    monkeypatch.setattr("beam_pipeline.sources.listing._NAMES_BEFORE_SPLITTING", (2, 2))
    folder, options = box_set(tmp_path, name)
    samples, _ = read(fake_bucket.upload(folder, "set"), **options)
    assert boxes(samples) == TRUE_BOXES
    assert all(shown(samples, "version").values())


def test_addresses_cost_one_request_each(tmp_path, fake_bucket, fake_gcs):
    names = [f"{kind}/{number}.jpg" for kind in ("cats", "dogs") for number in range(30)]
    url = fake_bucket.upload(lay_out(tmp_path / "in", images(*names)), "test")
    lay_out(tmp_path, {"t.csv": "".join(f"{url}/{name},{name[:3]}\n" for name in names)})
    fake_gcs.requests.clear()
    assert beam_pipeline.convert(tmp_path / "t.csv", tmp_path / "out").splits["train"].count == 60
    assert len(fake_gcs.requests) <= 60 + 3


def test_addresses_in_a_bucket_that_may_not_be_listed(tmp_path, fake_bucket, fake_gcs):
    url = fake_bucket.upload(lay_out(tmp_path / "in", images("a.jpg")), "set")
    lay_out(tmp_path, {"t.csv": f"{url}/a.jpg,cat\n"})
    fake_gcs.fault = lambda request: 403 if request.action == "list" else None
    assert beam_pipeline.convert(tmp_path / "t.csv", tmp_path / "out").counts.written == 1


def test_plain_folders_cost_few_requests(tmp_path, fake_bucket, fake_gcs):
    names = [f"{split}/{kind}/a.jpg" for split in ("train", "val", "test") for kind in range(30)]
    url = fake_bucket.upload(lay_out(tmp_path, images(*names)), "set")
    fake_gcs.requests.clear()
    assert len(read(url)[0]) == 90
    assert len(fake_gcs.requests) <= 6


def test_metadata_is_found_past_the_first_page_of_a_listing(tmp_path):
    files = {f"{number:04d}.jpg": b"x" for number in range(1100)}
    samples, _ = read(lay_out(tmp_path, files | {"metadata.csv": "file_name,label\n1099,cat\n"}))
    assert shown(samples, "labels") == {"1099.jpg": ("cat",)}
