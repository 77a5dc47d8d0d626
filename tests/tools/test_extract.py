"""What `extract` writes converts back to the same set, and stays inside its output."""

import csv
import io
import json
import random
import shlex

import apache_beam as beam
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from beam_pipeline import Config, Sample, WriteDataset, convert
from beam_pipeline.pipeline import runners
from beam_pipeline.sources.formats.id_lists import read_ids, strip_unless_existing
from beam_pipeline.tools.extract import names
from tests.support.annotated import coco, images, lay_out
from tests.support.containers import files_of, jpeg
from tests.support.images import draw_folders, write
from tests.support.kinds import SETS, make
from tests.support.records import by_name, pixels, read_records, read_stats

SOURCE_KEY_PREFIXES = (
    "image/source",
    "image/key/",
    "image/filename",
    "image/column/",
    "image/encoded",
)


def comparable(records):
    """Returns each record's values and pixels, by the stem of its file name and its labels."""
    return {
        (name.rpartition("/")[2].partition(".")[0], *record.get("image/class/text", ())): (
            {
                key: value
                for key, value in record.items()
                if not key.startswith(SOURCE_KEY_PREFIXES)
            },
            pixels(record).tobytes(),
        )
        for name, record in by_name(records).items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"), [*((kind, "") for kind in SETS if kind != "kaggle"), ("sizes", "coco")]
)
def test_it_converts_back(kind, layout, tmp_path, cli):
    old = make(tmp_path, kind, container="tfrecord")
    done = cli(
        "extract",
        old,
        "--output",
        tmp_path / "my files",
        "--json",
        *["--format=coco"] * bool(layout),
    )
    assert done.returncode == 0, done.stderr
    _, *command = shlex.split(json.loads(done.stdout)["convert_back"])
    back = cli(*(tmp_path / "new" if each == "NEW" else each for each in command))
    assert back.returncode == 0 and "not read" not in back.stdout, back.stderr
    stats, size = read_stats(old), {"sizes": "40x20", "polygons": "64x64"}.get(kind)
    assert read_stats(tmp_path / "new")["classes"] == stats["classes"]
    for split in stats["splits"]:
        before, after = read_records(old, split, size), read_records(tmp_path / "new", split)
        assert comparable(after) == comparable(before)
        assert by_name(after).keys() == by_name(before).keys()


def test_pycocotools_reads_it_and_a_drawing_shows_it(tmp_path, cli):
    old = make(tmp_path, "polygons", image_size=200, container="parquet")
    for name, flags in {"plain": (), "drawn": ("--draw",)}.items():
        cli("extract", old, "--output", tmp_path / name, "--ids", "b.jpg", *flags)
    assert list(files_of(tmp_path / "plain")) == ["annotations/instances_train.json", "b.jpg"]
    truth = COCO(tmp_path / "plain/annotations/instances_train.json")
    (annotation,) = truth.anns.values()
    assert truth.cats[annotation["category_id"]]["name"] == "café"
    assert annotation["bbox"] == [0, 50, 100, 50]
    inside = truth.annToMask(annotation).astype(bool)
    assert inside[50:100, :100].all() and inside.sum() == 5000
    plain, drawn = (np.asarray(Image.open(tmp_path / n / "b.jpg"), int) for n in ("plain", "drawn"))
    change = np.abs(plain - drawn).mean(axis=2)
    assert change[inside].mean() > 20 and change[110:].mean() < 2


def test_cocoeval_scores_a_set_with_labels_and_boxes_which_converts_back(tmp_path, cli):
    annotations = coco(["a.jpg", "b.jpg"], [])
    annotations["categories"] = [{"id": 1, "name": "cat"}, {"id": 2, "name": "indoors"}]
    first, second = (image["id"] for image in annotations["images"])
    cat = {"category_id": 1, "bbox": [10, 5, 40, 30]}
    annotations["annotations"] = [
        cat | {"image_id": first, "segmentation": [[10, 5, 50, 5, 50, 35, 10, 35]]},
        cat | {"image_id": second},
        {"image_id": first, "category_id": 2},
    ]
    source = lay_out(tmp_path / "in", {"train.json": annotations} | images("a.jpg", "b.jpg"))
    convert(source, tmp_path / "old", include="labels,masks")

    convert_back(cli, tmp_path)

    truth = COCO(tmp_path / "files/annotations/instances_train.json")
    assert [each["bbox"] for each in truth.anns.values()] == [pytest.approx(cat["bbox"])] * 2
    for kind in ("bbox", "segm"):
        perfect = truth.loadRes([each | {"score": 1} for each in truth.anns.values()])
        scoring = COCOeval(truth, perfect, kind)
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
        assert scoring.stats[0] > (0.99 if kind == "bbox" else 0.2)
    before, after = (comparable(read_records(tmp_path / name, "train")) for name in ("old", "new"))
    assert after == before and ("a", b"indoors") in after


def convert_back(cli, root, *flags):
    """Extracts `root/old` to `root/files`, and runs the printed command to make `root/new`."""
    done = cli("extract", root / "old", "--output", root / "files", "--json", *flags)
    _, *command = shlex.split(json.loads(done.stdout)["convert_back"])
    back = cli(*(root / "new" if each == "NEW" else each for each in command))
    assert back.returncode == 0, back.stderr
    return read_stats(root / "new")


def test_columns_are_written_and_no_two_classes_share_a_folder(tmp_path, cli):
    draw_folders(tmp_path / "in", {"": 2})
    rows = 'image,label,age,note\n000.jpg,a/b,0.1,=1+1\n001.jpg,a_b,2,"x, y"\n'
    convert(
        write(tmp_path / "in/rows.csv", rows.encode()), tmp_path / "old", keep_columns="age,note"
    )

    assert convert_back(cli, tmp_path)["classes"] == ["a/b", "a_b"]
    cli("extract", tmp_path / "old", "--output", tmp_path / "folders", "--format", "folders")

    with open(tmp_path / "folders/columns.csv", newline="") as file:
        rows = [(row["file"], row["id"], row["age"], row["note"]) for row in csv.DictReader(file)]
    assert sorted(rows) == [
        ("a_b/000.jpg", "000.jpg", "0.1", "'=1+1"),
        ("a_b~2/001.jpg", "001.jpg", "2.0", "x, y"),
    ]
    assert (tmp_path / "folders/a_b~2/001.jpg").exists()


def test_a_repeated_name_costs_no_search_through_its_repeats():
    class Counting(str):
        spellings = 0

        def __format__(self, spec):
            Counting.spellings += 1
            return str(self)

    unique = names._UniqueNames()
    given = [unique.take(Counting(name)) for name in ["a~3", *["a", "A"] * 500]]

    assert given[:5] == ["a~3", "a", "A~2", "a~4", "A~5"]
    assert len({name.casefold() for name in given}) == 1001
    assert Counting.spellings <= 1001


def test_a_split_and_ids_from_a_file(tmp_path, cli):
    old = make(tmp_path, "kaggle", folds=None)
    cli("extract", old, "--output", tmp_path / "a", "--split", "val", "--image_size", 16)
    files = files_of(tmp_path / "a")
    assert list(files) == ["classes.txt", "val/cat/000.jpg", "val/cat/001.jpg"]
    assert Image.open(io.BytesIO(files["val/cat/000.jpg"])).size == (16, 16)
    ids = write(tmp_path / "ids.csv", b"split;ID\r\ntest;test/000.jpg \r\ntrain;gone.jpg\r\n")
    done = cli("extract", old, "--output", tmp_path / "b", "--ids", ids)
    assert list(files_of(tmp_path / "b")) == ["test/000.jpg"]
    assert "no record in" in done.stderr and "1, such as gone.jpg" in done.stderr
    assert cli("extract", old, "--output", tmp_path / "c", "--ids", "gone.jpg").returncode == 1


@pytest.mark.parametrize("layout", ["folders", "coco"])
def test_hostile_ids_stay_inside_and_nothing_is_overwritten(layout, tmp_path, cli):
    source = str(write(tmp_path / "photo.jpg", jpeg(0)))
    ids = ["../../up.jpg", "/etc/x.jpg", "a.jpg", "A.JPG", "a.png", "a.jpg/b", "..", "x" * 999]
    ids += [
        "C:\\a\\..\\b.jpg",
        ".hidden/\0.jpg",
        "annotations/instances_train.json/c",
        "classes.txt/d",
    ]
    samples = [
        Sample(name, source, labels=("../..", "ok")[n % 2 :][:1]) for n, name in enumerate(ids)
    ]
    pipeline = runners.new_pipeline(runners.beam_options([]))
    _ = (
        pipeline
        | beam.Create(samples)
        | WriteDataset(Config(input=source, output=tmp_path / "set"))
    )
    runners.run_to_end(pipeline)
    before, command = (
        files_of(tmp_path),
        ("extract", tmp_path / "set", "--format", layout, "--output"),
    )
    assert cli(*command, tmp_path / "a/b/out").returncode == 0
    written = files_of(tmp_path / "a/b/out")
    assert len(files_of(tmp_path)) == len(before) + len(written)
    assert sum(name.lower().endswith(".jpg") for name in written) == len(ids)
    labels = "annotations/instances_train.json" if layout == "coco" else "details.jsonl"
    side_files = {name for name in written if not name.lower().endswith(".jpg")}
    assert side_files == {"columns.csv", labels}
    again = cli(*command, tmp_path / "a/b/out")
    assert again.returncode == 1 and "nothing is overwritten" in again.stderr


def test_any_id_gets_a_path_of_its_own():
    rng, paths, seen = random.Random(0), names.Paths(), set()
    for _ in range(3000):
        name, label = (
            "".join(rng.choices([*"/.aA\\~2é", "..", ".jpg", "train"], k=rng.randrange(7)))
            for _ in "12"
        )
        path = paths.new(
            names.in_class_folders(name, rng.choice(["train", None]), rng.choice([label, None])),
            "JPEG",
        )
        assert path.lower().endswith(".jpg") and path.casefold() not in seen
        assert not any(not step or step[0] == "." or "\\" in step for step in path.split("/"))
        seen.add(path.casefold())
    assert not {path.rpartition("/")[0] for path in seen} & seen


@pytest.mark.parametrize(
    "content",
    [
        "a,b.jpg\n\n -c.jpg \r\n",
        '\ufeffid,issue\n"a,b.jpg",blank\n\'-c.jpg,dark\n"a,b.jpg",dark\n',
        "Suspects\n\nissue\tId\nblank\ta,b.jpg\n\t\ndark\t-c.jpg\n",
    ],
)
def test_lists_of_ids(content, tmp_path):
    listed = read_ids(str(write(tmp_path / "ids.txt", content.encode())))
    assert strip_unless_existing(listed, existing=()) == ["a,b.jpg", "-c.jpg"]
