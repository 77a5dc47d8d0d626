"""What `extract` writes converts back to the same set, and stays inside its output."""

import io
import json
import random
import shlex

import apache_beam as beam
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from beam_pipeline import Config, Sample, WriteDataset
from beam_pipeline.pipeline import runners
from beam_pipeline.sources.id_lists import read_ids
from beam_pipeline.tools.extract import names
from tests.support.containers import files_of, jpeg
from tests.support.images import write
from tests.support.kinds import SETS, make
from tests.support.records import by_name, pixels, read_records, read_stats

OF_THE_SOURCE = ("image/source", "image/key/", "image/filename", "image/column/", "image/encoded")


def comparable(records):
    """By the stem of each id's last step, and its labels."""
    return {
        (name.rpartition("/")[2].partition(".")[0], *record.get("image/class/text", ())): (
            {key: value for key, value in record.items() if not key.startswith(OF_THE_SOURCE)},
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
        assert kind == "sprites" or by_name(after).keys() == by_name(before).keys()


def test_pycocotools_reads_it_and_a_drawing_shows_it(tmp_path, cli):
    old = make(tmp_path, "polygons", image_size=200, container="parquet")
    for name, flags in {"plain": (), "drawn": ("--draw",)}.items():
        cli("extract", old, "--output", tmp_path / name, "--ids", "b.jpg", *flags)
    assert list(files_of(tmp_path / "plain")) == ["annotations/instances_train.json", "b.jpg"]
    coco = COCO(tmp_path / "plain/annotations/instances_train.json")
    (found,) = coco.anns.values()
    assert (coco.cats[found["category_id"]]["name"], found["bbox"]) == ("café", [0, 50, 100, 50])
    inside = coco.annToMask(found).astype(bool)
    assert inside[50:100, :100].all() and inside.sum() == 5000
    plain, drawn = (np.asarray(Image.open(tmp_path / n / "b.jpg"), int) for n in ("plain", "drawn"))
    change = np.abs(plain - drawn).mean(axis=2)
    assert change[inside].mean() > 20 and change[110:].mean() < 2


def test_a_split_and_ids_from_a_file(tmp_path, cli):
    old = make(tmp_path, "kaggle", folds=None)
    cli("extract", old, "--output", tmp_path / "a", "--split", "val", "--image_size", 16)
    found = files_of(tmp_path / "a")
    assert list(found) == ["classes.txt", "val/cat/000.jpg", "val/cat/001.jpg"]
    assert Image.open(io.BytesIO(found["val/cat/000.jpg"])).size == (16, 16)
    ids = write(tmp_path / "ids.csv", b"split;ID\r\ntest;test/000.jpg\r\ntrain;gone.jpg\r\n")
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
    assert len(files_of(tmp_path)) == len(before) + len(written) == len(before) + len(ids) + 1
    again = cli(*command, tmp_path / "a/b/out")
    assert again.returncode == 1 and "nothing is overwritten" in again.stderr


def test_any_id_gets_a_path_of_its_own():
    rng, paths, seen = random.Random(0), names.Paths("jpeg"), set()
    for _ in range(3000):
        name, label = (
            "".join(rng.choices([*"/.aA\\~2é", "..", ".jpg", "train"], k=rng.randrange(7)))
            for _ in "12"
        )
        path = paths.new(
            names.in_class_folders(name, rng.choice(["train", None]), rng.choice([label, None]))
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
    assert read_ids(str(write(tmp_path / "ids.txt", content.encode()))) == ["a,b.jpg", "-c.jpg"]
