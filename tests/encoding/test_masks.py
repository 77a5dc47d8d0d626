"""The values of class masks, and run-length masks of any declared size."""

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from beam_pipeline import Config, ShardwrightError, convert
from beam_pipeline.encoding.annotations import class_masks
from beam_pipeline.encoding.annotations import masks as drawing
from beam_pipeline.sample import Blob, RejectedError, geometry, masks
from beam_pipeline.sample.frames import Frame
from beam_pipeline.sample.geometry import Size, fit_geometry
from tests.support.annotated import coco, images, lay_out
from tests.support.handmade import png
from tests.support.images import encoded
from tests.support.kernel import encode_options
from tests.support.records import pixels, read_records, read_stats

COLOURS = [[[0, 0, 0], [255, 0, 0], [0, 0, 255], [7, 7, 7]]]


def palette():
    image = Image.fromarray(np.array([[0, 1, 2, 3]], np.uint8), "P")
    image.putpalette(np.ravel(COLOURS).tolist())
    return encoded(image, "PNG")


def ids_of(data, pairs):
    options = encode_options(class_masks="masks", mask_values=pairs)
    return class_masks.decode_ids(Blob("m.png", 1, ""), data, options).tolist()[0]


@pytest.mark.parametrize(
    ("data", "pairs", "expected"),
    [
        (png([[0, 255, 3, 254]]), "255=1", [0, 1, 3, 254]),
        (png([[0, 255, 3, 254]]), "3=2+1-255=1", [0, 1, 2, 1]),
        (png([[0, 1, 2, 1]]), {1: 2, 2: 1}, [0, 2, 1, 2]),
        (png(COLOURS), "#FF0000=1,blue=2", [0, 1, 2, 7]),
        (palette(), "red=9,3=5", [0, 9, 2, 5]),
        (encoded(Image.fromarray(np.array([[0, 900]], np.uint16)), "PNG"), "256-65535=4", [0, 4]),
        (png([[0, 255]]), "1-9999=1", [0, 1]),
    ],
    ids=["value", "range", "swap", "colours", "palette", "16-bit", "range past 255"],
)
def test_values_are_mapped(data, pairs, expected):
    assert ids_of(data, pairs) == expected


def test_a_colour_that_is_not_mapped_is_named():
    with pytest.raises(RejectedError, match="--mask_values '#0000ff=1'"):
        ids_of(png(COLOURS), "red=1")


@pytest.mark.parametrize("pairs", ["255", "1=256", "9-1=1", "mauvish=1", "1=-1", "=1"])
def test_wrong_pairs_are_refused(pairs):
    with pytest.raises(ShardwrightError, match="--mask_values cannot be"):
        Config(input="in", output="out", class_masks="masks", mask_values=pairs)


def test_mapped_pixels_are_counted_without_the_padding(tmp_path, cli):
    mask = np.zeros((50, 100))
    mask[:, :25] = 255
    source = lay_out(tmp_path / "in", images("images/a.jpg") | {"masks/a.png": png(mask)})
    options = {"class_masks": source / "masks", "image_size": 20}
    assert not convert(source, tmp_path / "mapped", **options, mask_values="255=2").warnings
    [record] = read_records(tmp_path / "mapped")
    values = np.unique(pixels(record, "image/segmentation/class/encoded"), return_counts=True)
    assert np.array(values).tolist() == [[0, 2, 255], [150, 50, 200]]
    assert read_stats(tmp_path / "mapped")["splits"]["train"]["mask_pixels"] == {"0": 150, "2": 50}
    assert "0 (75.0%), 2 (25.0%)" in " ".join(cli("inspect", tmp_path / "mapped").stdout.split())


def test_values_that_are_no_class_draw_a_warning(tmp_path):
    files = {"boxes.json": coco(["a.jpg"], [{"bbox": [0, 0, 9, 9]}]), "m/a.png": png([[2, 38]])}
    source = lay_out(tmp_path / "in", files | images("a.jpg"))
    [warning] = convert(source, tmp_path / "out", class_masks=source / "m").warnings
    assert "none of the 2 classes, such as 38" in warning


@pytest.mark.parametrize("seed", range(40))
def test_runs_are_bounded_and_sampled_as_their_pixels_would_be(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size = Size(*rng.integers(1, 30, 2).tolist())
    dense = (rng.random(size[::-1]) < rng.choice([0, 0.01, 0.1, 0.9])).astype(np.uint8)
    mask = masks.from_runs(size, coco_masks.encode(np.asfortranarray(dense))["counts"].decode())
    assert masks.bounds(mask) == (Image.fromarray(dense).getbbox() or (0, 0, 0, 0))
    orientation = seed % 8 + 1
    placement = fit_geometry(
        geometry.oriented_size(size, orientation), Size(11, 7), ("pad", "crop")[seed % 2]
    )
    monkeypatch.setattr(drawing, "_MAX_UNPACKED_PIXELS", 0)
    sampled = drawing.fit_to_image(drawing.draw(mask, Frame(size), False), orientation, placement)
    assert sampled.tolist() == drawing.fit_to_image(dense, orientation, placement).tolist()


def test_masks_declared_far_larger_than_their_image(tmp_path):
    left_half = {"segmentation": {"size": [10_000, 20_000], "counts": [0, 10**8, 10**8]}}
    content = coco(["a.jpg"], [left_half] * 500, size=(20_000, 10_000))
    source = lay_out(tmp_path / "in", images("a.jpg") | {"boxes.json": content})
    convert(source, tmp_path / "out", include="masks")
    [record] = read_records(tmp_path / "out")
    assert record["image/object/bbox/xmax"] == [0.5] * 500
    assert pixels(record, "image/object/mask").sum(axis=(0, 2)).tolist() == [50] * 50 + [0] * 50
