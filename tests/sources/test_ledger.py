"""Every file and every annotation is accounted for, and what may be a mistake draws a warning."""

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert
from beam_pipeline.errors import DataError
from tests.support.annotated import coco, images, lay_out, voc_xml
from tests.support.images import encoded
from tests.support.records import read_list

PETS = images("cats/a.jpg") | {"dogs/b.jpg": encoded(Image.new("RGB", (9, 9)))}
BOX = {"bbox": [1, 1, 9, 9], "segmentation": [[1, 1, 9, 1, 9, 9]]}


def tiff(*pages):
    first, *rest = map(Image.fromarray, pages)
    return encoded(first, "TIFF", save_all=True, append_images=rest)


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    files = images("train/a.jpg", "train/b.jpg", "train/spare.jpg", "val/c.jpg")
    files |= {
        "train.json": coco(["a.jpg", "b.jpg"], [BOX, BOX, {"bbox": [1, 1, 2, 2]}, {"caption": "x"}])
    }
    files |= {"val.json": coco(["c.jpg"], [BOX]), "README.md": "", "train/.DS_Store": ""}
    return lay_out(tmp_path_factory.mktemp("in"), files)


def test_each_split_counts_its_annotations_and_ignored_files_are_listed(counted, tmp_path, cli):
    stats = convert(counted, tmp_path, include="masks,captions")
    held = [
        [each[key] for key in ("count", "objects", "masks", "captions")]
        for each in stats["splits"].values()
    ]
    assert held == [[2, 3, 2, 1], [1, 1, 1, 0]]
    assert {row["path"]: row["reason"] for row in read_list(tmp_path, "ignored")} == {
        "README.md": ".md",
        "train/.DS_Store": "hidden",
        "train/spare.jpg": "image without annotation",
    }
    assert any(each.startswith("validation has no captions") for each in stats.warnings)
    assert cli("verify", tmp_path).returncode == 0
    summary = " ".join(cli("inspect", tmp_path).stdout.split())
    assert "train 2 3 2 1 validation 1 1 1 0" in summary and "/ignored" in summary


def test_plan_shows_the_counts_and_how_it_read_the_layout(counted, tmp_path, cli):
    shown = " ".join(cli("plan", "--input", counted, "--include", "masks,captions").stdout.split())
    assert "val.json, for validation, names c.jpg: val/c.jpg" in shown
    assert "train 2 3 2 1 validation 1 1 1 0" in shown and "such as train/spare.jpg" in shown
    source = lay_out(tmp_path, images("Pets/Valid/cat/a.jpg", "Pets/train/dog/b.jpg"))
    shown = " ".join(cli("plan", "--input", source).stdout.split())
    assert "Pets is a wrapper, Valid is the split validation, cat is a class" in shown


WARNED = {
    "only one class, cats": images("cats/a.jpg"),
    "--class_masks": images("images/a.jpg", "images/b.jpg", "images/c.jpg", "masks/a.png"),
    "have the stems of images": PETS | {"cats/a.mat": "1"},
    "see --line_format": PETS | {"cats/a.txt": "Car" + " 1" * 14},
    "train_test_split.txt": PETS | {"train_test_split.txt": "1 1\n2 0\n"},
    "may list the test images": images("a.jpg") | {"l.csv": "a.jpg,cat", "test_list.txt": "17"},
    "none of the set's splits": images("a.jpg", "b.jpg")
    | {"a.xml": voc_xml(), "b.xml": voc_xml(), "ImageSets/Main/train.txt": "a"},
    "several categories called 'cat'": images("a.jpg")
    | {"c.json": coco(["a.jpg"], [BOX], ("cat", "cat"))},
    "Files read as cp932": images("a.jpg")
    | {"a.txt": "犬が公園の芝生の上を走っています".encode("cp932")},
    "more than 8 bits that use little of their range: 1": {
        "a.tif": tiff(np.full((4, 4), 4095, np.uint16)),
        "b.tif": tiff(np.full((4, 4), 40000, np.uint16)),
    },
    "TIFFs of several pages: 1": {
        "a.tif": tiff(*np.zeros((2, 4, 4), np.uint8)),
        **{f"{n}.tif": tiff(np.full((4, 4), n, np.uint8)) for n in range(1, 10)},
    },
}


@pytest.mark.parametrize("words", WARNED)
def test_a_likely_mistake_draws_one_warning(tmp_path, words):
    source = lay_out(tmp_path / "in", WARNED[words])
    [warning] = convert(
        source / "t.csv" if "t.csv" in WARNED[words] else source, tmp_path / "out"
    ).warnings
    assert words in warning


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--class_masks", "TIFFs of several pages: 1"])
def test_strict_publishes_nothing_and_also_refuses_what_was_published(tmp_path, words, cli):
    source, out = lay_out(tmp_path / "in", WARNED[words]), tmp_path / "out"
    assert cli("plan", "--input", source, "--strict").returncode == 1
    with pytest.raises(DataError, match=f"(?s)--strict allows no warning.*{words}"):
        convert(source, out, strict=True)
    assert not [*out.glob("*.json"), *out.glob("*.tfrecord")]
    convert(source, out)
    with pytest.raises(DataError, match=words):
        convert(source, out, strict=True)


def test_strict_passes_a_sound_input_whatever_its_shards(tmp_path):
    source = lay_out(tmp_path / "in", PETS | {"README.md": "Pets"})
    assert "shards" in convert(source, tmp_path / "out", strict=True, num_shards=9).warnings[0]


def test_strict_refuses_one_image_in_two_splits(tmp_path):
    source = lay_out(tmp_path / "in", images("train/a.jpg", "test/a.jpg"))
    with pytest.raises(DataError, match="in more than one split"):
        convert(source, tmp_path / "out", strict=True)
