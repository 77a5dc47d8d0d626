"""Whether 255 in a class mask is the object, and how masks follow edits of the classes."""

import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from beam_pipeline import Config, convert, plan, update
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.encoding.annotations.mask_kinds import kind_of
from beam_pipeline.stops import StopError
from beam_pipeline.writing.pixel_stops import ask_about_mask_values
from tests.support.annotated import coco, images, lay_out
from tests.support.handmade import png
from tests.support.images import encoded
from tests.support.records import by_name, pixels, read_records
from tests.support.stops import ways_on


def disc(fill=255, outline=None):
    image = Image.new("L", (200, 100))
    ImageDraw.Draw(image).ellipse((40, 10, 120, 90), fill, outline, width=3)
    return image


def stored_mask(folder, name):
    return pixels(by_name(read_records(folder))[name], "image/segmentation/class/encoded")[..., 0]


@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        (disc(0), "blank"),
        (disc(), "white"),
        (disc().resize((100, 50), Image.Resampling.LANCZOS), "soft"),
        (disc().filter(ImageFilter.GaussianBlur(4)), "soft"),
        (Image.open(io.BytesIO(encoded(disc(), quality=75))), "soft"),
        (disc(15, outline=255), "ids_and_255"),
        (disc(255, outline=128), "ids_and_255"),
        (disc(140, outline=3), "ids"),
    ],
)
def test_the_kind_of_a_mask(mask, kind):
    assert kind_of(np.asarray(mask)) == kind


@pytest.mark.parametrize(
    ("values", "kinds", "offered"),
    [
        ([0, 255], {"blank": 500, "white": 1}, "255=1"),
        ([0, 1, 255], {"ids": 5, "white": 2}, "255=1"),
        ([0, 128, 255], {"ids_and_255": 5}, "128=1,255=2"),
        (range(256), {"soft": 50, "ids": 1}, "0-127=0,128-255=1"),
        ([0, 1, 255], {"ids_and_255": 1, "white": 9}, None),
        ([0, 7, 15, 255], {"ids": 5, "white": 2}, None),
    ],
)
def test_which_sets_of_masks_stop(values, kinds, offered):
    options = Config(input="in", output="out").view(WriteOptions)
    if offered:
        with pytest.raises(StopError, match=f"(?s)--mask_values={offered}\n.*255=255"):
            ask_about_mask_values(values, Counter(kinds), options)
    else:
        ask_about_mask_values(values, Counter(kinds), options)


def test_white_is_class_1_until_a_mask_of_ids_arrives(tmp_path):
    crisp = np.zeros((50, 100))
    crisp[:, :25] = 255
    soft = np.asarray(disc().resize((100, 50), Image.Resampling.LANCZOS))
    files = {"masks/a.png": png(crisp), "masks/b.png": png(soft)}
    source, out = (
        lay_out(tmp_path / "in", images("images/a.jpg", "images/b.jpg") | files),
        tmp_path / "out",
    )
    assert not convert(source, out, class_masks=source / "masks", image_size=100).warnings
    values = np.unique(stored_mask(out, "images/a.jpg"), return_counts=True)
    assert np.array(values).tolist() == [[0, 1, 255], [3750, 1250, 5000]]
    assert np.array_equal(stored_mask(out, "images/b.jpg")[25:75], soft > 127)

    lay_out(source, images("images/c.jpg") | {"masks/c.png": png(crisp // 255 * 7)})
    with pytest.raises(StopError, match="1 of them hold other values"):
        update(out)


def test_white_stays_ignored_beside_class_ids(tmp_path):
    files = {"masks/a.png": png([[0, 255]]), "masks/b.png": png([[3, 255]])}
    source = lay_out(tmp_path / "in", images("images/a.jpg", "images/b.jpg") | files)
    stats = convert(source, tmp_path / "out", class_masks=source / "masks")
    assert stats.splits["train"].mask_pixels == {"0": 2500, "3": 2500, "255": 5000}


def test_masks_follow_a_dropped_class(tmp_path, cli):
    boxes = [{"bbox": [0, 0, 9, 9], "category_id": number} for number in (1, 2)]
    files = {"boxes.json": coco(["a.jpg"], boxes, ("cat", "dog")), "m/a.png": png([[1, 2]])}
    source, out = lay_out(tmp_path / "in", files | images("a.jpg")), tmp_path / "out"
    options = {"class_masks": source / "m", "drop_classes": "cat"}
    assert "convert would stop" in plan(source, **options).warnings[-1]
    with pytest.raises(StopError) as stop:
        convert(source, out, **options)
    from_1, from_0, unrelated = ways_on(stop.value.message)
    assert "0=255,1=0" in from_0 and "unrelated_masks" in unrelated

    assert cli(*from_1).returncode == 0
    [record] = read_records(out)
    assert record["image/object/class/label"] == [1]
    assert stored_mask(out, "a.jpg")[0, [0, -1]].tolist() == [0, 1]
    with pytest.raises(StopError, match="old numbers"):
        update(out, drop_classes="dog")
