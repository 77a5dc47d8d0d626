"""A tar stores a file with several names once. Each name is an image."""

import os
import tarfile

import pytest

import beam_pipeline
from tests.support.annotated import lay_out, shown
from tests.support.containers import jpeg, pack
from tests.support.records import by_name, read_records


def hard_link(name, target):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = tarfile.LNKTYPE, target
    return info, b""


@pytest.mark.parametrize("compression", ["", "gz"])
def test_a_hard_link_has_the_bytes_of_its_target(tmp_path, compression):
    folder = lay_out(tmp_path / "in", {"cat/1.jpg": jpeg(1), "dog/2.jpg": jpeg(2)})
    os.link(folder / "cat/1.jpg", folder / "dog/3.jpg")
    source = tmp_path / "download"
    with tarfile.open(source, f"w:{compression}", format=tarfile.GNU_FORMAT) as archive:
        archive.add(folder, ".")
        assert archive.getmember("./dog/3.jpg").islnk()
    beam_pipeline.convert(source, tmp_path / "out")
    records = by_name(read_records(tmp_path / "out"))
    assert {name: record["image/encoded"] for name, record in records.items()} == {
        "cat/1.jpg": [jpeg(1)],
        "dog/2.jpg": [jpeg(2)],
        "dog/3.jpg": [jpeg(1)],
    }


def test_linked_annotations_and_a_file_that_was_packed_twice(tmp_path, read):
    members = [("a.jpg", jpeg(1)), ("a.cls", b"7"), ("b.jpg", jpeg(2))]
    members += [hard_link("b.cls", "a.cls"), hard_link("a.jpg", "a.jpg")]
    samples, _ = read(pack(tmp_path / "set.tar", members))
    assert shown(samples, "labels") == {"a.jpg": ("7",), "b.jpg": ("7",)}
    assert samples["a.jpg"].size == len(jpeg(1))


def test_a_hard_link_never_leads_out_of_its_archive(tmp_path, read):
    lay_out(tmp_path, {"private.jpg": jpeg(2)})
    members = [("a.jpg", jpeg(1)), hard_link("b.jpg", str(tmp_path / "private.jpg"))]
    samples, _ = read(pack(tmp_path / "set.tar", members))
    assert samples["b.jpg"].version.startswith("!link")
