"""Tests what `audit` and an update do with the `embedding` column.

The pictures are drawn and really altered. The vectors are made up, so that a test can say which
images the model takes for close.
"""

import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from beam_pipeline import ShardwrightError, audit, convert, update
from beam_pipeline.curation import alignment, copies, nearest
from beam_pipeline.curation.embeddings import Embeddings
from beam_pipeline.dataset import published
from tests.support.annotated import lay_out
from tests.support.attached import attach_values, source_of
from tests.support.images import encoded, write
from tests.support.planted import scene
from tests.support.records import read_manifest

COPIES = ("leak", "near_duplicate")
CROP = "train/cats/2-crop.jpg"
TILT = "train/cats/4-tilt.jpg"
TINT = "train/dogs/5-tint.jpg"
LEAK = "train/cats/40-crop.jpg"
# The same scene, with something else in it.
VISITED = "train/cats/6-visited.jpg"
# A true copy, with another label.
RELABELLED = "train/dogs/8-crop.jpg"
# Another picture, which the model takes for the same.
UNRELATED = "train/dogs/7-unrelated.jpg"
MISLABELLED = "train/dogs/10.jpg"
ORIGINALS = {
    CROP: "train/cats/2.jpg",
    TILT: "train/cats/4.jpg",
    TINT: "train/dogs/5.jpg",
    LEAK: "valid/cats/40.jpg",
}


def cropped(number):
    return scene(number).crop((26, 10, 250, 180))


def vector_of(name):
    """Even scenes are cats, and odd ones dogs. A scene's variants lie close to it."""
    number = int(name.split("/")[-1].removesuffix(".jpg").split("-")[0])
    vector = np.random.default_rng(number).normal(size=64)
    vector[number % 2] += 8
    return (vector + np.random.default_rng(list(name.encode())).normal(0, 0.2, 64)).astype("f4")


def embed(folder, leaving_out=()):
    rows = read_manifest(folder)
    names = [name for name in rows if rows[name]["status"] == "written" and name not in leaving_out]
    attach_values(folder, {"embedding": {name: vector_of(name) for name in names}})


def draw(root):
    images = {}
    for number in range(44):
        split = "train" if number < 40 else "valid"
        images[f"{split}/{('cats', 'dogs')[number % 2]}/{number}.jpg"] = scene(number)
    images[MISLABELLED] = images.pop("train/cats/10.jpg")
    images |= {CROP: cropped(2), LEAK: cropped(40), RELABELLED: cropped(8), UNRELATED: scene(99)}
    images[TILT] = scene(4).rotate(6, Image.Resampling.BICUBIC).resize((240, 180))
    images[TINT] = ImageEnhance.Brightness(scene(5)).enhance(0.75).resize((240, 180))
    images[VISITED] = scene(6)
    ImageDraw.Draw(images[VISITED]).rectangle((110, 80, 150, 120), "white", "black", 8)
    return lay_out(root, {name: encoded(image) for name, image in images.items()})


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedded")
    convert(draw(root / "in"), root / "out", image_size=96)
    assert not copies_in(audit(root / "out"))
    embed(root / "out")
    return root / "out"


def copies_in(result):
    return {each.id: each.other for each in result.suspects if each.issue in COPIES}


def dropped(folder):
    return {name: row["reason"] for name, row in read_manifest(folder).items() if row["reason"]}


def test_audit_lists_altered_copies_and_wrong_labels_with_no_flag(embedded, tmp_path, cli):
    result = audit(embedded)
    assert copies_in(result).items() >= (ORIGINALS | {RELABELLED: "train/cats/8.jpg"}).items()
    assert copies_in(result).keys() <= {*ORIGINALS, RELABELLED, VISITED, "train/cats/6.jpg"}
    assert [each.id for each in result.suspects if each.issue == "leak"] == [LEAK]
    wrong = {each.id: each.other for each in result.suspects if each.issue == "wrong_label"}
    assert wrong == {MISLABELLED: "cats", RELABELLED: "train/cats/8.jpg"}
    summary = json.loads(cli("audit", embedded, "--output", tmp_path / "s.csv", "--json").stdout)
    assert (summary["embedded"], summary["notes"], summary["label_conflicts"]) == (51, [], 1)


def test_against_needs_embeddings_of_one_kind_on_both_sides(embedded, tmp_path):
    source = lay_out(tmp_path / "in", {"12-crop.jpg": encoded(cropped(12))})
    public = tmp_path / "public"
    convert(source, public, image_size=64, container="parquet")
    for result in (audit(embedded, against=public), audit(public, against=embedded)):
        assert f"shardwright attach {public} --function score.py:score" in result.notes[0]
    attach_values(public, {"embedding": {"12-crop.jpg": np.ones(3)}}, source_of("narrow"))
    assert "no embeddings like" in audit(embedded, against=public).notes[0]
    embed(public)
    assert copies_in(audit(embedded, against=public))["train/cats/12.jpg"] == "12-crop.jpg"
    assert copies_in(audit(public, against=embedded)) == {"12-crop.jpg": "train/cats/12.jpg"}
    assert audit(public).embedded == 1


def test_a_vector_without_a_direction_is_reported_and_spoils_no_other(embedded, tmp_path):
    shutil.copytree(embedded, out := tmp_path / "out")
    vectors = {name: vector_of(name) for name in read_manifest(out)}
    vectors[CROP][3] = np.nan
    vectors[TINT][:] = 0
    del vectors[TILT]
    attach_values(out, {"embedding": vectors}, source_of("other"))
    result = audit(out)
    assert copies_in(result).keys() & ORIGINALS.keys() == {LEAK}
    assert result.embedded == 48
    assert f"hashes: 1. Run: shardwright attach {out}" in result.notes[0]
    assert "not finite" in result.notes[1] and result.notes[1].endswith(": 2.")


@pytest.mark.slow
def test_drop_near_drops_only_proven_copies_and_they_stay_out(tmp_path, caplog):
    source, out = draw(tmp_path / "in"), tmp_path / "out"
    convert(source, out, image_size=96, duplicates="drop_near")
    embed(out, leaving_out=[TILT])
    update(out)
    assert dropped(out) == dict.fromkeys([CROP, TINT, LEAK], "near_duplicate")
    assert "compared only their hashes: 1." in caplog.text
    commits = sorted((out / "_commits").iterdir())
    update(out)
    assert sorted((out / "_commits").iterdir()) == commits

    # The dropped images have lost their embeddings. One original is renamed, and one leaves.
    embed(out)
    (source / ORIGINALS[CROP]).rename(source / "train/cats/2-renamed.jpg")
    (source / ORIGINALS[TINT]).unlink()
    write(source / LEAK, encoded(scene(77)))
    update(out)
    assert dropped(out) == dict.fromkeys([CROP, TILT], "near_duplicate")
    assert read_manifest(out)[CROP]["detail"].endswith("copy of train/cats/2-renamed.jpg")
    update(out, duplicates="report")
    assert not dropped(out)


@pytest.mark.parametrize("options", [{}, {"folds": 2}], ids=["stated", "folds"])
@pytest.mark.slow
def test_drop_leaks_drops_only_the_training_copy(embedded, tmp_path, options):
    out = tmp_path / "out"
    update(embedded, out, duplicates="drop_leaks", **options)
    assert dropped(out) == {LEAK: "leak"}
    assert published.read_stats(str(out)).attached["embedding"].count == 50
    update(out, num_shards=2)
    assert dropped(out) == {LEAK: "leak"}


@pytest.mark.slow
def test_a_large_set_without_the_extra_says_so(embedded, tmp_path, monkeypatch):
    monkeypatch.setattr(nearest, "_MOST_WITHOUT_INDEX", 10)
    assert copies_in(audit(embedded)).items() >= ORIGINALS.items()
    monkeypatch.setitem(sys.modules, "faiss", None)
    result = audit(embedded)
    assert not result.embedded and "shardwright[search]" in result.notes[0]
    with pytest.raises(ShardwrightError, match=r"shardwright\[search\]"):
        update(embedded, tmp_path / "out", duplicates="drop_near")


@pytest.mark.parametrize("seed", range(2))
def test_the_index_finds_planted_neighbours_beside_a_crowd_of_equal_vectors(seed, monkeypatch):
    monkeypatch.setattr(nearest, "_MOST_WITHOUT_INDEX", 0)
    monkeypatch.setattr(nearest, "_LARGEST_CELL", 300)
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(20, 32))[rng.integers(0, 20, 3000)] + rng.normal(size=(3000, 32))
    vectors[:500] = vectors[500:1000] + rng.normal(0, 0.2, (500, 32))
    vectors[2000:] = vectors[-1]
    embeddings = Embeddings(*vectors.shape)
    embeddings.put(np.arange(3000), vectors)
    found = nearest.search(embeddings, np.arange(3000))
    assert (found.indices[:500, 0] == np.arange(500, 1000)).mean() > 0.98
    assert (found.indices[2000:] >= 2000).all()
    assert not (found.indices == np.arange(3000)[:, None]).any()


def test_a_sprite_with_another_shirt_is_the_same_scene_but_not_the_same_image():
    def sprite(shirt):
        image = Image.new("RGB", (72, 72), "white")
        ImageDraw.Draw(image).ellipse((22, 6, 50, 34), "orange")
        ImageDraw.Draw(image).rectangle((16, 36, 56, 66), shirt)
        return alignment.AlignableImage.of(image)

    overlay = alignment.overlay(sprite((40, 90, 160)), sprite((40, 130, 110)))
    assert overlay.is_same_scene and not overlay.is_same_image


def test_dots_of_two_colours_are_not_the_same_image():
    dots = []
    for colour in ((85, 172, 238), (140, 142, 214)):
        image = Image.new("RGB", (72, 72), "white")
        ImageDraw.Draw(image).ellipse((0, 0, 71, 71), colour)
        dots.append(alignment.AlignableImage.of(image))
    assert alignment.overlay(dots[0], dots[0]).is_same_image
    assert not alignment.overlay(*dots).is_same_image


@pytest.mark.parametrize(
    ("mode", "ranks", "expected"),
    [("drop_near", [2, 2, 2, 2], {1: "a", 3: "c"}), ("drop_leaks", [0, 1, 2, 2], {2: "b"})],
)
def test_a_chain_of_altered_copies_is_not_followed(mode, ranks, expected):
    same = {"written": True, "is_new": False, "pixels": 1, "labels": ["x"]}
    rows = pa.Table.from_pylist([same | {"id": name} for name in "abcd"])
    chain = copies.Copies(np.arange(4), np.arange(4), np.array([[2, 1, 0], [3, 2, 1]]))
    drops = copies.to_drop(rows, chain, mode, np.array(ranks))
    assert {row: detail[-1] for row, (_, detail) in drops.items()} == expected
