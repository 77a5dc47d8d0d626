"""A data set stays up to date exactly as long as no change affects one of its images."""

import json
import os

import pytest
from PIL import Image

import beam_pipeline
from beam_pipeline import convert, plan, storage
from beam_pipeline.config import convert as options_module
from beam_pipeline.encoding import encoder, spec
from beam_pipeline.errors import OutputError
from tests.support.annotated import lay_out
from tests.support.golden import picture
from tests.support.images import encoded, write
from tests.support.records import published

NAMES = [f"images/{number}.ppm" for number in range(40)]


def mask(value):
    return encoded(Image.new("L", (100, 50), value), "PNG", compress_level=0)


@pytest.fixture
def source(tmp_path):
    masks = {f"masks/{n}.png": mask(1) for n in [*range(40), "bad"]}
    files = {name: picture(name) for name in NAMES} | {"images/bad.ppm": b"P6" * 9}
    return lay_out(tmp_path / "in", files | masks)


@pytest.fixture
def run(source, tmp_path, monkeypatch):
    """Converts once. Gives a function that tells whether a second run had nothing to do."""
    arguments = {"input": source, "output": tmp_path / "out", "class_masks": source / "masks"}
    convert(**arguments, image_size=8)

    def is_up_to_date(call=convert, **more):
        before = published(tmp_path / "out")
        with monkeypatch.context() as patch:
            patch.setattr(encoder.Encoder, "encode", None)
            call(**arguments | {"image_size": 8} | more)
        return (published(tmp_path / "out"), os.listdir(tmp_path / "out/_commits")) == (
            before,
            ["1.json"],
        )

    is_up_to_date.arguments = arguments | {"image_size": 8}
    return is_up_to_date


def disguised(path, data):
    """An edit that keeps the size and the modification time."""
    before = os.stat(path)
    assert len(data) == before.st_size and data != path.read_bytes()
    os.utime(write(path, data), ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_a_link_a_chmod_and_a_touch_cost_only_the_reading_of_those_files(run, source, monkeypatch):
    read, paths = storage.read, []
    monkeypatch.setattr(storage, "read", lambda p, **more: paths.append(p) or read(p, **more))
    # One mask shows that the masks hold class ids.
    assert run() and [path[-4:] for path in paths if path.startswith(str(source))] == [".png"]
    os.link(source / NAMES[0], source.parent / "link")
    assert run() and sum(path.endswith(".ppm") for path in paths) == 1
    for path in source.rglob("*.p*"):
        path.chmod(0o400)
    os.utime(source / NAMES[1])
    assert run() and run(overwrite=True)
    assert not plan(**run.arguments).would_fail


@pytest.mark.slow
def test_an_object_that_is_uploaded_again(fake_bucket, cli):
    command = "convert", "--input=gs://bucket/in", "--output=gs://bucket/out"
    said = []
    for content in "aab":
        fake_bucket.put("in/a.ppm", picture(content))
        said.append(cli(*command).stderr)
    assert "is up to date" in said[1] and "other images" in said[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data"),
    [
        (NAMES[3], picture("other")),
        ("images/bad.ppm", b"P5" * 9),
        ("masks/3.png", mask(2)),
    ],
    ids=["image", "reject", "mask"],
)
def test_an_edit_that_keeps_size_and_date_is_seen(run, source, name, data):
    disguised(source / name, data)
    with pytest.raises(OutputError, match="other images") as refusal:
        run()
    assert f"convert would refuse: {refusal.value.message}" in plan(**run.arguments).warnings


@pytest.fixture
def upgrade(monkeypatch):
    def to(**versions):
        now = spec.library_versions() | versions
        monkeypatch.setattr("beam_pipeline.writing.identity.library_versions", lambda: now)

    return to


@pytest.mark.slow
def test_an_upgrade(run, upgrade):
    upgrade(shardwright=beam_pipeline.__version__ + ".1")
    assert run() and run(overwrite=True)
    upgrade(pillow="99")
    assert run()
    assert "would replace" in plan(**run.arguments, overwrite=True).warnings[-1]


def test_a_new_decoder_is_a_change_where_images_lacked_one(tmp_path, upgrade):
    lossless = b"\xff\xd8\xff\xc3\0\x0b\x08\0\1\0\1\1\1\x11\0"
    source = lay_out(tmp_path / "in", {"a.ppm": picture("a"), "b.jpg": lossless})
    assert convert(source, tmp_path / "out", max_rejected=1).rejects == {"unsupported": 1}
    upgrade(decoder="1.0")
    with pytest.raises(OutputError, match=r"made without decoder 1\.0"):
        convert(source, tmp_path / "out", max_rejected=1)


def test_a_new_option_counts_only_away_from_its_default(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(options_module, "_RUN_OPTIONS", options_module._RUN_OPTIONS | {"color"})
        convert(source / "images", tmp_path / "out")
    before = published(tmp_path / "out")
    assert "color" not in json.loads(before["stats.json"])["options"]
    convert(source / "images", tmp_path / "out")
    assert published(tmp_path / "out") == before
    with pytest.raises(OutputError, match='made with --color "ignore", not "srgb"'):
        convert(source / "images", tmp_path / "out", color="srgb")


def test_an_option_may_spell_out_what_was_chosen(run):
    assert run(fit="pad", quality="90")
    with pytest.raises(OutputError, match='--fit "pad", not "crop"'):
        run(fit="crop")
