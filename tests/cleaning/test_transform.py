import json
import pickle
import subprocess
import sys

import pytest
from PIL import Image

from beam_pipeline import ShardwrightError, convert, update
from beam_pipeline.config.transform import parse_user_code
from tests.support.annotated import coco, lay_out
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.records import pixels, read_manifest, read_records

PAINT = """from PIL import Image

def paint(image, sample):
    if sample.id != "a/000.jpg":
        return Image.new("RGB", (8, 4), "{}"), {{"was": image.width}}
"""


@pytest.fixture
def source(tmp_path):
    return draw_folders(tmp_path / "in", {"a": 3})


def colours(folder):
    return [pixels(record)[0, 0].tolist() for record in read_records(folder)]


@pytest.mark.slow
def test_editing_the_transform_makes_the_records_again(source, tmp_path, work):
    code, out = write(tmp_path / "my.py", PAINT.format("red").encode()), tmp_path / "out"
    convert(source, out, transform=f"{code}:paint", image_format="png")
    assert colours(out) == [[255, 0, 0]] * 2
    assert read_records(out)[0]["image/column/was"] == [64]
    dropped = read_manifest(out)["a/000.jpg"]
    assert (dropped["status"], dropped["reason"]) == ("dropped", "transform")
    work.clear()
    update(out, transform=f"{code}:paint", num_shards=2)
    assert not work.decoded
    code.write_text(PAINT.format("blue"))
    update(out, transform=f"{code}:paint")
    assert colours(out) == [[0, 0, 255]] * 2


def test_a_transform_is_not_run_because_a_data_set_names_it(source, tmp_path, cli):
    code, out = write(tmp_path / "my.py", PAINT.format("red").encode()), tmp_path / "out"
    convert(source, out, transform=f"{code}:paint")
    code.write_text("raise SystemExit('it ran')")
    for command in (["update", out], ["plan", "--base", out]):
        refused = cli(*command)
        assert refused.returncode == 2 and f"with --transform {code}:paint," in refused.stderr
    assert cli("update", out, "--transform=").returncode == 0
    assert len(read_records(out)) == 3


def test_a_closure_goes_to_another_process_without_its_module():
    colour = (1, 2, 3)
    sent = parse_user_code(lambda image, sample: Image.new("RGB", (1, 1), colour))
    script = (
        "import pickle, sys; sys.modules['tests'] = None\n"
        "print(pickle.load(sys.stdin.buffer).load('--transform')(0, 0).getpixel((0, 0)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(sent), capture_output=True
    )
    assert done.stdout == b"(1, 2, 3)\n", done.stderr


def test_an_exception_in_the_transform_names_the_image_and_the_line(source, tmp_path, cli):
    code = write(tmp_path / "my.py", b"def f(image, sample):\n    return image.blur()\n")
    result = cli("convert", "--input", source, "--output", tmp_path / "o", f"--transform={code}:f")
    printed = " ".join(result.stderr.split())
    assert result.returncode == 1 and "--transform failed on a/00" in printed
    assert "AttributeError" in printed and "line 2: return image.blur()" in printed


def test_a_new_size_is_refused_where_there_are_boxes(tmp_path):
    document = json.dumps(coco(["a.jpg"], [{"bbox": [1, 1, 20, 20]}])).encode()
    lay_out(tmp_path / "in", {"a.jpg": encoded(photo(size=(100, 50))), "a.json": document})
    with pytest.raises(ShardwrightError, match=r"a\.jpg.*boxes and masks would not fit"):
        convert(tmp_path / "in/a.json", tmp_path / "out", transform=lambda i, _: i.reduce(2))
