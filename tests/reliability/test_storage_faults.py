import errno
import itertools
import os

import pytest

from beam_pipeline import convert, storage
from beam_pipeline.errors import ChangedError, StorageError
from beam_pipeline.storage import gcs, local
from tests.support.fake_gcs import CUT_BODY, LOST_RESPONSE, RESET
from tests.support.images import draw_folders, encoded, photo
from tests.support.places import InBucket, visible
from tests.support.records import published


@pytest.fixture
def bucket(fake_gcs, monkeypatch):
    monkeypatch.setattr(gcs, "RETRY", gcs.RETRY.with_delay(0.001, 0.01))
    place = InBucket(fake_gcs)
    for number in range(6):
        place.put(f"in/cat/{number}.jpg", encoded(photo(number)))
    return place


@pytest.mark.slow
@pytest.mark.parametrize("fault", [429, 500, 503, RESET, LOST_RESPONSE, CUT_BODY])
def test_every_request_fails_once_and_the_run_succeeds(bucket, fake_gcs, fault):
    convert("gs://bucket/in", "gs://bucket/calm", num_shards=2)
    convert("gs://bucket/in", "gs://bucket/out", num_shards=3)
    tries = {}
    fake_gcs.fault = lambda request: next(tries.setdefault(request, itertools.cycle([fault, None])))
    convert("gs://bucket/in", "gs://bucket/out", num_shards=2, overwrite=True)
    assert {request.action for request in tries} >= {"list", "read", "write", "copy", "delete"}
    assert visible(bucket.files("out")) == visible(bucket.files("calm"))


@pytest.mark.parametrize(("status", "cause"), [(403, "roles/storage"), (503, "503")])
def test_a_lasting_fault_is_never_a_reject(bucket, fake_gcs, monkeypatch, status, cause):
    monkeypatch.setattr(gcs, "RETRY", gcs.RETRY.with_timeout(0.2))
    fake_gcs.fault = lambda request: status if request.name == "in/cat/3.jpg" else None
    with pytest.raises(StorageError, match=rf"(?s)gs://bucket/in/cat/3\.jpg.*{cause}"):
        convert("gs://bucket/in", "gs://bucket/out", max_rejected="100%")
    assert visible(bucket.files("out")) == {}


@pytest.mark.slow
@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_source_that_changes_after_the_listing(place, monkeypatch, change):
    for number in range(3):
        place.put(f"in/{number}.jpg", encoded(photo(number)))
    victim, read = f"{place.url}/in/1.jpg", storage.read

    def meddling_read(path, **keywords):
        if path == victim and change == "deleted":
            storage.delete(path)
        elif path == victim:
            place.put("in/1.jpg", encoded(photo(9)))
        return read(path, **keywords)

    with monkeypatch.context() as patch, pytest.raises(ChangedError, match=r"1\.jpg changed"):
        patch.setattr(storage, "read", meddling_read)
        convert(f"{place.url}/in", f"{place.url}/out", max_rejected="100%")
    counts = convert(f"{place.url}/in", f"{place.url}/out").counts
    assert (counts.written, counts.rejected) == (2 if change == "deleted" else 3, 0)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [(".jpg", r"000\.jpg: Permission denied"), (".tmp", r"(?s)No space left.*Free some space")],
)
def test_an_unreadable_file_and_a_full_disk(tmp_path, monkeypatch, suffix, message):
    def faulty_open(path, mode, **keywords):
        if path.endswith(suffix) and suffix == ".jpg":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return open("/dev/full" if path.endswith(suffix) else path, mode, **keywords)

    monkeypatch.setattr(local, "open", faulty_open, raising=False)
    with pytest.raises(StorageError, match=message):
        convert(draw_folders(tmp_path / "in", {"": 1}), tmp_path / "out", max_rejected="100%")
    assert published(tmp_path / "out") == {}


@pytest.mark.slow
def test_a_mount_without_hard_links(tmp_path, monkeypatch):
    source = draw_folders(tmp_path / "in", {"cat": 4})
    convert(source, tmp_path / "expected", num_shards=2)

    def no_link(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "link", no_link)
    convert(source, tmp_path / "out", num_shards=3)
    convert(source, tmp_path / "out", num_shards=2, overwrite=True)
    assert published(tmp_path / "out") == published(tmp_path / "expected")
