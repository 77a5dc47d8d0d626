import io
import json
import random

import pytest

from beam_pipeline.errors import DataError
from beam_pipeline.sources.formats.parsing import json_stream
from tests.support.annotated import boxes, coco, images, lay_out, read, shown

BOX = {"bbox": [10, 5, 50, 25]}
CAT = ("cat", 10, 5, 60, 30)


def one_file(tmp_path, content, **options):
    return read(lay_out(tmp_path, images("a.jpg", "b.jpg") | {"c.json": content}), **options)


@pytest.mark.parametrize(
    "files",
    [
        {"annotations/instances_val2017.json": "val2017/a.jpg"},
        {"annotations/instances_val.json": "images/val/a.jpg"},
        {"valid/_annotations.coco.json": "valid/a.jpg"},
        {"val.json": "images/a.jpg"},
    ],
)
def test_layouts(tmp_path, files):
    [(path, image)] = files.items()
    lay_out(tmp_path, {path: coco(["a.jpg"], [BOX])} | images(image))
    samples, scan_result = read(tmp_path)
    assert boxes(samples) == {image: [CAT]}
    assert (samples[image].split, scan_result.metadata.input_formats) == ("validation", {"coco"})
    assert list(boxes(read(tmp_path / path)[0]).values()) == [[CAT]]


def test_instances_captions_and_keypoints_make_one_sample(tmp_path):
    person = {"name": "cat", "keypoints": ["nose"]}
    files = {
        "instances": coco(["a.jpg"], [BOX, BOX, {"bbox": [1, 2, 3, 4], "category_id": 2}]),
        "captions": coco(["a.jpg"], [{"caption": " A cat.\n"}, {"caption": "A cat."}], []),
        "person_keypoints": coco(["a.jpg"], [BOX | {"keypoints": [20, 10, 2]}], [person]),
    }
    lay_out(tmp_path, {f"annotations/{kind}_train.json": each for kind, each in files.items()})
    samples, scan_result = read(
        lay_out(tmp_path, images("train/a.jpg")), include="captions,keypoints"
    )
    assert boxes(samples) == {"train/a.jpg": [CAT, CAT, ("café", 1, 2, 4, 6)]}
    [sample] = samples.values()
    assert [each.keypoints for each in sample.objects] == [(20, 10, 2), (), ()]
    assert (sample.captions, scan_result.metadata.keypoint_names) == (
        ("A cat.", "A cat."),
        {("nose",)},
    )


def test_categories_with_their_own_keypoints_share_one_list(tmp_path):
    kinds = [{"name": "cat", "keypoints": ["nose"]}, {"name": "car", "keypoints": ["hub", "nose"]}]
    car = BOX | {"category_id": 2, "keypoints": [1, 2, 1, 3, 4, 2]}
    samples, scan_result = one_file(tmp_path, coco(["a.jpg"], [car], kinds), include="keypoints")
    assert scan_result.metadata.keypoint_names == {("nose", "hub")}
    assert samples["a.jpg"].objects[0].keypoints == (3, 4, 2, 1, 2, 1)


def test_keys_in_any_order_and_ids_of_any_kind(tmp_path):
    content = {
        "annotations": [
            BOX | {"image_id": "first", "category_id": "0"},
            BOX | {"image_id": 0.0, "category_id": 90},
        ],
        "categories": [{"id": 90, "name": "zebra"}, {"id": 0, "name": "cat"}],
        "images": [{"id": "first", "file_name": "a.jpg"}, {"id": 0, "file_name": "b.jpg"}],
    }
    samples, scan_result = one_file(tmp_path, content)
    assert boxes(samples) == {"a.jpg": [CAT], "b.jpg": [("zebra", 10, 5, 60, 30)]}
    assert shown(samples, "source_id") == {"a.jpg": None, "b.jpg": 0}
    assert scan_result.metadata.declared_classes == {"zebra": 0, "cat": 1}


def test_an_annotation_of_an_unlisted_image_is_rejected(tmp_path):
    samples, _ = one_file(tmp_path, coco(["a.jpg"], [BOX, BOX | {"image_id": 9}]))
    assert samples["c.json#image_id=9"].problem[0] == "missing"


def test_short_polygons_are_skipped_and_a_box_is_made_from_an_outline(tmp_path):
    shapes = [
        {"segmentation": [[1, 2, 3, 4], [10, 5, 60, 5, 60, 30]]},
        {"segmentation": {"size": [50, 100], "counts": [505, 25, 4470]}, "bbox": []},
    ]
    samples, scan_result = one_file(tmp_path, coco(["a.jpg"], shapes))
    assert boxes(samples) == {"a.jpg": [CAT, ("cat", 10, 5, 11, 30)]}
    assert scan_result.diagnostics.repairs == {"polygon_left_out": 1, "box_made_from_outline": 2}


def test_a_split_whose_images_were_not_downloaded_is_named(tmp_path):
    files = {
        f"annotations/instances_{s}2017.json": coco([f"{s}.jpg"], []) for s in ("train", "val")
    }
    samples, scan_result = read(lay_out(tmp_path, files | images("val2017/val.jpg")))
    assert list(samples) == ["val2017/val.jpg"]
    assert "instances_train2017.json was not read" in scan_result.diagnostics.warnings.pop()


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ({"bbox": [1, 2, float("nan"), 4]}, "nan, not a number"),
        ({"bbox": [1, 2, 3]}, "3 numbers"),
        (BOX | {"category_id": 7}, "category 7 is not in"),
        (BOX | {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "odd number"),
        (BOX | {"segmentation": {"size": [50, 100], "counts": [1, 2]}}, "do not add up"),
        (BOX | {"segmentation": {"size": [50, 100], "counts": "1 2"}}, "damaged"),
        (BOX | {"segmentation": {"size": [10**6, 10**6], "counts": [10**12]}}, "`size`"),
    ],
)
def test_a_malformed_annotation_names_its_location(tmp_path, annotation, cause):
    text = json.dumps(coco(["a.jpg"], [BOX, annotation])).replace('{"image_id"', '\n{"image_id"')
    with pytest.raises(DataError, match=rf"c\.json, line 3, annotations\[1\]: .*{cause}"):
        one_file(tmp_path, text, include="masks")


def test_the_stream_agrees_with_the_standard_parser_wherever_it_is_cut(monkeypatch):
    rng = random.Random(0)
    values = [
        1.25e-7,
        -1234567,
        'a\\"é\U0001f600' * 9,
        None,
        True,
        {"a": [1, {}]},
        [],
        {"id": 10**30},
    ]
    for chunk in range(1, 200):
        monkeypatch.setattr(json_stream, "_CHUNK", chunk)
        lists = {name: rng.choices(values, k=rng.randrange(12)) for name in "abc"}
        text = json.dumps({"n": 1234.5} | lists | {"z": {"x": [1]}}, indent=rng.choice([None, 1]))
        members = json_stream.JsonStream(io.StringIO(text), "f").members()
        assert {name: [value for _, value in items] for name, items in members} == lists


def test_the_training_files_order_of_classes_wins(tmp_path):
    files = {
        "train/_annotations.coco.json": coco(["a.jpg"], [BOX], ("cat", "dog", "bee")),
        "valid/_annotations.coco.json": coco(["b.jpg"], [BOX], ("bee", "ant")),
    }
    _, scan_result = read(lay_out(tmp_path, files | images("train/a.jpg", "valid/b.jpg")))
    places = scan_result.metadata.declared_classes
    assert sorted(places, key=lambda name: (places[name], name)) == ["cat", "dog", "bee", "ant"]


@pytest.mark.parametrize("include", ["boxes,captions", "masks"])
def test_a_file_on_one_line_reads_as_the_same_file_indented(tmp_path, monkeypatch, include):
    """Only on one line are runs of plain boxes decoded at once."""
    monkeypatch.setattr(json_stream, "_CHUNK", 4000)
    rng, names = random.Random(0), [f"{letter}.jpg" for letter in "abc"]
    content = coco(names, [], ("cat", "dog"))
    oddities = [{"area": None}, {"iscrowd": True}, {"image_id": 99}, {"caption": "a cat"}]
    oddities += [{"bbox": ["1", "2", "3", "4"]}, {"bbox": []}, {"image_id": 10**30}]
    outlines = [None, [[1, 2]], [1, 2, 3, 4, 5, 6], [[-1, 2.5, 3, 4, 5, 6]]]
    outlines += [{"size": [50, 100], "counts": [505, 25, 4470]}]
    oddities += [{"segmentation": outline} for outline in outlines]
    content["annotations"] = [
        {
            "image_id": rng.choice(content["images"])["id"],
            "category_id": rng.choice(content["categories"])["id"],
            "bbox": [rng.randrange(9), rng.random(), 3, 4.5],
            "area": rng.choice([0, 7, 2.5]),
            "iscrowd": rng.randrange(2),
            "segmentation": [[1, 2, 30, 4.25, 5, rng.randrange(50)]],
        }
        | (rng.choice(oddities) if rng.random() < 0.02 else {})
        for _ in range(2000)
    ]
    results = []
    for indent in (None, 1):
        path = lay_out(tmp_path / str(indent), images(*names)) / "set.json"
        path.write_text(json.dumps(content, indent=indent))
        samples, _ = read(path, include=include)
        results.append({k: repr((s.objects, s.captions)) for k, s in samples.items()})
    assert results[0] == results[1] and results[0]["a.jpg"].count("Box(") > 500


@pytest.mark.parametrize("objects_held", [1, 7, 1000])
def test_objects_keep_their_order_however_many_are_held(tmp_path, monkeypatch, objects_held):
    monkeypatch.setattr("beam_pipeline.sources.formats.coco._OBJECTS_TO_HOLD", objects_held)
    content = coco(["a.jpg", "b.jpg"], [{"bbox": [left, 0, 1, 1]} for left in range(40)])
    for annotation in content["annotations"][1::2]:
        annotation["image_id"] = content["images"][1]["id"]
    samples, _ = one_file(tmp_path, content)
    lefts = {name: [each.box[0] for each in sample.objects] for name, sample in samples.items()}
    assert lefts == {"a.jpg": list(range(0, 40, 2)), "b.jpg": list(range(1, 40, 2))}


def test_a_byte_in_another_encoding_is_reported_after_a_run_of_items(monkeypatch):
    monkeypatch.setattr(json_stream, "_CHUNK", 4000)
    data = b"[" + b'{"a": 1},' * 5000 + b'{"a": "\xe9"}]'
    stream = json_stream.JsonStream(io.TextIOWrapper(io.BytesIO(data), "utf-8"), "f")
    with pytest.raises(UnicodeDecodeError):
        list(stream.items())
