"""Objects that were uploaded with `Content-Encoding: gzip`."""

import functools
import gzip

import pytest

import beam_pipeline
from beam_pipeline import storage
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.storage import gzip_encoding
from tests.support.containers import files_of, jpeg, packed
from tests.support.images import write

TEXT = b"".join(b"line %d\n" % number for number in range(5000))
everywhere = pytest.mark.parametrize("upload", ["gs", "s3"], indirect=True)


@pytest.fixture
def upload(request):
    if request.param == "s3":
        bucket = request.getfixturevalue("s3_bucket")
        url, put = bucket.url, bucket.put
    else:
        url, put = (
            "gs://bucket",
            functools.partial(request.getfixturevalue("fake_gcs").put, "bucket"),
        )

    def upload(name, stored):
        put(name, stored, "gzip")
        return f"{url}/{name}"

    return upload


@everywhere
def test_it_reads_as_the_file_that_was_uploaded(upload):
    path = upload("file", stored := gzip.compress(TEXT))
    _, size, version = storage.stat(path)

    assert storage.read(path) == storage.read(path, version=version) == TEXT
    assert storage.read(path, 0, 100) == TEXT[:100]
    with storage.open_stream(path) as stream:
        assert (stream.read(), stream.seek(7), stream.readline()) == (TEXT, 7, b"line 1\n")
    assert storage.read(path, 5, size, version) == stored[5:]
    assert storage.read(upload("mislabelled", TEXT)) == TEXT


@everywhere
def test_what_cannot_be_read_is_explained(upload, monkeypatch):
    path = upload("file", stored := gzip.compress(TEXT))

    for start in (5, len(stored) + 5):
        with pytest.raises(StorageError, match=r"a part of .*file: .* Content-Encoding: gzip"):
            storage.read(path, start, start + 10)
    with pytest.raises(StorageError, match=r"cut: .* damaged"):
        storage.read(upload("cut", stored[:-20]))
    monkeypatch.setattr(gzip_encoding, "_MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(StorageError, match="expands to over 1,000 bytes"):
        storage.read(path)


@pytest.mark.parametrize(
    ("upload", "in_archive"), [("gs", True), ("s3", False)], indirect=["upload"]
)
def test_a_table_and_its_images_are_converted(upload, in_archive, tmp_path):
    images = {f"photos/{number}.jpg": jpeg(number) for number in range(3)}
    files = {"photos.tar.gz": packed(images, "tar.gz")} if in_archive else images
    table = b"image,label\nphotos/0.jpg,cat\nphotos/1.jpg,dog\nphotos/2.jpg,cat\n"
    for name, data in files.items():
        upload(f"in/{name}", gzip.compress(data))
    folder = upload("in/labels.csv", gzip.compress(table)).removesuffix("/labels.csv")

    stats = beam_pipeline.convert(folder, tmp_path / "out")

    assert (stats.counts.written, list(stats.classes)) == (3, ["cat", "dog"])
    assert beam_pipeline.open_dataset(tmp_path / "out", "train")["photos/1.jpg"]["label"] == 1


@everywhere
def test_a_shard_is_refused_by_the_name_of_its_encoding(upload, tmp_path, cli):
    write(tmp_path / "in/a/0.jpg", jpeg(0))
    beam_pipeline.convert(tmp_path / "in", tmp_path / "out")
    for name, data in files_of(tmp_path / "out").items():
        folder = upload(f"set/{name}", gzip.compress(data)).removesuffix(f"/{name}")

    with pytest.raises(DataError, match=r"tfrecord is stored with Content-Encoding: gzip"):
        beam_pipeline.open_dataset(folder)
    assert "tfrecord: stored with Content-Encoding: gzip" in cli("verify", folder).stderr
