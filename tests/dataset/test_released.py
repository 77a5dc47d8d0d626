"""Data sets of every format version keep opening. The files in released/ are never rewritten."""

import shutil

import numpy as np
import pytest

from beam_pipeline import convert
from beam_pipeline.dataset.stats import FORMAT_VERSION
from beam_pipeline.training import load
from tests.support import golden, released
from tests.support.images import draw_folders
from tests.support.places import InBucket, OnDisk
from tests.support.records import published

# For each data set: its record count over all sizes, and the shapes of one training example.
CONTENTS = {
    "1": (4, {"image": (8, 8, 3), "label": ()}),
    "1-kaggle": (4, {"image": (8, 8, 3), "label": ()}),
    "1-sizes": (8, {"image": (8, 8, 3), "label": ()}),
    "1-masks": (8, {"image": (32, 32, 3), "boxes": (2, 4), "masks": (2, 32, 32)}),
    "1-features": (4, {"features": (6, 6, 4), "label": ()}),
}
CONTENTS |= dict.fromkeys(["2", "2-array_record", "2-webdataset", "3"], CONTENTS["1"])


@pytest.fixture(params=CONTENTS)
def old(request, tmp_path):
    return shutil.copytree(released.DATA_SETS / request.param, tmp_path / request.param)


def test_every_format_version_has_a_folder():
    assert set(map(str, range(1, FORMAT_VERSION + 1))) <= CONTENTS.keys()


def test_it_opens_whole(old, cli):
    records, shapes = CONTENTS[old.name]
    assert cli("verify", old, "--decode").stdout.startswith(f"OK: {records} records")
    assert [cli(command, old).returncode for command in ("inspect", "report")] == [0, 0]
    batch = next(iter(load(old, "train", batch_size=2, training=False)))
    assert {name: batch[name].shape[1:] for name in shapes} == shapes


@pytest.mark.parametrize("name", ["1", "1-features"])
def test_labels(name):
    [batch] = load(released.DATA_SETS / name, "train", batch_size=3, training=False)
    assert sorted(batch["label"].numpy()) == [0, 0, 1]


@pytest.mark.parametrize(("name", "size"), [("1-kaggle", 8), ("1-sizes", "16x8")])
def test_each_image_and_label_belongs_to_its_id(name, size):
    fields = ["id", "image", "label"]
    batches = load(released.DATA_SETS / name, "train", 1, size, training=False, fields=fields)
    for batch in batches.as_numpy_iterator():
        image_id = batch["id"][0].decode()
        assert batch["label"][0] == ["cat", "dog"].index(image_id[:3])
        # JPEG keeps a corner's brightness, though not its colour.
        drawn = np.frombuffer(golden.picture(image_id)[-3:], np.uint8)
        luma = [0.299, 0.587, 0.114]
        assert batch["image"][0, -1, -1] @ luma == pytest.approx(drawn @ luma, abs=10)


def test_masks_lie_in_their_boxes():
    [batch] = load(released.DATA_SETS / "1-masks", "train", 8, training=False).as_numpy_iterator()
    for box, mask in zip(batch["boxes"].reshape(-1, 4), np.vstack(batch["masks"]), strict=True):
        points = (np.argwhere(mask) + 0.5) / 32
        assert len(points) > 10 and (points >= box[:2]).all() and (points <= box[2:]).all()


@pytest.mark.parametrize("name", released.CONVERSIONS)
def test_it_is_up_to_date_under_the_same_command(name, fake_gcs, cli):
    command = released.conversion(name, bucket := InBucket(fake_gcs))
    bucket.restore("out", files := OnDisk(released.DATA_SETS, None).files(name))
    assert "is up to date" in cli(*command).stderr
    assert bucket.files("out") == files


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    root = tmp_path_factory.mktemp("fresh")
    convert(draw_folders(root / "in", {"": 1}), root / "out")
    return root


def test_it_can_be_overwritten(old, fresh):
    convert(fresh / "in", old, overwrite=True)
    assert published(old) == published(fresh / "out")
