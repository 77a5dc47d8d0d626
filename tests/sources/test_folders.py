import os

import pytest

import beam_pipeline
from tests.support.annotated import read
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.records import by_name, read_records, shard_bytes

JPEG = encoded(photo())


def split_and_labels(root, **options):
    return {name: (each.split, *each.labels) for name, each in read(root, **options)[0].items()}


@pytest.mark.parametrize(
    "expected",
    [
        {"a.jpg": (None,), "b.png": (None,)},
        {"cat/a.jpg": (None, "cat"), "dog/deep/er/b.jpg": (None, "dog")},
        {"Training/cat/a.jpg": ("train", "cat"), "DEV/cat/b.jpg": ("validation", "cat")},
        {"train2017/a.jpg": ("train",), "val2017/b.jpg": ("validation",)},
        {"train/cat/a.jpg": ("train", "cat"), "test/b.jpg": ("test",)},
        {"valid/test/a.jpg": ("validation", "test")},
        {"bus/a.jpg": (None, "bus"), "train/b.jpg": (None, "train")},
        {"trainers/a.jpg": (None, "trainers"), "test_tube/b.jpg": (None, "test_tube")},
    ],
)
def test_layouts(tmp_path, expected):
    for name in expected:
        write(tmp_path / name, JPEG)
    assert split_and_labels(tmp_path) == expected


def test_flat_invents_no_class(tmp_path):
    draw_folders(tmp_path, {"2019": 1, "2020": 1})
    assert set(split_and_labels(tmp_path, input_format="flat").values()) == {(None,)}


def test_odd_names_and_clutter_read_alike_on_disk_and_in_a_bucket(tmp_path, emulator_bucket):
    images = ["a b/é [1].jpg", "a b/é 1.jpg", "猫/*?.JPG", "猫/#50%25.jpg", "猫/no extension"]
    clutter = [".hidden/a.jpg", "猫/._a.jpg", "__MACOSX/猫/a.jpg", "猫/.ipynb_checkpoints/a.jpg"]
    for name in images + clutter:
        write(tmp_path / "train" / name, JPEG)
    for name in ("LICENSE.txt", "猫/Thumbs.db", "notes/README"):
        write(tmp_path / "train" / name, b"words")
    write(tmp_path / "train2/dog/sibling.jpg", JPEG)
    bucket = emulator_bucket.upload(tmp_path, "data")
    emulator_bucket.put("data/train/empty/", b"")

    local = beam_pipeline.convert(f"{tmp_path}/train/", tmp_path / "local")
    remote = beam_pipeline.convert(f"{bucket}/train/", tmp_path / "remote")
    assert local.classes == remote.classes == ["a b", "猫"]
    assert (local.counts.ignored, remote.counts.ignored) == (7, 8)
    assert by_name(read_records(tmp_path / "local")).keys() == set(images)
    assert shard_bytes(tmp_path / "local") == shard_bytes(tmp_path / "remote")


def test_links_pipes_and_names_that_are_not_utf8(tmp_path):
    root = draw_folders(tmp_path / "in", {"cat": 1})
    (root / "dog").symlink_to(draw_folders(tmp_path / "elsewhere", {"": 1}))
    (root / "cat/loop").symlink_to(root)
    (root / "cat/dangling.jpg").symlink_to(tmp_path / "gone")
    os.mkfifo(root / "cat/pipe.jpg")
    write(root / os.fsdecode(b"cat/caf\xe9.jpg"), JPEG)
    stats = beam_pipeline.convert(root, tmp_path / "out", max_rejected=2)
    names = by_name(read_records(tmp_path / "out")).keys()
    assert names == {"cat/000.jpg", "dog/000.jpg", "cat/caf\\xe9.jpg"}
    assert stats.rejects == {"missing": 1, "empty": 1}


def test_one_vocabulary_in_numeric_order_and_unlabelled_tests(tmp_path):
    folders = {"train/10": 1, "train/9": 1, "train/0": 1, "valid/10": 1, "test": 1, "sample/9": 1}
    draw_folders(tmp_path / "in", folders)
    stats = beam_pipeline.convert(tmp_path / "in", tmp_path / "out", max_rejected=1)
    records = by_name(read_records(tmp_path / "out"))
    assert stats.classes == ["0", "9", "10"]
    assert records["valid/10/000.jpg"]["image/class/label"] == [2]
    assert "image/class/label" not in records["test/000.jpg"]
    assert stats.warnings == ["validation has no image of class 0, 9."]
    assert stats.rejects == {"outside_splits": 1}


def test_an_output_inside_the_input_is_not_read(tmp_path, cli):
    draw_folders(tmp_path, {"train/cat": 2})
    command = "convert", "--input", tmp_path, "--output", tmp_path / "records"
    assert cli(*command).returncode == 0
    write(tmp_path / "records/preview.jpg", JPEG)
    assert "up to date" in cli(*command).stderr


def test_no_images_says_where_it_looked_and_what_it_saw(tmp_path, cli):
    write(tmp_path / "in/photos.7z", b"PK")
    for name, seen in {"in": "1 .7z", "absent": ""}.items():
        result = cli("convert", "--input", tmp_path / name, "--output", tmp_path / "out")
        assert result.returncode == 1
        assert str(tmp_path / name) in result.stderr and seen in result.stderr
    assert not (tmp_path / "out").exists()
