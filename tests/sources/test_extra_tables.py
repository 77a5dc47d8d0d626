"""--table, and the lists and tables that hold an input's splits or labels."""

import pickle
import shutil

import pytest

from beam_pipeline.errors import DataError
from beam_pipeline.sources.joining import losses
from beam_pipeline.sources.joining.table_rows import TableRow
from beam_pipeline.stops import StopError
from tests.support.annotated import IMAGE, boxes, checked, images, lay_out, shown
from tests.support.stops import way_with

PETS = images("cat/a.jpg", "cat/b.jpg", "dog/c.jpg")
FACES = images(*(f"faces/00000{number}.jpg" for number in range(1, 5)))
PARTITION = "000001.jpg 0\n000002.jpg 0\n000003.jpg 1\n000004.jpg 2\n"
ATTRIBUTES = (
    "4\nBald Young\n000001.jpg  1 -1\n000002.jpg -1  1\n000003.jpg  1  1\n000004.jpg -1 -1\n"
)
VOC = (
    "<annotation><object><name>cat</name><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30</xmax>"
    "<ymax>40</ymax></bndbox></object></annotation>"
)


def joined(tmp_path, files, tables, source="", **options):
    root = lay_out(tmp_path / "in", files)
    lay_out(tmp_path, tables)
    return checked(root / source, table=[tmp_path / name for name in tables], **options)


def column(samples, field):
    return list(shown(samples, field).values())


def warnings_of(result):
    return " ".join([*losses.warnings(result.diagnostics), *result.diagnostics.warnings])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "file,stage,who\na.jpg,train,x\nb.jpg,val,y\nc.jpg,test,x\nd.jpg,test,x"),
        ("t.csv", "image_id,partition\na,0\nb,1\nc,2\n"),
        ("t.csv", "a,train\nb,val\nc,test\n"),
        (
            "t.tsv",
            "C:\\old\\cat\\a.jpg\ttrain\nC:\\old\\cat\\b.jpg\tval\nC:\\old\\dog\\c.jpg\ttest",
        ),
        ("t.jsonl", "\n".join(f'{{"id": "{n}", "split": {i}}}' for i, n in enumerate("abc"))),
        ("eval_partition.txt", "a.jpg 0\nb.jpg 1\nc.jpg 2\n"),
        ("t.txt", "# A note.\n#name set\na train\nb  dev\nc test\n"),
    ],
)
def test_a_table_gives_splits_and_adds_no_image(tmp_path, name, content):
    samples, result = joined(tmp_path, PETS, {name: content})
    assert column(samples, "split") == ["train", "validation", "test"]
    assert column(samples, "labels") == [("cat",), ("cat",), ("dog",)]
    assert not warnings_of(result)


@pytest.mark.parametrize(
    "files",
    [
        images("a.jpg", "b.jpg") | {"a.xml": VOC, "b.xml": VOC},
        images("images/a.jpg", "images/b.jpg") | {f"labels/{n}.txt": "0 .5 .5 .2 .2" for n in "ab"},
        images("a.jpg", "b.jpg") | {"x.csv": "file,label\na.jpg,cat\nb.jpg,dog\n"},
        images("a.jpg", "b.jpg")
        | {
            "x.json": {
                "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
                "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}],
                "categories": [{"id": 1, "name": "cat"}],
            }
        },
    ],
    ids=["voc", "yolo", "table", "coco"],
)
def test_flags_apply_to_the_table_that_has_the_column(tmp_path, files):
    tables = {"identity.txt": "a.jpg 7\nb.jpg 8\n", "t.csv": "id,age,caption\na,3,Hi\nb,4,Ho\n"}
    flags = {"group_by": "identity", "folds": 2, "keep_columns": "age"}
    samples, _ = joined(tmp_path, files, tables, **flags)
    assert column(samples, "group") == ["7", "8"]
    assert column(samples, "columns") == [(("age", "3"),), (("age", "4"),)]
    assert column(samples, "captions") == [("Hi",), ("Ho",)]
    assert samples["images/a.jpg" if "images/a.jpg" in files else "a.jpg"].labels in ((), ("cat",))


@pytest.mark.parametrize("flags", [{}, {"path_pattern": "{label}/*"}])
def test_labels_replace_those_of_folders(tmp_path, flags):
    tables = {"t.txt": "a.jpg maine coon\nb.jpg manx\n"}
    samples, result = joined(tmp_path, PETS, tables, **flags)
    assert column(samples, "labels") == [("maine coon",), ("manx",), ()]
    assert "dog/c.jpg" in warnings_of(result)


def test_folders_in_a_table_tell_equal_names_apart(tmp_path):
    files = images("x/1.jpg", "y/1.jpg", "x/2.jpg")
    tables = {"t.csv": "path,label\nold/y/1.jpg,b\nold/x/1.jpg,a\nold/y/2.jpg,c\n"}
    samples, _ = joined(tmp_path, files, tables)
    assert shown(samples, "labels") == {"x/1.jpg": ("a",), "x/2.jpg": (), "y/1.jpg": ("b",)}
    with pytest.raises(DataError, match=r"t.csv, line 2: 1.jpg may be .*x/1.jpg or .*y/1.jpg"):
        joined(tmp_path, files, {"t.csv": "path,label\n1.jpg,a\n"})


@pytest.mark.parametrize(
    ("tables", "flags", "message"),
    [
        ({"split.txt": "a.jpg 0\nb.jpg 1\nc.jpg 1"}, {}, "split.txt numbers its splits 0, 1"),
        ({"t.csv": "file,label\nx.jpg,a\ny.jpg,b"}, {}, "t.csv names only 0 of the 3 images"),
        ({"t.csv": "file,label\na.jpg,a"}, {}, "2 of 3 images are not in .*t.csv"),
        ({"t.txt": "a.jpg train", "u.txt": "a.jpg test"}, {}, "t.txt, line 1 .* train.*u.txt"),
        ({"t.txt": "a.jpg x", "u.txt": "a.jpg y"}, {}, "t.txt labels cat/a.jpg as x, and .*u.txt"),
        (
            {"t.csv": "id,age\na,1", "u.csv": "id,age\na,2"},
            {"keep_columns": "age"},
            "t.csv with .*u.csv gives .* both '1' and '2'",
        ),
        ({"t.csv": "id,age\na,1"}, {"keep_columns": "size"}, "No table has the column 'size'"),
        ({"t.csv": "id,age,sex\na,1,f"}, {}, "t.csv.*age, sex"),
        ({"t.csv": ""}, {}, "t.csv is empty"),
    ],
)
def test_a_doubtful_table_does_not_pass(tmp_path, tables, flags, message):
    with pytest.raises(DataError, match=message):
        joined(tmp_path, PETS, tables, **flags)


def test_a_number_may_lack_the_zeros_of_its_image(tmp_path):
    files = images("001.jpg", "012.jpg") | {"t.csv": "id,label\n1,owl\n12,wren\n"}
    samples, _ = checked(lay_out(tmp_path, files), table=tmp_path / "t.csv")
    assert column(samples, "labels") == [("owl",), ("wren",)]


def test_a_row_stays_a_table_row_on_another_worker():
    row = TableRow("a.jpg", labels=("cat",))
    copy = pickle.loads(pickle.dumps(row))
    assert (type(copy), copy) == (TableRow, row)


def test_a_table_in_an_archive_is_joined_and_an_edit_shows_in_update(tmp_path, cli):
    lay_out(tmp_path / "in", FACES | {"list_eval_partition.txt": PARTITION})
    archive = shutil.make_archive(tmp_path / "faces", "zip", tmp_path / "in")
    output = tmp_path / "out"
    stopped = cli("convert", archive, output)
    assert "4 images (2 train, 1 validation, 1 test), no classes" in stopped.stderr
    labels = tmp_path / "labels.txt"
    labels.write_text("000001 owl\n000002 owl\n000003 owl\n000004 owl\n")
    converted = cli(*way_with("--table", stopped.stderr), "--table", labels)
    assert converted.returncode == 0, converted.stderr
    labels.write_text("000001 owl\n000002 wren\n000003 owl\n000004 owl\n")
    updated = cli("update", output)
    assert updated.returncode == 0, updated.stderr
    assert "wren" in (output / "stats.json").read_text()


@pytest.mark.parametrize(
    "files",
    [
        {"list_eval_partition.txt": PARTITION, "list_attr.txt": ATTRIBUTES},
        {
            "Eval/list_eval_partition.txt": PARTITION,
            "Anno/list_attr.txt": ATTRIBUTES,
            "Anno/identity.txt": "000001.jpg 28\n000002.jpg 29\n000003.jpg 86\n000004.jpg 58\n",
            "Anno/list_bbox.txt": "4\nimage_id x_1 y_1 width height\n000001.jpg 95 7 22 31\n",
        },
        {
            "list_eval_partition.csv": "image_id,partition\n" + PARTITION.replace(" ", ","),
            "list_attr.csv": "image_id,Bald,Young\n"
            + "\n".join(",".join(line.split()) for line in ATTRIBUTES.splitlines()[2:]),
            "list_bbox.csv": "image_id,x_1,y_1,width,height\n000001.jpg,95,7,22,31\n",
        },
    ],
    ids=["two lists", "as published", "as on Kaggle"],
)
def test_a_partition_is_offered_with_the_attributes(tmp_path, files):
    with pytest.raises(StopError) as stop:
        checked(lay_out(tmp_path, FACES | files))
    assert "(2 train, 1 validation, 1 test), 2 classes (Bald, Young)" in stop.value.message
    assert "4 validation" not in stop.value.message


def test_a_lone_csv_of_codes_is_no_table_of_labels(tmp_path):
    table = "image_id,partition\n" + PARTITION.replace(" ", ",")
    with pytest.raises(StopError, match=r"1 test\), no classes"):
        checked(lay_out(tmp_path, FACES | {"list_eval_partition.csv": table}))


def test_a_partition_of_more_images_than_the_inventory_holds_is_offered(tmp_path):
    names = [f"{number:06}.jpg" for number in range(2400)]
    codes = [0] * 2200 + [1] * 100 + [2] * 100
    lines = "".join(f"{name} {code}\n" for name, code in zip(names, codes, strict=True))
    root = lay_out(tmp_path, dict.fromkeys(names, b"x") | {"subsets.txt": lines})
    with pytest.raises(StopError, match="--table"):
        checked(root)
    samples, _ = checked(root, table=root / "subsets.txt")
    assert column(samples, "split") == ["train"] * 2200 + ["validation"] * 100 + ["test"] * 100


@pytest.mark.parametrize(
    "files",
    [
        PETS | {"info/meta.csv": "file,photographer\na.jpg,x\nb.jpg,y\nc.jpg,x\n"},
        PETS | {"sources.txt": "name author year\na x 2001\nb y 2002\nc x 2001\n"},
        FACES | {"train_split.txt": PARTITION[:26], "eval_split.txt": PARTITION[26:]},
        FACES | {"labels.txt": PARTITION},
    ],
)
def test_ordinary_files_cause_no_question(tmp_path, files):
    samples, _ = checked(lay_out(tmp_path, files))
    assert all(column(samples, "labels"))


LISTS = {
    "annotations/trainval.txt": "a_1 1 1 1\nb_1 2 1 2\n",
    "annotations/test.txt": "a_2 1 1 1\n",
}
LISTED = images("images/a_1.jpg", "images/a_2.jpg", "images/b_1.jpg") | LISTS


def test_split_lists_may_have_more_columns(tmp_path):
    xmls = {"annotations/xmls/a_1.xml": VOC, "annotations/xmls/b_1.xml": VOC}
    samples, _ = checked(lay_out(tmp_path, LISTED | xmls))
    assert column(samples, "split") == [None, "test", None]


def test_split_lists_that_hold_the_only_labels_are_offered(tmp_path):
    with pytest.raises(StopError, match=r"\(2 train, 1 test\), 2 classes \(1, 2\)"):
        checked(lay_out(tmp_path, LISTED))


@pytest.mark.parametrize("source", ["", "set.yaml"])
def test_a_yaml_file_names_the_classes_of_lists(tmp_path, source):
    files = images("pics/a.jpg", "pics/b.jpg") | {
        "set.yaml": "train: first.txt\nval: second.txt\nnames: [wren, owl, tit]\n",
        "first.txt": "pics/a.jpg 1\n",
        "second.txt": "pics/b.jpg 0\n",
    }
    samples, result = checked(lay_out(tmp_path, files) / source)
    assert column(samples, "labels") == [("owl",), ("wren",)]
    assert column(samples, "split") == ["train", "validation"]
    assert sorted(result.metadata.declared_classes) == ["owl", "tit", "wren"]


@pytest.mark.parametrize(
    "content",
    [
        {"classes": ["wren", "owl"], "labels": {"a": 1, "b": None}},
        {"classes": None, "labels": {"a": {"label": "owl", "confidence": 1}, "b": None}},
        {"labels": {"a": [1], "b": []}, "classes": ["wren", "owl"]},
    ],
)
def test_fiftyone_labels_are_read(tmp_path, content):
    files = images("data/a.jpg", "data/b.jpg") | {"labels.json": content}
    samples, _ = checked(lay_out(tmp_path, files))
    assert column(samples, "labels") == [("owl",), ()]


def test_fiftyone_boxes_are_no_labels(tmp_path):
    labels = {"a": [{"label": 0, "bounding_box": [0.1, 0.2, 0.5, 0.4]}]}
    files = {"data/a.jpg": IMAGE, "labels.json": {"classes": ["owl"], "labels": labels}}
    samples, _ = checked(lay_out(tmp_path, files))
    assert column(samples, "labels") == [()]
    assert boxes(samples) == {"data/a.jpg": [("owl", 10, 10, 60, 30)]}
