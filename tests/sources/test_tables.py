import codecs

import pytest

from beam_pipeline.errors import DataError
from tests.support.annotated import (
    BOX_SETS,
    TRUE_BOXES,
    box_set,
    boxes,
    images,
    json_lines,
    lay_out,
    read,
    shown,
)

ABC = images("a.jpg", "b.jpg", "c.jpg")


def table(tmp_path, text, name="t.csv", **options):
    return read(lay_out(tmp_path, ABC | {name: text}) / name, **options)[0]


def european(text):
    return text.replace(",", ";").replace("0.", "0,").replace("5.0", "5,0").replace(";.1", ";,1")


SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: text.replace("\n", "\n\n"),
    "decomposed accent": lambda text: text.replace("é", "e\u0301", 1),
    "no last newline": str.rstrip,
}
TYPED_AS = {
    "semicolons and decimal commas": european,
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "quoted": lambda text: "".join(
        ",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in text.splitlines()
    ),
    "title": lambda text: "Pet images,,,\n,,,\n" + text,
    "sep line": lambda text: "sep=;\n" + european(text),
    "upper case": lambda text: text.replace("filename", "FileName").replace("xmin", "X_Min"),
    "lower case": lambda text: text.replace("TRAIN", "training"),
    "backslashes": lambda text: text.replace("a.jpg", ".\\a.jpg"),
    "empty cells": lambda text: text.replace("\n", ",,\n") + ",,,,\n",
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", BOX_SETS)
def test_every_format_gives_the_same_boxes_however_it_was_saved(tmp_path, name, way):
    folder, options = box_set(tmp_path, name)
    file, text = next(iter(BOX_SETS[name].items()))
    lay_out(folder, {file: SAVED_AS[way](text)})
    if way == "windows-1252" and "é" in text:
        # One accent does not show its encoding.
        with pytest.raises(DataError, match=r"é.*\n.*--encoding=cp1252"):
            read(folder, **options)
        options = {**options, "encoding": "cp1252"}
        lay_out(folder, {file: SAVED_AS[way](text) for file, text in BOX_SETS[name].items()})
    assert boxes(read(folder, **options)[0]) == TRUE_BOXES


@pytest.mark.parametrize("way", TYPED_AS)
@pytest.mark.parametrize("name", ["automl", "table"])
def test_a_table_gives_the_same_boxes_however_it_was_typed(tmp_path, name, way):
    text = TYPED_AS[way](BOX_SETS[name]["boxes.csv"])
    assert boxes(read(lay_out(tmp_path, ABC | {"boxes.csv": text}))[0]) == TRUE_BOXES


def test_an_accent_far_into_a_windows_file(tmp_path):
    text = "file,label\n" + "a.jpg,cat\n" * 9000 + "b.jpg,café\n"
    with pytest.raises(DataError, match=r"utf-8.\n.*'b\.jpg,café':\n.*--encoding=cp1252"):
        table(tmp_path, text.encode("cp1252"))
    assert table(tmp_path, text.encode("cp1252"), encoding="cp1252")["b.jpg"].labels == ("café",)


def test_automl_sets_and_labels(tmp_path):
    samples = table(tmp_path, "validate,a.jpg,cat,7\nb.jpg,3,4\nUNASSIGNED,c.jpg\n")
    assert shown(samples, "split") == {"a.jpg": "validation", "b.jpg": None, "c.jpg": None}
    assert shown(samples, "labels") == {"a.jpg": ("cat", "7"), "b.jpg": ("3", "4"), "c.jpg": ()}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("TRAIN,b.jpg,cat,abc,0.1,,,0.5,0.5,,", "'abc', not a number"),
        ("TRAIN,b.jpg,cat,nan,0.1,,,0.5,0.5,,", "'nan', not a number"),
        ("TRAIN,b.jpg,cat,0.1,0.1,,,0.5,,,", "a corner is missing"),
        ("TRAIN,b.jpg,cat,0.1,0.1", "not a box as AutoML writes it"),
        ("b.jpg,10,20,30,40,50,cat", "not a box as AutoML writes it"),
        ("TRIAN,b.jpg,cat", "the set is 'TRIAN'"),
        ("TRAIN,,cat", "the image is missing"),
        ('TRAIN,b.jpg,"cat\nTRAIN,c.jpg,dog', "quotation marks"),
    ],
)
def test_a_malformed_row_names_its_file_and_line(tmp_path, row, cause):
    with pytest.raises(DataError, match=rf"t\.csv, line 3: .*{cause}"):
        table(tmp_path, f"TRAIN,a.jpg,cat\n\n{row}\n")


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("id,has_cactus\na,1\nb.jpg,0.0\nc,\n", {}, ["1", "0", ""]),
        (",image,label\n0,a.jpg,x\n1,b.jpg,y\n2,c.jpg,x\n", {}, ["x", "y", "x"]),
        ("Bild;Art\na.jpg;x\nb.jpg;y\nBild;Art\nc.jpg;x\n", {}, ["x", "y", "x"]),
        ("image_id,scab,rust\na,1,0\nb,1,1\nc,0,0\n", {}, ["scab", "rust+scab", ""]),
        ("id,labels\na,x y\nb,y\nc,\n", {"label_separator": "space"}, ["x+y", "y", ""]),
        ("id,labels\na,x y\nb,y\nc,\n", {"label_separator": "none"}, ["x y", "y", ""]),
        ("id,tags\na.jpg,x;y\nb.jpg,y;z\nc.jpg,z\n", {"label_separator": ";"}, ["x+y", "y+z", "z"]),
        ("id,labels\na,\"['x', 'y']\"\nb,[]\nc,['x']\n", {}, ["x+y", "", "x"]),
        ("id,label\na,x\nb,y\na,z\nc,x\nc,x\n", {}, ["x+z", "y", "x"]),
        ("id,age,dx\na,3,x\nb,4,y\nc,5,x\n", {"label_column": "DX"}, ["x", "y", "x"]),
        ("id,age,dx\na,3,x\nb,4,y\nc,5,x\n", {"label_column": "none"}, ["", "", ""]),
        ("n,key,label\n1,a,x\n2,b,y\n3,c,x\n", {"image_column": "key"}, ["x", "y", "x"]),
    ],
)
def test_labels(tmp_path, text, options, labels):
    samples = table(tmp_path, text, **options)
    assert list(samples) == list(ABC)
    assert ["+".join(sample.labels) for sample in samples.values()] == labels


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("id,age,dx\na,3,x\n", "--label_column"),
        ("id,label,target\na,x,y\n", "--label_column"),
        ("id,score\na,0.37\n", "--label_column"),
        ("id,labels\na,x y\n", "--label_separator"),
        ("left,right,label\na.jpg,b.jpg,x\n", "--image_column"),
        ('file,bbox\na.jpg,"[1, 2, 3, 4]"\n', "--box_format"),
        ("file,x,y,w,h\na.jpg,.5,.5,.1,.1\n", "--box_format"),
        ("file,label,split\na.jpg,x,holdout\n", "--split_column"),
        ('file,xmin,ymin,xmax,ymax\na.jpg,1,2,"1,234",4\n', "decimal point"),
        ("file,caption\na.jpg,A cat, asleep\n", "quotation marks"),
    ],
)
def test_an_ambiguous_table_says_what_decides(tmp_path, text, flag):
    with pytest.raises(DataError, match=rf"(?s)t\.csv.*\n.*{flag}"):
        table(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("file,class,x1,y1,x2,y2\na.jpg,cat,.1,.1,.6,.6\n", {}),
        ("file,class,ymin,xmin,ymax,xmax\na.jpg,cat,5,10,30,60\n", {}),
        ("file,name,x,y,width,height\na.jpg,cat,10,5,50,25\n", {}),
        ("file,class,x_center,y_center,w,h\na.jpg,cat,.35,.35,.5,.5\n", {}),
        ("file,label,bbox_x,bbox_y,bbox_width,bbox_height,width\na.jpg,cat,10,5,50,25,100\n", {}),
        ('file,class,bbox\na.jpg,cat,"[10.0, 5, 50, 25]"\n', {"box_format": "xywh"}),
        (
            "f,class,a,b,c,d\na.jpg,cat,5,10,30,60\n",
            {"box_columns": "a,b,c,d", "box_format": "yxyx"},
        ),
    ],
)
def test_boxes(tmp_path, text, options):
    assert boxes(table(tmp_path, text, **options)) == {"a.jpg": [("cat", 10, 5, 60, 30)]}


def test_captions_splits_groups_and_kept_columns(tmp_path):
    text = (
        "image;caption;Split;patient;weight\n"
        "a.jpg; A cat, asleep ;Valid;p1;2,5\nb.jpg;Two;;p2;\na.jpg;Again;Valid;p1;2,5\n"
    )
    samples = table(tmp_path, text, group_by="patient", folds=2, keep_columns="weight")
    assert shown(samples, "captions") == {"a.jpg": ("A cat, asleep", "Again"), "b.jpg": ("Two",)}
    assert shown(samples, "split") == {"a.jpg": "validation", "b.jpg": None}
    assert shown(samples, "group") == {"a.jpg": "p1", "b.jpg": "p2"}
    assert shown(samples, "columns") == {"a.jpg": (("weight", "2.5"),), "b.jpg": ()}


def test_a_kept_column_must_have_one_value_for_an_image(tmp_path):
    with pytest.raises(DataError, match=r"a\.jpg both '1' and '2' in the column n"):
        table(tmp_path, "file,label,n\na.jpg,x,1\na.jpg,y,2\n", keep_columns="n")


def test_hugging_face_class_numbers_take_the_given_names(tmp_path):
    text = json_lines({"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]], "category": [1]}})
    samples = table(tmp_path, text, "metadata.jsonl", box_format="xyxy", class_names="cat,dog")
    assert boxes(samples) == {"a.jpg": [("dog", 1, 2, 3, 4)]}


def test_rows_in_one_json_list(tmp_path):
    rows = [{"image": "a.jpg", "label": 3}, {"image": "b.jpg", "label": ["x", "y"]}]
    assert shown(table(tmp_path, rows, "t.json"), "labels") == {
        "a.jpg": ("3",),
        "b.jpg": ("x", "y"),
    }


def test_vertex_labels_and_splits(tmp_path):
    use = {"dataItemResourceLabels": {"aiplatform.googleapis.com/ml_use": "test"}}
    text = json_lines(
        {"imageGcsUri": "a.jpg", "classificationAnnotation": {"displayName": "x"}} | use,
        {"imageGcsUri": "b", "classificationAnnotations": [{"displayName": n} for n in "xy"]},
    )
    samples = table(tmp_path, text, "t.jsonl")
    assert shown(samples, "labels") == {"a.jpg": ("x",), "b.jpg": ("x", "y")}
    assert shown(samples, "split") == {"a.jpg": "test", "b.jpg": None}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "a.jpg,cat\nb.jpg," + "x" * 4_000_001, "line 2: it is over 4,000,000 characters"),
        ("t.jsonl", '{"file_name": "a.jpg"}\n' + "[" * 100_000, "line 2: .*nested"),
        ("t.json", '{"info": ' + "[" * 100_000, "line 1: .*nested"),
        ("t.csv", "a.jpg,cat,0,0,,,1,1,,\n" * 10_002, "more than 10,000 objects"),
    ],
    ids=["line", "nested line", "nested file", "objects"],
)
def test_limits(tmp_path, name, text, cause):
    with pytest.raises(DataError, match=cause):
        table(tmp_path, text, name)


@pytest.mark.parametrize(
    "text",
    [
        "file,class,x0,y0,x1,y1\na.jpg,cat,10,5,60,30",
        "file,class,xtl,ytl,xbr,ybr\na.jpg,cat,10,5,60,30",
        "file,width,height,class,x,y,w,h\na.jpg,100,50,cat,10,5,50,25",
        "file,width,height,class,cx,cy,w,h\na.jpg,100,50,cat,35,17.5,50,25",
    ],
)
def test_other_names_for_the_columns_of_a_box(tmp_path, text):
    assert boxes(table(tmp_path, text)) == {"a.jpg": [("cat", 10, 5, 60, 30)]}


@pytest.mark.parametrize(
    "text",
    [
        "file,cat,dog\na.jpg,1,-1\nb.jpg,-1,-1",
        "file,label,Confidence\na.jpg,cat,1\na.jpg,dog,0\nb.jpg,cat,0.0",
        "cat,a.jpg\n,b.jpg",
    ],
)
def test_other_ways_to_say_which_class_is_there(tmp_path, text):
    assert shown(table(tmp_path, text), "labels") == {"a.jpg": ("cat",), "b.jpg": ()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg,4,3,20,15,cat", "give the file a header"),
        ('file,label\na.jpg,"[{""x"": 1}]"', "label holds JSON objects"),
        ("file,EncodedPixels\na.jpg,1 3 10 5", "EncodedPixels holds run lengths"),
    ],
)
def test_coordinates_never_become_classes(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        table(tmp_path, text)


def test_columns_that_look_like_a_box_are_not_silently_skipped(tmp_path):
    lay_out(tmp_path, images("a.jpg") | {"t.csv": "file,class,ax,ay,bx,by\na.jpg,cat,1,2,3,4"})
    with pytest.raises(DataError, match=r"(?s)ax, ay, bx, by may hold boxes.*--include=labels"):
        read(tmp_path)
    assert shown(read(tmp_path, include="labels")[0], "labels") == {"a.jpg": ("cat",)}


def test_columns_of_words_or_other_json_are_no_boxes(tmp_path):
    text = 'file,label,sex,city,day,country,exif\na.jpg,cat,f,Rome,Mon,IT,"{""iso"": 100}"'
    assert shown(table(tmp_path, text), "labels") == {"a.jpg": ("cat",)}


def test_a_space_written_as_in_a_url(tmp_path):
    lay_out(tmp_path, images("my a.jpg") | {"t.csv": "file,label\nmy%20a.jpg,cat"})
    [sample] = read(tmp_path)[0].values()
    assert sample.uri == str(tmp_path / "my a.jpg") and sample.version


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "file,label\na.jpg,big\tcat\n", "a tab"),
        ("t.csv", 'file,label\na.jpg,"big\tcat"\n', "a tab"),
        ("t.csv", 'file,label\na.jpg,"big\ncat"\nb.jpg,dog\n', "a line break"),
        ("t.csv", 'b.jpg,dog\na.jpg,"big\r\ncat"\n', "a line break"),
        ("t.jsonl", "\n" + json_lines({"file": "a.jpg", "label": "big\ncat"}), "a line break"),
    ],
)
def test_a_label_with_a_control_character_says_which(tmp_path, name, text, cause):
    with pytest.raises(DataError, match=f"line 2: .* holds {cause}") as raised:
        table(tmp_path, text, name)
    assert "quotation" not in raised.value.message
