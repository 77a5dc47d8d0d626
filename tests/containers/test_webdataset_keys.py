"""A WebDataset's key ends at the first dot. In other archives, dots are just part of a name."""

import pytest

from beam_pipeline.errors import DataError
from beam_pipeline.stops import StopError
from tests.support.annotated import shown
from tests.support.containers import jpeg, pack
from tests.support.records import by_name, read_records
from tests.support.stops import way_with


def shard(path, fields, count=3):
    """Writes a tar in which every member has its own content."""
    members = {}
    for key in range(count):
        for number, field in enumerate(fields.split()):
            seed = 10 * key + number
            is_text = field.endswith(("txt", "cls", "cap", "blurb"))
            text = f"{seed}" if field.endswith("cls") else f"Photo number {seed}"
            members[f"{key:03d}.{field}"] = (
                text.encode() if is_text else jpeg(seed, (20 + seed, 20))
            )
    return pack(path, members)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ("input.jpg output.cls depth.png", {}),
        ("jpg cls depth.png seg.png", {}),
        ("image.jpg cls caption.txt", {}),
        ("rgb.jpg depth.png", {}),
        ("right.jpg cls left.jpg", {"image_column": "right.jpg"}),
        ("1.jpg cls 0.jpg", {"image_column": "1.jpg"}),
        ("jpg fine.cls coarse.cls", {"label_column": "fine.cls"}),
        ("jpg cls png", {"image_column": "jpg"}),
        ("jpg fine.cls cls", {"label_column": "fine.cls"}),
    ],
)
def test_the_samples_are_those_of_the_library(tmp_path, read, fields, options, count):
    import webdataset

    source = shard(tmp_path / "00000.tar", fields, count)
    image, second, *_ = fields.split()
    expected = {
        f"{each['__key__']}.{image}": (
            len(each[image]),
            (each[second].decode(),) if second.endswith("cls") else (),
            (each["caption.txt"].decode(),) if "caption.txt" in each else (),
        )
        for each in webdataset.WebDataset(str(source), shardshuffle=False)
    }
    samples, _ = read(source, **options)
    assert {name: (s.size, s.labels, s.captions) for name, s in samples.items()} == expected


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("name", "fields", "image"),
    [
        ("a.tar", "img cap", "img.jpg"),
        ("a.tar.gz", "photo txt", "photo.jpg"),
        ("a.tar", "img cap cls", "img.jpg"),
        ("a.tar", "image.jpg caption.txt", "image.jpg"),
        ("a.tar", "jpg en.cap", "jpg"),
    ],
)
def test_members_with_their_own_endings(tmp_path, read, name, fields, image, count):
    samples, _ = read(shard(tmp_path / name, fields, count))
    assert shown(samples, "captions") == {
        f"{key:03d}.{image}": (f"Photo number {10 * key + 1}",) for key in range(count)
    }
    assert all(bool(sample.labels) == ("cls" in fields) for sample in samples.values())


@pytest.mark.parametrize(
    ("fields", "input_format"), [("pic blurb", "captions"), ("jpg blurb cls", "webdataset")]
)
def test_text_under_an_unknown_ending_is_asked_about(tmp_path, read, fields, input_format):
    source = shard(tmp_path / "a.tar", fields, count=2)
    with pytest.raises(StopError, match=f"2 captions:\n.*--input_format={input_format}"):
        read(source)
    samples, _ = read(source, input_format=input_format)
    captions = sorted(shown(samples, "captions").values())
    assert captions == [("Photo number 1",), ("Photo number 11",)]


def test_what_is_left_out_is_listed(tmp_path, read):
    _, found = read(shard(tmp_path / "a.tar.gz", "input.jpg output.cls depth.png"))
    assert found.diagnostics.ignored == {"other field of a sample": 3}
    assert "end in depth.png were not read" in min(found.diagnostics.warnings)


def test_two_photos_of_a_sample_stop(tmp_path, cli, read):
    source = shard(tmp_path / "a.tar", "left.jpg right.jpg")
    stopped = cli("convert", source, tmp_path / "out")
    assert stopped.returncode == 1
    assert cli(*way_with("right.jpg", stopped.stderr)).returncode == 0
    records = by_name(read_records(tmp_path / "out"))
    assert records.keys() == {"000.right.jpg", "001.right.jpg", "002.right.jpg"}
    assert len(read(source, accept="every_image")[0]) == 6
    with pytest.raises(DataError, match=r"one of: left\.jpg, right\.jpg"):
        read(source, image_column="top.jpg")


@pytest.mark.parametrize(
    ("fields", "way"),
    [("jpg fine.cls coarse.cls", "--label_column=fine.cls"), ("jpg png cls", "--image_column=png")],
)
def test_two_members_of_one_kind_stop(tmp_path, read, fields, way):
    with pytest.raises(StopError, match=way):
        read(shard(tmp_path / "a.tar", fields))


@pytest.mark.parametrize(
    "stems",
    [
        "cat.1 cat.12 dog.1 dog.12",
        "a_jpg.rf.123 a_jpg.rf.abc b_jpg.rf.123 b_jpg.rf.abc",
        "my.cat my.dog my.bird",
        "001.defect 002.defect 003.normal 004.depth",
        "2024.01.02 2024.01.03 2025.01.02 2025.01.03",
        "a b a.copy c",
    ],
)
@pytest.mark.parametrize("labelled", [False, True])
def test_ordinary_names_with_dots_are_each_an_image(tmp_path, read, stems, labelled):
    members, expected = {}, {}
    for number, stem in enumerate(stems.split()):
        members[f"{stem}.jpg"] = jpeg(0)
        expected[f"{stem}.jpg"] = (str(number),) if labelled else ()
        if labelled:
            members[f"{stem}.cls"] = b"%d" % number
    samples, _ = read(
        pack(tmp_path / "a.tar", members), input_format="webdataset" if labelled else "flat"
    )
    assert shown(samples, "labels") == expected
