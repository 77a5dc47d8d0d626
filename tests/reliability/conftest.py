import pytest

from tests.support.places import InBucket, InS3, OnDisk


@pytest.fixture(params=["disk", "bucket", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return OnDisk(tmp_path, monkeypatch)
    if request.param == "s3":
        return InS3(*map(request.getfixturevalue, ("s3_server", "s3_bucket")))
    return InBucket(request.getfixturevalue("fake_gcs"))
