"""A text file of boxes for each image: reading it by --line_format, and being offered that flag."""

import random
import re
import shutil

import pytest

from beam_pipeline import ShardwrightError
from beam_pipeline.errors import DataError
from beam_pipeline.stops import StopError
from tests.support.annotated import boxes, checked, images, lay_out, read, shown
from tests.support.records import totals
from tests.support.stops import ways_on

# The images are 100 x 50 pixels.
CORNERS = (10, 5, 60, 30)
FOUR_CORNERS = "x1 y1 x2 y2 x3 y3 x4 y4"


def one_file(root, text, name="labels/a.txt", more=None):
    return lay_out(root, images("images/a.jpg") | {name: text} | (more or {}))


def offered(source, **options):
    """The line formats that a run offers, in order."""
    with pytest.raises(StopError) as stop:
        checked(source, **options)
    return re.findall("--line_format[= ]'(.*?)'", stop.value.message)


@pytest.mark.parametrize(
    ("line_format", "text", "labels"),
    [
        ("x y w h _ label", "10,5,50,25,1,4,0,1\n10,5,50,25,1,7,0,1,\n", ["4", "7"]),
        ("label cx cy w h", "cat\t35\t17.5\t50\t25", ["cat"]),
        ("label,xmin,ymin,xmax,ymax", "red cat;0,1;0,1;0,6;0,6", ["red cat"]),
        ("y1 x1 y2 x2", "5 10 30 60", ["object"]),
        ("x1 y1 x2 y2 label", "(10,5),(60,30),1", ["1"]),
        ("x1 y1 x2 y2 label", '10, 5, 60, 30, "cat"', ["cat"]),
        ("x1 y1 x2 y2 label", "2\r\n10 5 60 30 cat 0\r\n10 5 60 30 a dog 1", ["cat", "a dog"]),
        ("label x y w h", "limit to 30 10 5 50 25 .9\nc 10 5 50 25 .8", ["limit to 30", "c"]),
        ("label x y w h", "name,x_min,y_min,w,h\n# drawn\nred cat,10,5,50,25", ["red cat"]),
        (f"{FOUR_CORNERS} label", "gsd:0.1\n10 9 50 5 60 26 20 30 ship 0", ["ship"]),
        (
            f"{FOUR_CORNERS} label",
            "10,5,60,5,60,30,10,30,4,10\n10,5,60,5,60,30,10,30,A, B",
            ["4,10", "A, B"],
        ),
    ],
)
def test_the_fields_of_a_line(tmp_path, line_format, text, labels):
    samples, scan_result = checked(one_file(tmp_path, text), line_format=line_format)
    assert boxes(samples) == {"images/a.jpg": [(label, *CORNERS) for label in labels]}
    assert scan_result.metadata.input_formats == {"lines"}


def test_flags_units_and_masks(tmp_path):
    source = one_file(tmp_path, "0 0 1 0 1 1 0 1 cat 2 0")
    options = {"line_format": f"{FOUR_CORNERS} label difficult crowd", "include": "boxes,masks"}
    [box] = read(source, **options)[0]["images/a.jpg"].objects
    assert (box.relative, box.difficult, box.crowd, bool(box.mask)) == (True, True, False, True)
    assert not read(source, box_units="pixels", **options)[0]["images/a.jpg"].objects[0].relative


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"classes.txt": "dog\ncat"}, {}),
        ({"data.yaml": "names: [dog, cat]"}, {}),
        ({}, {"class_names": "dog,cat"}),
    ],
)
def test_class_numbers_get_names(tmp_path, more, options):
    source = one_file(tmp_path, "10 5 60 30 1", more=more)
    samples, _ = checked(source, line_format="x1 y1 x2 y2 label", **options)
    assert boxes(samples) == {"images/a.jpg": [("cat", *CORNERS)]}


@pytest.mark.parametrize(
    "name", ["images/a.csv", "gt/gt_a.txt", "boxes/a.jpg.txt", "a_boxes.tsv", "boxes/a.gt"]
)
def test_names_of_the_files(tmp_path, name):
    source = one_file(tmp_path, "10,5,60,30,cat", name, {"README.txt": "Drawn cats."})
    samples, _ = checked(source, line_format=offered(source)[0])
    assert boxes(samples) == {"images/a.jpg": [("cat", *CORNERS)]}


def test_splits_from_lists_and_from_a_pattern(tmp_path):
    files = images("img/test_a.jpg", "img/train_b.jpg")
    files |= {"ann/test_a.txt": "1\n10 5 60 30", "ann/train_b.txt": "0\n"}
    options = {"line_format": "x1 y1 x2 y2"}
    samples, _ = checked(lay_out(tmp_path, files), path_pattern="img/{split}_*", **options)
    assert shown(samples, "split") == {"img/test_a.jpg": "test", "img/train_b.jpg": "train"}
    lay_out(tmp_path, {"train.txt": "test_a", "val.txt": "train_b"})
    samples, _ = checked(tmp_path, **options)
    assert shown(samples, "split") == {"img/test_a.jpg": "train", "img/train_b.jpg": "validation"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat 10 5 60", "names 5 fields, and the line has 4"),
        ("cat 10 five 60 30", "field 3 is 'five', not a number"),
        ("cat 7 10 5 60 30", "names 5 fields, and the line has 6"),
    ],
)
def test_a_bad_line(tmp_path, line, cause):
    with pytest.raises(DataError, match=rf"a\.txt, line 2: .*{cause}"):
        read(one_file(tmp_path, f"cat 10 5 60 30\n{line}"), line_format="label x1 y1 x2 y2")


@pytest.mark.parametrize(
    ("line_format", "cause"),
    [
        ("x y w h lable", "Did you mean label"),
        ("x y w label", "exactly one box"),
        ("x y w h x2 y2", "exactly one box"),
        ("label x y w h class", "label twice"),
    ],
)
def test_a_bad_line_format(tmp_path, line_format, cause):
    with pytest.raises(ShardwrightError, match=f"(?s)line_format.*{cause}"):
        read(tmp_path, line_format=line_format)


def drawn_set(root, template, count=12):
    """Each image has three random boxes, whose values the template may name."""
    chance = random.Random(0)
    files = {}
    for number in range(count):
        lines = []
        for _ in range(3):
            w, h = chance.randint(5, 40), chance.randint(5, 20)
            x, y = chance.randint(0, 100 - w), chance.randint(0, 50 - h)
            values = {"x": x, "y": y, "w": w, "h": h, "r": x + w, "b": y + h}
            values |= {"cx": x + w / 2, "cy": y + h / 2, "flag": chance.randint(0, 1)}
            values |= {"n": chance.randint(1, 6), "name": chance.choice(["car", "tow truck"])}
            lines.append(template.format(**values, text=f"No. {x}, {y}"))
        files |= images(f"train/images/{number}.jpg") | {
            f"train/ann/{number}.txt": "\n".join(lines)
        }
    return lay_out(root, files)


@pytest.mark.parametrize(
    ("template", "line_format"),
    [
        ("{x} {y} {r} {b} {n}", "x1 y1 x2 y2 label"),
        ("{n} {x} {y} {r} {b}", "label x1 y1 x2 y2"),
        ("{n} {cx} {cy} {w} {h}", "label cx cy w h"),
        ("{name} {x} {y} {w} {h}", "label x y w h"),
        ("{x},{y},{w},{h},{flag},{n},0,{flag}", "x y w h _ label _ _"),
        ("{x} {y} {r} {y} {r} {b} {x} {b} {name} {flag}", f"{FOUR_CORNERS} label difficult"),
        ("{x},{y},{r},{y},{r},{b},{x},{b},{text}", f"{FOUR_CORNERS} _ _"),
        ("Car 0 0 -1.5 {x} {y} {r} {b} 1 2 3 4 5 6 1.5", "label _ _ _ x1 y1 x2 y2" + " _" * 7),
    ],
)
def test_the_likeliest_format_is_offered_first(tmp_path, template, line_format):
    assert offered(drawn_set(tmp_path, template))[0] == line_format


def test_a_format_whose_boxes_leave_the_images_is_not_offered(tmp_path):
    formats = offered(drawn_set(tmp_path, "{name} {x} {y} {r} {b}"))
    assert formats == ["label x1 y1 x2 y2"]


def test_a_large_set_whose_files_have_a_prefix(tmp_path):
    files = images(*(f"images/img_{number}.jpg" for number in range(300)))
    files |= {f"gt/gt_img_{number}.txt": "10,5,60,30,cat" for number in range(300)}
    samples, _ = checked(lay_out(tmp_path, files), line_format=offered(tmp_path)[0])
    assert list(boxes(samples).values()) == [[("cat", *CORNERS)]] * 300


def test_other_numbers_for_each_image_are_not_boxes(tmp_path):
    source = one_file(tmp_path, "cat 10 5 60 30", more={"calib/a.txt": "P0: 700 0 600 0"})
    samples, _ = checked(source, line_format=offered(source)[0])
    assert boxes(samples) == {"images/a.jpg": [("cat", *CORNERS)]}


def test_two_splits_whose_images_have_the_same_names(tmp_path):
    files = images("ch4_training_images/1.jpg", "ch4_test_images/1.jpg")
    files["ch4_training_words_gt/gt_1.txt"] = "10,5,60,30,a"
    files["Task1_Test_GT/gt_1.txt"] = "10,5,60,30,b"
    samples, _ = checked(lay_out(tmp_path, files), line_format="x1 y1 x2 y2 label")
    labels = {sample.split: sample.objects[0].label for sample in samples.values()}
    assert labels == {"train": "a", "test": "b"}


def test_a_yaml_file_does_not_make_other_lines_yolo(tmp_path):
    source = one_file(tmp_path, "10 5 60 30 0", more={"data.yaml": "names: [cat]"})
    assert offered(source)[0] == "x1 y1 x2 y2 label"


def test_yolo_wins_over_the_files_that_it_was_made_from(tmp_path):
    more = {"annotations/a.txt": "10,5,50,25,1,4,0,1"}
    source = one_file(tmp_path, "3 .35 .35 .5 .5", more=more)
    assert boxes(checked(source)[0]) == {"images/a.jpg": [("3", *CORNERS)]}
    samples, _ = checked(source, line_format="x y w h _ label")
    assert boxes(samples) == {"images/a.jpg": [("4", *CORNERS)]}


def test_a_broken_line_of_yolo_gets_its_error(tmp_path):
    with pytest.raises(DataError, match=r"a\.txt, line 1: 3 numbers follow the class"):
        read(one_file(tmp_path, "0 .5 .5 .1\n0 .5 .5 .1 .1"))


@pytest.mark.parametrize("options", [{"input_format": "flat"}, {"accept": "unread_annotations"}])
def test_no_question_once_the_user_has_answered(tmp_path, options):
    source = one_file(tmp_path, "10 5 60 30 1")
    assert boxes(checked(source, **options)[0]) == {"images/a.jpg": []}


@pytest.mark.slow
def test_the_offered_command_reads_an_archive(tmp_path, cli):
    source = drawn_set(tmp_path / "set", "{name} {x} {y} {r} {b}", count=4)
    archive = shutil.make_archive(str(source), "zip", source)
    run = cli("convert", archive, tmp_path / "out")
    assert run.returncode == 1
    assert cli(*ways_on(run.stderr)[0]).returncode == 0
    result = totals(tmp_path / "out")
    assert (result["images"], result["boxes"], result["classes"]) == (4, 12, ["car", "tow truck"])
