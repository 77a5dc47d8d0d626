"""What a program that imports the package can rely on."""

import re
import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image

import beam_pipeline
from tests.support import cloud
from tests.support.annotated import lay_out
from tests.support.images import draw_folders, encoded, photo
from tests.support.records import read_list

CALLER = """
import csv, gc, logging, os, signal, sys, warnings
import apache_beam as beam
import apache_beam.runners.worker.operations  # It adds a warning filter of its own.
from PIL import Image
import beam_pipeline

def settings():
    return dict(
        pixels=Image.MAX_IMAGE_PIXELS,
        openers=sorted(Image.OPEN),
        filters=list(warnings.filters),
        cells=csv.field_size_limit(),
        collector=gc.get_threshold(),
        handlers=list(logging.root.handlers),
        environment=dict(os.environ),
        interrupt=signal.getsignal(signal.SIGINT),
        views=beam.options.pipeline_options.PipelineOptions.view_as,
    )

def changes(*_):
    return {name for name, value in settings().items() if value != before[name]}

Image.init()
Image.MAX_IMAGE_PIXELS = 1000
warnings.filterwarnings("error", module="PIL")
before, during = settings(), set()
flags = {"beam_args": ["--no_auth"], "progress": lambda *_: during.update(changes())}
beam_pipeline.plan(sys.argv[1])
stats = beam_pipeline.convert(sys.argv[1], sys.argv[2], **flags)
print(stats.counts.written, changes(), "views" in during)
"""


@pytest.mark.slow
def test_a_call_leaves_the_process_as_it_was_and_ignores_its_settings(tmp_path):
    pillow_heif.from_pillow(photo()).save(tmp_path / "d.heic")
    files = {
        "over Pillow's limit.png": encoded(photo(), "PNG"),
        "near it.tiff": encoded(photo(0, (40, 40)), "TIFF"),
        "broken EXIF.jpg": encoded(photo(), exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0"),
        "d.heic": (tmp_path / "d.heic").read_bytes(),
    }
    rows = "".join(f"{name},{'long ' * 40_000}\n" for name in files)
    source = lay_out(tmp_path / "in", files | {"rows.csv": "file,caption\n" + rows})
    done = cloud.run(sys.executable, "-c", CALLER, source, tmp_path / "out")
    assert (done.stdout, done.stderr) == ("4 set() False\n", "")


def test_max_pixels_holds_beyond_pillows_own_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    files = {f"{side}.png": encoded(photo(0, (side, side)), "PNG") for side in (30, 35, 90)}
    options = {"max_pixels": 1000, "max_rejected": 2}
    beam_pipeline.convert(lay_out(tmp_path / "in", files), tmp_path / "out", **options)
    rejects = {row["id"]: row["reason"] for row in read_list(tmp_path / "out", "rejected")}
    assert rejects == dict.fromkeys(["35.png", "90.png"], "too_many_pixels")


def test_progress_goes_to_the_callback(tmp_path):
    steps = []
    source = draw_folders(tmp_path / "in", {"": 40})
    beam_pipeline.convert(source, tmp_path / "out", progress=lambda *step: steps.append(step))
    assert (steps[0], steps[-1], sorted(steps)) == ((0, 40), (40, 40), steps)
    assert len(steps) > 2


TYPED = """
import beam_pipeline as sw
config = sw.Config(input="in", output="out", image_size=224)
reveal_type(config.quality)
reveal_type(sw.convert("in", "out", image_size=224).counts.written)
reveal_type(sw.plan("in").bytes_out)
reveal_type(sw.Sample("a", "a.jpg", objects=(sw.Box("cat", (0, 0, 1, 1)),)).objects[0].width)
reveal_type(sw.ShardwrightError("").message)
sw.Sample("a", "a.jpg", labels="cat")
sw.ReadSamples("in")
sw.WriteDataset("out")
sw.covert
"""


@pytest.mark.slow
def test_a_type_checker_knows_every_name(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", program]
    output = subprocess.run(command, cwd=cloud.CHECKOUT, capture_output=True, text=True).stdout
    assert re.findall(r'type is "(?:builtins\.)?(\w+)"', output) == ["int"] * 3 + ["float", "str"]
    assert re.findall(r"program.py:(\d+): error", output) == ["9", "10", "11", "12"]


def test_the_manual_lists_every_name():
    page = (cloud.CHECKOUT / "docs/api.md").read_text()
    for name in beam_pipeline.__all__:
        assert getattr(beam_pipeline, name) and re.search(rf"^\| `{name}\b", page, re.MULTILINE)
