"""A bad member is rejected, and a bad archive is an error. No member is written to its path."""

import gzip
import struct
import tarfile
import tracemalloc
import zipfile

import pytest

import beam_pipeline
from beam_pipeline.errors import DataError
from beam_pipeline.sources.containers import container
from tests.support.containers import jpeg, pack, packed
from tests.support.images import write
from tests.support.records import read_list

GOOD = [(f"{name}/{n}.jpg", jpeg(n)) for n, name in enumerate(["cat", "dog", "cat", "dog"])]
pytestmark = pytest.mark.filterwarnings("ignore:Duplicate name")


def rejects(source, tmp_path, **options):
    stats = beam_pipeline.convert(source, tmp_path / "a/out", max_rejected="100%", **options)
    assert stats.classes == ["cat", "dog"]
    assert {path.name for path in (tmp_path / "a").iterdir()} == {"out"}
    return {row["id"]: row["reason"] for row in read_list(tmp_path / "a/out", "rejected")}, stats


def link(name, kind):
    if kind.endswith("zip"):
        info = zipfile.ZipInfo(name)
        info.external_attr = 0o120777 << 16
        return info, b"/etc/passwd"
    info = tarfile.TarInfo(name)
    info.type, info.linkname = tarfile.SYMTYPE, "/etc/passwd"
    return info, b""


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_names_that_climb_links_and_repeated_names(kind, tmp_path):
    bad = [("../x.jpg", jpeg(5)), ("cat/../../../y.jpg", jpeg(6)), ("../z.txt", b"text")]
    bad += [link("cat/link.jpg", kind), link("notes", kind), ("cat/0.jpg", jpeg(7))]
    found, stats = rejects(pack(tmp_path / f"set.{kind}", [*GOOD, *bad]), tmp_path)
    assert found == {
        "../x.jpg": "unsafe_name",
        "cat/../../../y.jpg": "unsafe_name",
        "cat/link.jpg": "link",
        "cat/0.jpg": "repeated_name",
    }
    assert (stats.counts.written, stats.ignored) == (3, {"unsafe member": 2})
    assert "Members of archives that are links" in stats.warnings[0]


def test_a_repeated_annotation_file_draws_a_warning(tmp_path):
    tables = [("labels.csv", f"image,label\ncat/0.jpg,{name}\n".encode()) for name in "ab"]
    stats = beam_pipeline.convert(pack(tmp_path / "set.tar", GOOD[:1] + tables), tmp_path / "out")
    assert stats.classes == ["b"] and "a later one of the same name" in stats.warnings[0]


@pytest.mark.parametrize("kind", ["zip", "stored.zip"])
def test_a_bad_checksum_rejects_an_image_and_stops_at_annotations(kind, tmp_path, read):
    def with_wrong_sum(files):
        data = bytearray(packed(files, kind))
        data[data.index(b"PK\1\2") + 16] ^= 1
        return write(tmp_path / "set.zip", data)

    assert rejects(with_wrong_sum(GOOD), tmp_path)[0] == {"cat/0.jpg": "damaged"}
    with pytest.raises(DataError, match=r"set.zip/labels.csv: .* does not match its checksum"):
        read(with_wrong_sum([("labels.csv", b"image,label\ncat/0.jpg,a\n"), *GOOD]))


def _with_field(offset, value):
    data = bytearray(packed(GOOD))
    struct.pack_into("<H", data, data.index(b"PK\1\2") + offset, value)
    return data


def _flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def _nested(times):
    return packed({"inner.zip": _nested(times - 1)} if times else GOOD)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (_with_field(8, 1), "it is encrypted"),
        (_with_field(10, 9), "compressed with Deflate64"),
        (_flipped(packed(GOOD, "tar.gz"), -6), "its compressed data is damaged"),
        (packed(GOOD, "tar.gz")[:-4], "it is cut short"),
        (packed(GOOD, "tar")[: 512 + -(-len(jpeg(0)) // 512) * 512], "it is cut short"),
        (_flipped(packed(GOOD, "tar"), 514 + -(-len(jpeg(0)) // 512) * 512), "damaged at byte"),
        (b"<html>Sign in to download</html>", "not a zip or a tar"),
        (b"", "it is empty"),
        (_nested(4), "is nested over 4 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_that_cannot_be_read(data, cause, tmp_path, read):
    with pytest.raises(DataError, match=f"set.zip.*{cause}"):
        read(write(tmp_path / "in/set.zip", data).parent)


def _long_header():
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    return gzip.compress(header.tobuf() + bytes(30_000_000), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda zeros: packed({f"{n}.jpg": zeros for n in range(4)}),
        lambda zeros: packed({f"{n}.jpg": zeros for n in range(4)}, "tar.gz"),
        lambda zeros: packed({"labels.json": zeros * 4}),
        lambda zeros: gzip.compress(packed(GOOD, "tar") + zeros * 4),
        lambda zeros: packed({f"{n}.zip": packed({"a.jpg": zeros[:900_000]}) for n in range(200)}),
        lambda zeros: _long_header(),
    ],
    ids=["zip", "tar.gz", "annotations", "padding", "nested", "header"],
)
def test_a_bomb_is_refused_in_little_memory(make, tmp_path, read, monkeypatch):
    monkeypatch.setattr(container, "_FREE_BYTES", 1_000_000)
    source = write(tmp_path / "set.zip", make(bytes(10_000_000)))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"set.zip.*(may be a bomb|damaged at byte 0)"):
            read(source)
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_a_member_is_never_unpacked_past_its_stated_size(tmp_path):
    data = bytearray(
        packed([("cat/liar.jpg", bytes(5_000_000)), ("cat/big.jpg", bytes(9000)), *GOOD])
    )
    struct.pack_into("<L", data, data.index(b"PK\1\2") + 24, 100)
    found, _ = rejects(write(tmp_path / "set.zip", data), tmp_path, max_file_bytes=8000)
    assert found == {"cat/liar.jpg": "damaged", "cat/big.jpg": "too_many_bytes"}
