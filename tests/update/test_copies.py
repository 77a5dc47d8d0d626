"""A copy of a data set follows the images that its original stores, not their source files."""

import pytest

from beam_pipeline import ShardwrightError, convert, diff, plan, update
from tests.support import released
from tests.support.annotated import lay_out
from tests.support.places import InBucket, OnDisk
from tests.support.versions import counts, jpeg, stored

# It blacks out a small corner of the images of class `a`, and returns the others as they are.
REDACT = """
def f(image, sample):
    if sample.labels == ("a",):
        image.paste((0, 0, 0), (8, 8, 12, 12))
    return image
"""
KEEP = "def f(image, sample):\n    return image\n"


def stored_images(folder):
    return {name: record.picture for name, record in stored(folder).items()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out("in", {f"{'ab'[n % 2]}/{n}.jpg": jpeg(n) for n in range(1, 7)})
    lay_out(".", {"redact.py": REDACT, "keep.py": KEEP})
    convert("in", "v1", image_size="24,16", image_format="png", transform="keep.py:f")
    return tmp_path


@pytest.mark.parametrize("flags", [{}, {"image_size": 24}, {"image_size": 20}], ids=str)
@pytest.mark.slow
def test_an_update_of_the_copy_takes_the_redacted_images(project, flags):
    convert("v1", "v2", **flags)
    convert("v1", "before", **flags)
    assert update("v1", transform="redact.py:f").changes.changed == 3

    assert plan(base="v2").changes.changed == 3
    assert counts(update("v2").changes) == {"changed": 3, "unchanged": 3}

    convert("v1", "fresh", **flags)
    assert stored_images("v2") == stored_images("fresh") != stored_images("before")
    assert diff("before", "v2").changed == 3 and diff("fresh", "v2").changed == 0


@pytest.mark.slow
def test_the_copy_is_no_longer_up_to_date(project):
    convert("v1", "v2")
    update("v1", transform="redact.py:f")
    with pytest.raises(ShardwrightError, match="made from other images"):
        convert("v1", "v2")
    convert("v1", "v2", overwrite=True)
    assert stored_images("v2") == stored_images("v1")


@pytest.mark.slow
def test_resharding_the_original_leaves_the_copy_up_to_date(project, cli):
    convert("v1", "v2")
    update("v1", num_shards=2, transform="keep.py:f")
    assert "up to date" in cli("update", "v2").stderr


@pytest.mark.slow
def test_a_copy_that_a_release_made_follows_too(fake_gcs, tmp_path):
    bucket, old = InBucket(fake_gcs), released.DATA_SETS / "1-copied"
    released.relive("1-copied", fake_gcs)
    bucket.restore("out", OnDisk(released.DATA_SETS, None).files("1-copied"))
    lay_out(tmp_path, {"black.py": "def f(image, sample):\n    return image.point(lambda v: 0)\n"})
    update("gs://bucket/first", transform=f"{tmp_path}/black.py:f")

    update("gs://bucket/out")

    first, out = (lay_out(tmp_path / name, bucket.files(name)) for name in ("first", "out"))
    assert stored_images(out) == stored_images(first) != stored_images(old)
    assert diff(old, out).changed == 12
