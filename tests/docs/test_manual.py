"""The manual's commands and code run, its links lead somewhere, and its generated page is fresh."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from beam_pipeline import convert, stops
from tests.support.commands import in_one_process
from tests.support.handmade import write_competition
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.records import read_stats

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_options_page_is_fresh():
    generator = runpy.run_path(str(ROOT / "scripts/make_options_page.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run scripts/regenerate.sh"


def prose_of(page):
    """The page without its code blocks, in which a comment would look like a heading."""
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)]*)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []
    assert page.parent == ROOT or f"docs/{page.name}" in PAGES[0].read_text()


def test_the_pages_that_the_code_names_exist():
    source = "".join(path.read_text() for path in ROOT.glob("beam_pipeline/**/*.py"))
    links = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", source))
    assert links
    assert [link for link in links if not leads_somewhere(link, PAGES[0])] == []


def test_every_stop_is_in_the_manual_and_can_be_accepted():
    source = "".join(path.read_text() for path in ROOT.glob("beam_pipeline/**/*.py"))
    constants = "STOP_NAME|UNREAD_ANNOTATIONS|SIMILAR_IMAGES"
    offered = re.findall(rf'(?:accepting\(|Doubt\(\s*name=|(?:{constants}) = )"(\w+)"', source)
    described = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert set(offered) == set(described) == set(stops.NAMES)


@pytest.mark.slow
def test_the_api_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_folders("photos", {"cats": 10, "dogs": 5})
    for code in blocks("api.md", "python"):
        exec(code, {})
    assert read_stats("records")["splits"]["train"]["count"] == 12
    assert read_stats("without_dogs")["classes"] == ["cats"]


def test_the_manifest_queries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = draw_folders("photos", {"train/cats": 3, "valid/cats": 1})
    write(source / "train/dogs/small.jpg", encoded(photo(size=(20, 30))))
    write(source / "train/dogs/bad.jpg", b"bad")
    write(source / "train/cats/copy.jpg", (source / "valid/cats/000.jpg").read_bytes())
    convert(source, "records", max_rejected=1)
    found = {}
    for code in blocks("manifest.md", "python"):
        exec(code, found)
    assert found["left_out"].id.tolist() == ["train/dogs/bad.jpg"]
    assert found["sizes"].values.tolist() == [["dogs", 1, 20], ["cats", 5, 48]]
    assert found["leaks"].values.tolist() == [
        ["train/cats/copy.jpg", "valid/cats/000.jpg", "validation"]
    ]


def draw_recipe_inputs(root, bucket):
    pets = {f"{split}/{name}": 4 for split in ("train", "valid") for name in ("cats", "dogs")}
    bucket.upload(draw_folders(root / "uploads", pets), "dogscats")
    draw_folders(root / "flowers", {"roses": 10, "tulips": 5})
    draw_folders(root, {"new_photos": 2})
    write_competition(root / "tpu-getting-started", {"train": 15, "val": 3, "test": 3})
    rows = []
    for number in range(20):
        write(root / f"sprites/{number}.png", encoded(photo(number).convert("RGBA"), "PNG"))
        bucket.put(f"cells/{number}.jpg", encoded(photo(number)))
        split = "TRAIN" if number < 8 else "VALIDATE"
        rows.append(f"{split},{bucket.url}/cells/{number}.jpg,cell,0.1,0.2,,,0.6,0.7,,")
    bucket.put("cells/boxes.csv", "\n".join(rows[:12]))
    draw_folders(root / "coco", {"train2017": 3, "val2017": 3})
    captions = {
        "images": [{"id": n, "file_name": f"{n:03d}.jpg"} for n in range(3)],
        "annotations": [{"id": n, "image_id": n % 3, "caption": "A blur."} for n in range(6)],
    }
    for split in ("train", "val"):
        write(root / f"coco/annotations/captions_{split}2017.json", json.dumps(captions).encode())
    (root / "examples").symlink_to(ROOT / "examples")


def in_small(arguments):
    """One epoch of two folds at most, on a backbone that only halves its input five times."""
    import keras

    if "--backbone" in arguments:
        side = {"coco_records": (299, 299), "cells": (192, 256)}
        shape = side.get(arguments[arguments.index("--data") + 1], (224, 224))
        maps = images = keras.Input((*shape, 3))
        for _ in range(5):
            maps = keras.layers.Conv2D(4, 2, 2)(maps)
        keras.Model(images, maps).save("tiny.keras")
        arguments += ["--backbone", "tiny.keras", "--pixel_range", "0..1"]
    if arguments[0] in ("train", "features", "evaluate", "predict"):
        arguments += ["--cpu_devices=1", "--batch_size=4"]
    return (
        arguments
        + ["--epochs=1"] * (arguments[0] == "train")
        + ["--folds=2"] * ("--folds" in arguments)
    )


RESULTS = [
    "pets.csv",
    "new_sprites.png",
    "submission.csv",
    "captions.json",
    "cells.tflite",
    "changes.csv",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "result"), list(zip(blocks("recipes.md", "sh"), RESULTS, strict=True)), ids=RESULTS
)
def test_recipes(script, result, cli, tmp_path, emulator_bucket, monkeypatch):
    import jax

    jax.devices()  # All eight, for the tests that follow in this process.
    monkeypatch.chdir(tmp_path)
    draw_recipe_inputs(tmp_path, emulator_bucket)
    script = script.replace("gs://my-bucket", emulator_bucket.url).replace("\\\n", "")
    for program, *arguments in filter(None, map(shlex.split, script.splitlines())):
        if program == "python":
            monkeypatch.setattr(sys, "argv", [*arguments, "--epochs=1", "--batch_size=3"])
            runpy.run_path(arguments[0], run_name="__main__")
        elif arguments[0] == "export":  # It needs Keras on TensorFlow.
            subprocess.run(in_one_process([arguments]), check=True)
        else:
            done = cli(*in_small(arguments))
            assert done.returncode == 0, done.stderr
    if result == "new_sprites.png":
        exec(*blocks("recipes.md", "python"), {})
    assert (tmp_path / result).stat().st_size
