"""A column means the same in every table and every file of records."""

import csv
import json
import random

import pytest

from beam_pipeline import convert
from beam_pipeline.errors import DataError
from beam_pipeline.sources.layout.columns.labels import multi_hot_width
from beam_pipeline.stops import StopError
from tests.support import containers
from tests.support.annotated import boxes, json_lines, lay_out
from tests.support.containers import jpeg, pack, write_parquet
from tests.support.records import read_manifest, read_records, read_stats
from tests.support.stops import way_with, ways_on

IMAGE = jpeg(0, (100, 50))


def named(rows):
    return {f"{number:02d}.jpg": row for number, row in enumerate(rows)}


def image_of(name):
    """Each row has an image of its own, since copies would share a split."""
    return jpeg(int(name[:-4]), (100, 50))


def write_csv(folder, rows):
    lay_out(folder, {name: image_of(name) for name in named(rows)})
    with open(folder / "t.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["file_name", *rows[0]])
        writer.writeheader()
        writer.writerows({"file_name": name} | row for name, row in named(rows).items())
    return folder


def write_jsonl(folder, rows):
    text = json_lines(*({"file_name": name} | row for name, row in named(rows).items()))
    return lay_out(folder, {name: image_of(name) for name in named(rows)} | {"t.jsonl": text})


def write_webdataset(folder, rows):
    members = {}
    for name, row in named(rows).items():
        members[name] = image_of(name)
        members[name.replace(".jpg", ".json")] = json.dumps(row | {"url": ""}).encode()
    return pack(folder / "00000.tar", members)


def records_writer(write, file_name):
    def write_records(folder, rows):
        with_images = [
            {"image": image_of(name), "id": name} | row for name, row in named(rows).items()
        ]
        return write(folder / file_name, with_images).parent

    return write_records


WRITERS = {
    "csv": write_csv,
    "jsonl": write_jsonl,
    "webdataset": write_webdataset,
    "parquet": records_writer(containers.write_parquet, "t.parquet"),
    "tfrecord": records_writer(containers.write_tfrecord, "t.tfrecord"),
    "array_record": records_writer(containers.write_array_record, "t.array_record"),
}


@pytest.fixture(params=WRITERS)
def read_rows(request, tmp_path, read):
    def read_rows(rows, **options):
        return read(WRITERS[request.param](tmp_path / "in", rows), **options)

    return read_rows


def column(result, field):
    return [getattr(sample, field) for sample in result[0].values()]


def offered(error):
    return [" ".join(way[1:]) for way in ways_on(error.value.message)]


@pytest.mark.parametrize("name", ["split", "Subset"])
def test_a_column_names_the_split(read_rows, name):
    rows = [{"label": "a", name: split} for split in ("train", "val", "TEST", "")]
    assert column(read_rows(rows), "split") == ["train", "validation", "test", None]
    assert column(read_rows(rows, split_column="none"), "split") == [None] * 4


def test_an_unknown_split_stops_and_a_column_of_other_things_does_not(read_rows):
    with pytest.raises(StopError, match="'holdout'") as error:
        read_rows([{"label": "a", "split": split} for split in ("train", "holdout")])
    assert offered(error) == ["--split_column=none"]
    assert column(read_rows([{"label": "a", "dataset": "coco"}]), "split") == [None]


def test_multi_hot_lists_are_several_labels(read_rows):
    rows = [{"labels": bits} for bits in ([1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0])]
    result = read_rows(rows)
    assert column(result, "labels") == [("0", "2"), ("1",), ()]
    named_result = read_rows(rows, class_names="sea,sky,sun,unused")
    assert column(named_result, "labels") == [("sea", "sun"), ("sky",), ()]


def test_a_separator_divides_a_text_of_labels(read_rows):
    result = read_rows([{"label": "sea|sky"}, {"label": "sun"}], label_separator="|")
    assert column(result, "labels") == [("sea", "sky"), ("sun",)]


def test_lists_of_class_numbers_stay_what_they_are(read_rows):
    rows = [{"labels": numbers} for numbers in ([0, 1], [1], [0])]
    assert column(read_rows(rows), "labels") == [("0", "1"), ("1",), ("0",)]


@pytest.mark.parametrize(
    ("rows", "are_class_numbers", "width"),
    [
        ([[0, 1], [1, 0]], False, 2),
        ([[0, 1], [1, 0]], True, 0),
        ([[0, 1]], False, 0),
        ([[0, 0, 1], []], True, 3),
        ([[1.0, 0.0, 0.0], [True, False, True], [1, -1, -1]], False, 3),
        ([["[0. 1. 0.]"], [b"0 1 1"]], False, 3),
        ([["1,0"], ["0,0"]], False, 0),
        ([[0], [1]], False, 0),
        ([[0, 1, 1], [0, 1, 2]], False, 0),
    ],
)
def test_which_lists_are_multi_hot(rows, are_class_numbers, width):
    assert multi_hot_width(rows, are_class_numbers) == width


def test_a_later_row_that_is_not_multi_hot_is_an_error(tmp_path, read):
    rows = [{"labels": [0, 1, 1]}] * 40 + [{"labels": [2]}]
    with pytest.raises(DataError, match=r"record 40: labels is \[2\]"):
        read(WRITERS["parquet"](tmp_path / "in", rows))


AGES = [{"age": 20.25 + 1.5 * min(number, 22)} for number in range(24)]


@pytest.mark.parametrize("count", [5, 24])
def test_measurements_are_no_classes(read_rows, count):
    with pytest.raises(StopError, match="labels in age look like measurements") as error:
        read_rows(AGES[:count], label_column="age")
    assert offered(error)[0] == "--target_column=age --label_column=none"
    kept = read_rows(AGES[:count], label_column="none", target_column="age")
    assert column(kept, "columns")[1] == (("age", "21.75"),) and not any(column(kept, "labels"))
    accepted = read_rows(AGES[:count], label_column="age", accept="fractional_classes")
    assert column(accepted, "labels")[1] == ("21.75",)


def test_whole_numbers_and_a_few_grades_are_classes(read_rows):
    for values in (list(range(24)), [float(number) for number in range(24)]):
        result = read_rows([{"age": value} for value in values], label_column="age")
        assert column(result, "labels") == [(str(number),) for number in range(24)]
    grades = read_rows([{"label": grade} for grade in [0.5, 1.5, 2.5] * 8])
    assert set(column(grades, "labels")) == {("0.5",), ("1.5",), ("2.5",)}


def test_boxes_in_fractions_need_their_format(read_rows):
    rows = [{"label": "cat", "bbox": [0.5, 0.5, 0.25, 0.5]}]
    with pytest.raises(StopError) as error:
        read_rows(rows)
    assert {"--box_format=xywh", "--box_format=cxcywh"} <= set(offered(error))
    result = read_rows(rows, box_format="cxcywh")
    assert boxes(result[0]) == {"00.jpg": [("cat", 37.5, 12.5, 62.5, 37.5)]}


def test_four_named_columns_have_the_format_of_their_names(read_rows):
    rows = [{"label": "cat", "cx": 30, "cy": 20, "w": 10, "h": 8}]
    result = read_rows(rows, box_columns="cx,cy,w,h")
    assert boxes(result[0]) == {"00.jpg": [("cat", 25, 16, 35, 24)]}
    with pytest.raises(StopError, match="--box_format"):
        read_rows([{"label": "cat", "a": 1, "b": 2, "c": 3, "d": 4}], box_columns="a,b,c,d")


def test_fractions_far_into_a_file_stop_too(tmp_path, read):
    rows = [{"bbox": []}] * 40 + [{"bbox": [[0.9, 0.9, 0.2, 0.2]]}]
    with pytest.raises(StopError, match="record 40") as error:
        read(WRITERS["parquet"](tmp_path / "in", rows))
    assert offered(error) == ["--box_format=cxcywh"]


def test_pixel_boxes_stop_only_if_they_look_like_corners(tmp_path, read):
    rng = random.Random(0)
    sized = [[rng.randrange(60), rng.randrange(30), 30, 15] for _ in range(10)]
    source = WRITERS["parquet"](tmp_path / "in", [{"bbox": box} for box in sized])
    corners = [[x, y, x + width, y + height] for x, y, width, height in sized]
    assert [list(each[0].box) for each in column(read(source), "objects")] == corners
    with pytest.raises(StopError, match="look like two corners"):
        read(WRITERS["parquet"](tmp_path / "in", [{"bbox": box} for box in corners]))


@pytest.mark.parametrize(
    ("row", "way"),
    [
        (
            {"label": 1, "xmin": 1, "ymin": 2, "xmax": 3, "ymax": 4},
            "--box_columns=xmin,ymin,xmax,ymax",
        ),
        ({"cat": 1, "dog": 0}, "--label_column=cat,dog"),
        ({"kind": "pug"}, "--label_column=kind"),
    ],
)
def test_keys_that_look_like_annotations_are_not_dropped(tmp_path, read, row, way):
    with pytest.raises(StopError) as error:
        read(WRITERS["parquet"](tmp_path / "in", [row, row]))
    assert offered(error)[0] == way


def test_hugging_faces_class_labels_name_splits_and_multi_hot_positions(tmp_path, read):
    import datasets

    features = {
        "image": datasets.Image(),
        "split": datasets.ClassLabel(names=["test", "train"]),
        "labels": datasets.List(datasets.ClassLabel(names=["sea", "sky", "sun"])),
    }
    row = {"image": {"bytes": IMAGE, "path": "a.jpg"}, "split": 0, "labels": [1, 0, 1]}
    datasets.Dataset.from_list([row], datasets.Features(features)).to_parquet(
        tmp_path / "a.parquet"
    )
    samples, found = read(tmp_path / "a.parquet")
    assert (samples["a.jpg"].split, samples["a.jpg"].labels) == ("test", ("sea", "sun"))
    assert found.metadata.declared_classes == {"sea": 0, "sky": 1, "sun": 2}


def test_the_split_column_and_the_files_name(tmp_path, read):
    def write(name, *splits):
        rows = [{"image": IMAGE, "split": split} for split in splits]
        return write_parquet(tmp_path / "in" / name, rows).parent

    # A column that only repeats the file's name leaves --splits free to divide it.
    assert column(read(write("train.parquet", "train"), splits="train:.5,test:.5"), "split") == [
        None
    ]
    assert column(read(write("train.parquet", "train", "val")), "split") == ["train", "validation"]
    with pytest.raises(StopError, match="named for test, but its column split puts record 0 in"):
        read(write("test.parquet", "train"))
    assert column(read(tmp_path / "in", split_column="none"), "split") == ["test", "train", "train"]


def test_plan_predicts_a_stop_and_the_printed_command_gives_numbers(tmp_path, cli):
    source, output = WRITERS["parquet"](tmp_path / "in", AGES), tmp_path / "out"
    planned = cli("plan", source, "--label_column", "age")
    assert "look like measurements" in planned.stdout + planned.stderr
    stopped = cli("convert", source, output, "--label_column", "age")
    assert stopped.returncode == 1
    assert cli(*way_with("--target_column", stopped.stderr)).returncode == 0
    ages = sorted(record["image/column/age"][0] for record in read_records(output))
    assert ages == [row["age"] for row in AGES] and read_stats(output)["classes"] == []


@pytest.mark.parametrize(
    ("rows", "labels", "captions"),
    [
        ([{"Species": "owl"}, {"Species": "jay"}], [("owl",), ("jay",)], [(), ()]),
        ([{"label": 0, "label_name": "owl"}], [("owl",)], [()]),
        ([{"class": 2.0}, {"class": 10.0}], [("2",), ("10",)], [(), ()]),
        ([{"tags": "['sea', 'sky']"}], [("sea", "sky")], [()]),
        ([{"caption_1": "An owl.", "caption_2": "A bird."}], [()], [("An owl.", "A bird.")]),
        ([{"category": "owl", "description": "It sits."}], [("owl",)], [("It sits.",)]),
    ],
)
def test_names_and_cells_mean_the_same(read_rows, rows, labels, captions):
    result = read_rows(rows)
    assert (column(result, "labels"), column(result, "captions")) == (labels, captions)


@pytest.mark.parametrize(
    ("row", "flag"),
    [({"label": "owl", "category": "bird"}, "label_column"), ({"tags": "a b"}, "label_separator")],
)
def test_what_is_unclear_in_one_is_unclear_in_all(read_rows, row, flag):
    with pytest.raises(DataError, match=f"--{flag}"):
        read_rows([row])


def test_the_same_rows_give_the_same_data_set(tmp_path):
    rows = [
        {"species": "ab"[n % 2], "caption": f"Bird {n}.", "split": "test" if n < 2 else ""}
        | {"age": n, "weight": n / 4, "site": f"s{n // 2}"}
        for n in range(12)
    ]
    options = {"keep_columns": "age,weight", "group_by": "site", "splits": "train:0.6,val:0.4"}
    shards = set()
    for kind in ("csv", "jsonl", "parquet", "tfrecord"):
        out = tmp_path / f"{kind}-out"
        stats = convert(WRITERS[kind](tmp_path / kind, rows), out, image_size=8, **options)
        shards.add(tuple((out / shard.path).read_bytes() for shard in stats.shards))
        found = read_manifest(out)["03.jpg"]
        assert [found[name] for name in ("labels", "group", "age", "weight")] == [
            ["b"],
            "s1",
            3,
            0.75,
        ]
    assert len(shards) == 1


def test_a_flag_names_a_column_in_any_case(read_rows):
    rows = [{"Kind": "pug", "Site ID": "s1"}]
    result = read_rows(rows, label_column="kind", keep_columns="site_id")
    assert column(result, "labels") == [("pug",)]
    assert column(result, "columns") == [(("site_id", "s1"),)]


def test_columns_of_ones_and_zeros_are_classes_and_minus_one_is_no(read_rows):
    rows = [{"young": 1, "bald": -1}, {"young": 1, "bald": 1}, {"young": 0, "bald": 0}]
    result = read_rows(rows, label_column="young,bald")
    assert column(result, "labels") == [("young",), ("bald", "young"), ()]


def test_minus_one_is_a_class_beside_one_alone(read_rows):
    assert column(read_rows([{"label": -1}, {"label": 1}]), "labels") == [("-1",), ("1",)]


def test_a_box_of_one_pixel_is_not_taken_for_fractions(read_rows):
    rows = [{"label": "cat", "bbox": box} for box in ([10, 10, 20, 20], [0, 0, 1, 1])]
    assert boxes(read_rows(rows, box_format="xywh")[0]) == {
        "00.jpg": [("cat", 10, 10, 30, 30)],
        "01.jpg": [("cat", 0, 0, 1, 1)],
    }


def test_a_box_may_be_text_and_has_its_flags(read_rows):
    rows = [{"label": "cat", "bbox": "[1, 2, 30, 40]", "iscrowd": 1, "difficult": 0}]
    [[box]] = column(read_rows(rows, box_format="xyxy"), "objects")
    assert (box.label, box.box, box.crowd, box.difficult) == ("cat", (1, 2, 30, 40), True, False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"label": "cat", "bbox": [1, 2, 3]}, "3 numbers, not 4"),
        ({"label": "", "bbox": [1, 2, 3, 4]}, "the box has no class"),
        ({"label": ["cat", "dog"], "bbox": [1, 2, 3, 4]}, r"boxes \(1\).*classes \(2\)"),
    ],
)
def test_a_bad_box_is_the_same_error_in_all(read_rows, row, message):
    with pytest.raises(DataError, match=message):
        read_rows([row], box_format="xyxy")


@pytest.mark.parametrize("kind", ["jsonl", "webdataset", "parquet"])
@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[1, 2, 3, 4], [5, 6, 7, 8]], "category_name": ["cat", "dog"], "id": [7, 8]},
        [{"bbox": [1, 2, 3, 4], "label": "cat"}, {"bbox": [5, 6, 7, 8], "label": "dog"}],
    ],
)
def test_nested_objects_mean_the_same(tmp_path, read, kind, objects):
    result = read(WRITERS[kind](tmp_path / "in", [{"objects": objects}]), box_format="xywh")
    assert boxes(result[0]) == {"00.jpg": [("cat", 1, 2, 4, 6), ("dog", 5, 6, 12, 14)]}
