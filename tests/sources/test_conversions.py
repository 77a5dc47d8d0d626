"""Annotated sets from the input to the records and stats.json."""

import pytest
from PIL import Image

from beam_pipeline import convert
from beam_pipeline.errors import DataError
from tests.support.annotated import box_set, coco, images, lay_out, voc_xml
from tests.support.images import encoded, photo
from tests.support.records import by_name, pixels, read_list, read_records


def test_boxes_reach_records_and_stats(tmp_path):
    source, _ = box_set(tmp_path / "in", "automl")
    stats = convert(source, out := tmp_path / "out", image_size=100)
    records = by_name(read_records(out))
    a = records["a.jpg"]
    assert a["image/object/class/text"] == [b"cat", "café".encode()]
    assert a["image/object/class/label"] == [2, 1]
    # 100 x 50 pixels, padded: 25 black rows above.
    assert a["image/object/bbox/ymin"] == pytest.approx([0.3, 0.35])
    assert a["image/object/area"] == pytest.approx([50 * 25, 70 * 35])
    assert not [key for key in records["c.jpg"] if "object" in key or "class" in key]
    assert (stats.classes, stats.object_ids, stats.max_objects) == (["café", "cat"], [1, 2], 2)
    assert stats.splits["train"].object_counts == {"café": 2, "cat": 1}
    assert 'id: 2\n  name: "cat"' in (out / "label_map.pbtxt").read_text()


def test_missing_images_and_images_in_two_splits(tmp_path):
    box = "cat,0,0,,,.5,.5,,\n"
    table = f"TRAIN,a.jpg,{box}TEST,a.jpg,{box}TRAIN,b.jpg,{box}TRAIN,gone.jpg,{box}"
    source = lay_out(tmp_path / "in", images("a.jpg", "b.jpg", "c.jpg") | {"t.csv": table})
    stats = convert(source, out := tmp_path / "out", max_rejected=1)
    assert [(row["id"], row["reason"]) for row in read_list(out, "rejected")] == [
        ("gone.jpg", "missing")
    ]
    assert {name: split.object_counts for name, split in stats.splits.items()} == {
        "train": {"cat": 1},
        "test": {"cat": 1},
    }
    assert stats.repairs == {"image_in_two_splits": 1}
    assert "a.jpg" in stats.warnings[0] and "c.jpg" in stats.warnings[1]


def test_kept_columns_are_typed_by_all_their_values(tmp_path):
    table = "id,label,age,kg,zip,land\na,x,3,2,01234,NA\nb,y,NA,2.5,99999,DE\n"
    source = lay_out(tmp_path / "in", images("a.jpg", "b.jpg") | {"t.csv": table})
    stats = convert(source, tmp_path / "out", keep_columns="age,kg,zip,land")
    kept = {
        name: {key[13:]: value[0] for key, value in record.items() if "/column/" in key}
        for name, record in by_name(read_records(tmp_path / "out")).items()
    }
    assert kept == {
        "a.jpg": {"age": 3, "kg": 2.0, "zip": b"01234", "land": b"NA"},
        "b.jpg": {"kg": 2.5, "zip": b"99999", "land": b"DE"},
    }
    assert [stats.features[f"image/column/{n}"].dtype for n in ("age", "kg")] == ["int64", "float"]


def test_detection_sets_are_stratified_by_their_rarest_class(tmp_path):
    names = [f"{number}.jpg" for number in range(64)]
    rows = [f"{name},common,0,0,,,1,1,,\n" for name in names]
    rows += [f"{name},rare{number // 2},0,0,,,1,1,,\n" for number, name in enumerate(names[:24])]
    files = {name: encoded(photo(seed)) for seed, name in enumerate(names)}
    source = lay_out(tmp_path / "in", files | {"t.csv": "".join(rows)})
    stats = convert(source, tmp_path / "out", splits="train:0.5,test:0.5", image_size=8)
    assert stats.splits["test"].object_counts == {"common": 32} | {f"rare{n}": 1 for n in range(12)}


def test_a_changed_class_mask_makes_a_different_data_set(tmp_path):
    def mask(value):
        return encoded(Image.new("L", (100, 50), value), "PNG")

    files = images("images/a.jpg", "images/b.jpg") | {"masks/a_mask.png": mask(4)}
    source, out = lay_out(tmp_path / "in", files), tmp_path / "out"
    options = {"class_masks": source / "masks", "max_rejected": 1, "overwrite": True}
    stats = convert(source, out, image_size=10, **options)
    assert (stats.classes, stats.rejects, stats.options["fit"]) == ([], {"no_class_mask": 1}, "pad")
    convert(lay_out(source, {"masks/a_mask.png": mask(9)}), out, image_size=10, **options)
    [record] = read_records(out)
    assert set(pixels(record, "image/segmentation/class/encoded").ravel()) == {9, 255}


CORNERS = coco(["a.jpg"], [{"bbox": [60, 30, 90, 45]}])
GOOD = {"c.json": coco(["a.jpg"], [{"bbox": [1, 2, 3, 4]}])}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"t.csv": "a.jpg,cat,10,5,,,60,30,,"}, {}, "1 of 1 boxes .* Pixels may stand"),
        ({"c.json": CORNERS}, {}, "corners where sizes belong"),
        ({"a.xml": voc_xml(("cat", 0.1, 0.1, 0.5, 0.5))}, {}, "within its first pixel"),
        (GOOD, {"class_names": "dog"}, "the class 'cat'"),
        (GOOD, {"layout": "kaggle", "image_size": 8}, "has boxes, and --layout kaggle"),
        (GOOD, {"include": "masks"}, "asks for masks"),
        ({"a.xml": voc_xml(("cat", 1, 2, 3, 4))}, {"keep_category_ids": True}, "no COCO id"),
    ],
)
def test_refusals(tmp_path, files, options, message):
    with pytest.raises(DataError, match=message):
        convert(lay_out(tmp_path / "in", images("a.jpg") | files), tmp_path / "out", **options)
    assert not (tmp_path / "out" / "stats.json").exists()
