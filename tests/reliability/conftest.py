import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert
from tests.support.images import encoded, write
from tests.support.places import InBucket, InS3, OnDisk


@pytest.fixture(params=["disk", "bucket", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return OnDisk(tmp_path, monkeypatch)
    if request.param == "s3":
        return InS3(*map(request.getfixturevalue, ("s3_server", "s3_bucket")))
    return InBucket(request.getfixturevalue("fake_gcs"))


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """Makes `in`, with noisy images that outweigh all metadata, and `out`, with 3 MB of shards."""
    root, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for number in range(128):
        image = Image.fromarray(rng.integers(0, 256, (160, 160, 3), np.uint8))
        write(root / f"in/{number % 2}/{number}.jpg", encoded(image, quality=90))
    convert(root / "in", root / "out", num_shards=6)
    return root


@pytest.fixture
def cut_short(monkeypatch):
    """Gives a function that runs a conversion, and ends it just before it claims its folder."""

    def run(*arguments, **options):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("beam_pipeline.writing.commit.publish", lambda *_: 1 / 0)
            convert(*arguments, **options)

    return run
