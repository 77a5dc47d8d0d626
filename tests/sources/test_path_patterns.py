"""--path_pattern states what paths mean, and detection asks where it cannot know."""

import random
import shlex
import shutil

import pyarrow.parquet as pq
import pytest

from beam_pipeline import Config, convert, plan, update
from beam_pipeline.config.path_pattern import compile_pattern
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.stops import StopError
from tests.support.annotated import checked, coco, images, lay_out, read, shown
from tests.support.images import encoded, photo
from tests.support.records import totals
from tests.support.stops import ways_on


@pytest.mark.parametrize(
    ("pattern", "path", "values"),
    [
        ("data/{label}/*", "data/cat/1.jpg", {"label": "cat"}),
        ("data/{label}/*", "data/cat/old/1.jpg", None),
        ("{label}/**", "cat/old/1.jpg", {"label": "cat"}),
        ("**/{label}/*", "cat/1.jpg", {"label": "cat"}),
        ("**/{label}/*", "a/b/cat/1.jpg", {"label": "cat"}),
        ("{label}/x/{label}/*", "pets/x/cat/1.jpg", {"label": "pets/cat"}),
        ("{split}/{patient}_*.png", "val/p7_left_2.png", {"split": "val", "patient": "p7"}),
        ("{split}/{patient}_*.png", "val/p7_left.jpg", None),
        ("{split}{label}/*", "trainingA/1.jpg", {"split": "training", "label": "A"}),
        ("set (1)/[a]/{label}.*", "set (1)/[a]/cat.3.jpg", {"label": "cat"}),
        ("café/{label}/*", "cafe\u0301/the\u0301/1.jpg", {"label": "thé"}),
    ],
)
def test_what_a_pattern_matches(pattern, path, values):
    assert compile_pattern(pattern).match(path) == values


@pytest.mark.parametrize(
    "pattern", ["/data/*", "data/", "a**/*", "{label/*", "{}/*", "{a-b}/*", "{split}/{split}/*"]
)
def test_an_invalid_pattern_is_a_usage_error(pattern):
    with pytest.raises(UsageError, match="path_pattern"):
        Config(input="in", output="out", path_pattern=pattern)


def test_the_first_pattern_that_matches_applies_and_other_images_are_listed(tmp_path):
    lay_out(tmp_path, images("Final_Training/cat/1.jpg", "test/2.jpg", "docs/logo/3.jpg"))
    samples, scan_result = read(tmp_path, path_pattern=["{split}/{label}/*", "{split}/*"])
    assert {name: (each.split, each.labels) for name, each in samples.items()} == {
        "Final_Training/cat/1.jpg": ("train", ("cat",)),
        "test/2.jpg": ("test", ()),
    }
    assert scan_result.diagnostics.ignored == {"outside the path pattern": 1}


def test_a_pattern_that_matches_nothing_shows_a_path(tmp_path):
    lay_out(tmp_path, images("data/cat/1.jpg"))
    with pytest.raises(DataError, match=r"matches no image.*data/cat/1\.jpg"):
        read(tmp_path, path_pattern="{label}/*")


def test_a_pattern_chooses_among_annotated_images_and_adds_columns(tmp_path):
    names = ["north/a.jpg", "south/b.jpg", "spare.jpg"]
    annotations = [{"image_id": number, "bbox": [1, 2, 30, 40]} for number in (1, 2, 3)]
    lay_out(tmp_path, images(*names, "north/c.jpg") | {"boxes.json": coco(names, annotations)})
    samples, _ = read(tmp_path, path_pattern="{camera}/*", group_by="camera", folds=2)
    assert shown(samples, "group") == {"north/a.jpg": "north", "south/b.jpg": "south"}
    assert samples["north/a.jpg"].columns == (("camera", "north"),)
    assert [len(sample.objects) for sample in samples.values()] == [1, 1]


def test_groups_from_an_archive_stay_together_through_an_update(tmp_path):
    def pack(frames):
        names = [f"cam{camera}/cat_{n}.jpg" for camera in range(4) for n in range(frames)]
        files = {name: encoded(photo(random.Random(name).randrange(10**6))) for name in names}
        return shutil.make_archive(tmp_path / "set", "zip", lay_out(tmp_path / "set", files))

    output = tmp_path / "out"
    options = {"path_pattern": "{camera}/{label}_*", "group_by": "camera", "folds": 2}
    convert(pack(2), output, **options)
    pack(3)
    assert update(output).changes.added == 4
    rows = pq.read_table(output / "manifest").to_pylist()
    assert {tuple(row["labels"]) for row in rows} == {("cat",)}
    assert len({(row["camera"], row["split"]) for row in rows}) == 4
    assert {row["split"] for row in rows} == {"fold0", "fold1"}


def grid(pattern, firsts, seconds, count=2):
    return [pattern.format(a, b, n) for a in firsts for b in seconds for n in range(count)]


# The files of each input, and the classes and the number of images that one offer must give.
UNCLEAR = {
    "beside figures": (
        [*grid("{}/{}/{}.jpg", ["food"], ["pie", "soup"]), "docs/figures/loss.jpg", "logo.jpg"],
        ["pie", "soup"],
        4,
    ),
    "splits beside figures": (
        [*grid("{}/{}/{}.jpg", ["Roads"], ["train", "test"], 5), "Scripts/legend.jpg"],
        [],
        10,
    ),
    "beside many results": (
        [*grid("{}/{}/{}.jpg", ["set"], "xy"), *grid("{}/{}{}.jpg", ["results"], "pqr")],
        ["x", "y"],
        4,
    ),
    "versions": (grid("{}/{}_{}.jpg", ["rgb", "depth"], ["hall", "lab"], 4), [], 8),
    "under domains": (grid("{}/imgs/{}/{}.jpg", ["art", "web"], ["cup", "pen"]), ["cup", "pen"], 8),
    "under groups": (grid("val/{}/{}/{}.jpg", "AB", "xy"), ["A/x", "A/y", "B/x", "B/y"], 8),
    "above years": (grid("{}/{}/{}.jpg", ["cat", "dog"], ["y2020", "y2021"]), ["cat", "dog"], 8),
    "domain, split, class": (grid("{}/train/{}/{}.jpg", ["art", "web"], "xy"), ["x", "y"], 8),
    "split and class": (grid("v1/{}_{}/{}.jpg", ["train", "test"], ["A", "B"]), ["A", "B"], 8),
    "a folder for each": ([f"id{n}/images/id{n}.jpg" for n in range(3)], [], 3),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_every_offered_pattern_gives_what_it_says_and_one_is_right(name, tmp_path):
    files, classes, count = UNCLEAR[name]
    lay_out(tmp_path, images(*files))
    with pytest.raises(StopError) as stop:
        read(tmp_path)
    lines = stop.value.message.splitlines()
    results = []
    for number, line in enumerate(lines):
        flags = [word.split("=", 1) for word in shlex.split(line)[2:]] if "... --" in line else []
        if flags:
            samples, _ = checked(tmp_path, **{flags[0][0][2:]: [value for _, value in flags]})
            labels = sorted({label for sample in samples.values() for label in sample.labels})
            assert f"{len(samples)} images" in lines[number - 1]
            assert f"{len(labels) or 'no'} class" in lines[number - 1]
            results.append((labels, len(samples)))
    assert (classes, count) in results


def test_the_printed_command_keeps_the_users_arguments_and_works(tmp_path, cli):
    names = grid("it's/{}/{}/{}.jpg", ["art", "web"], ["cup", "pen"], 1)
    source = lay_out(tmp_path / "in", {name: encoded(photo(n)) for n, name in enumerate(names)})
    stopped = cli("convert", source, tmp_path / "out", "--image_size", "16")
    assert stopped.returncode == 1 and not (tmp_path / "out/stats.json").exists()
    first = ways_on(stopped.stderr)[0]
    assert "16" in first and cli(*first).returncode == 0
    assert totals(tmp_path / "out")["classes"] == ["cup", "pen"]


def test_the_counts_of_a_large_input_are_estimated_from_the_sample(tmp_path):
    lay_out(tmp_path, images(*grid("{}/{}/{}.jpg", "AB", "xy", 100)))
    with pytest.raises(StopError, match=r"about 400 images, 2 classes \(x, y\)"):
        read(tmp_path)


def test_one_of_several_inputs_is_not_offered_a_flag_that_all_would_get(tmp_path):
    first = lay_out(tmp_path / "a", images(*grid("{}/{}/{}.jpg", "AB", "xy")))
    second = lay_out(tmp_path / "b", images("A/1.jpg", "B/2.jpg"))
    with pytest.raises(StopError, match="convert it alone") as stop:
        plan([first, second])
    assert [way[-2:] for way in ways_on(stop.value.message)] == [["--accept", "class_folders"]]


@pytest.mark.parametrize("seed", range(20))
def test_the_flags_of_a_detected_layout_read_it_the_same_way(seed, tmp_path):
    rng = random.Random(seed)
    wrapper = rng.choice(["", "pets v2/", "a/b/"])
    form = rng.choice(["{1}/", "{0}/{1}/", "{1}/{0}/", "{0}/images/{1}/", "{1}/images/", "{0}/"])
    names = grid(wrapper + form + "{1}{2}.jpg", ["train", "valid"], ["cat", "dog", "emu"])
    if form.startswith("{0}") and rng.random() < 0.5:
        names.append(f"{wrapper}test/9.jpg")
    lay_out(tmp_path, images(*names))
    detected, scan_result = read(tmp_path)
    flags = shlex.split(scan_result.metadata.layouts[str(tmp_path)])
    assert set(flags[::2]) == {"--path_pattern"}
    assert read(tmp_path, path_pattern=flags[1::2])[0] == detected


UNREAD = {
    "an unknown extension": {"cat/a.lbl": "3 cat", "dog/b.lbl": "4 dog"},
    "rows of numbers": {"cat/gt/gt.txt": "1,1,4,5,12,20\n", "dog/gt/gt.txt": "1,1,4,5,12,20\n"},
    "many files of numbers": {f"marks/{n}.txt": "3 4 15 18 1\n" for n in range(101)},
    "boxes by number": {"bounding_boxes.txt": "1 4.0 5.0 20.0 18.0\n2 4.0 5.0 20.0 18.0\n"},
}
ORDINARY = {
    "credits": {"LICENSE.txt": "cat/a.jpg by one\ndog/b.jpg by another\n"},
    "an editor's files": {"cat/a.xmp": "<x:xmpmeta/>", "dog/b.xmp": "<x:xmpmeta/>"},
    "raw files": {"cat/a.raf": b"FUJI\0\0", "dog/b.raf": b"FUJI\0\0"},
    "a log": {"results.txt": "1 0.5 0.4 0.3 0.2\n2 0.5 0.4 0.3 0.2\n"},
}


@pytest.mark.parametrize("name", UNREAD)
def test_unread_annotations_beside_class_folders_stop_the_run(name, tmp_path):
    lay_out(tmp_path, images("cat/a.jpg", "dog/b.jpg") | UNREAD[name])
    with pytest.raises(StopError, match=f"(?s){min(UNREAD[name])[:5]}.*--reader"):
        read(tmp_path)
    assert len(read(tmp_path, accept="unread_annotations")[0]) == 2
    assert len(read(tmp_path, include="labels")[0]) == 2


@pytest.mark.parametrize("name", ORDINARY)
def test_other_files_beside_class_folders_do_not(name, tmp_path):
    samples, _ = checked(lay_out(tmp_path, images("cat/a.jpg", "dog/b.jpg") | ORDINARY[name]))
    assert shown(samples, "labels") == {"cat/a.jpg": ("cat",), "dog/b.jpg": ("dog",)}


def test_a_rare_class_is_no_folder_of_figures(tmp_path):
    names = grid("{}/{}/{}.jpg", ["good"], ["train", "test"], 9)
    samples, _ = checked(lay_out(tmp_path, images(*names, "bad/train/0.jpg", "bad/test/0.jpg")))
    assert set(shown(samples, "labels").values()) == {("good",), ("bad",)}


def test_an_archive_beside_a_few_figures_stops_the_run(tmp_path):
    lay_out(tmp_path, images(*(f"{n}.jpg" for n in range(5))) | {"data/all.zip": bytes(200_000)})
    with pytest.raises(StopError, match=r"all\.zip is an archive"):
        read(tmp_path)
    assert len(read(tmp_path, accept="loose_images")[0]) == 5


def test_a_folder_of_figures_beside_the_classes_can_be_dropped(tmp_path):
    lay_out(tmp_path, images(*grid("{}/{}{}.jpg", ["cat", "dog"], "pq"), "docs/banner.jpg"))
    with pytest.raises(StopError, match=r"8 images, 2 classes.*\n.*--drop_classes=docs"):
        read(tmp_path)
    assert read(tmp_path, drop_classes="docs")


def test_classes_whose_files_are_numbered_alike_are_no_versions(tmp_path):
    samples, _ = checked(lay_out(tmp_path, images(*grid("{}/{}{}.jpg", "AB", ["img_"], 100))))
    assert set(shown(samples, "labels").values()) == {("A",), ("B",)}


def test_labels_in_a_spreadsheet_are_not_passed_over(tmp_path):
    lay_out(tmp_path, images("img/1.jpg") | {"Labels.xlsx": b"PK"})
    with pytest.raises(StopError, match=r"Labels\.xlsx"):
        read(tmp_path)
