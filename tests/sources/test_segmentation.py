"""Masks in the files that people keep them in, from the input to the records."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert
from beam_pipeline.errors import DataError
from tests.support.annotated import coco, images, labelme, lay_out
from tests.support.images import encoded, photo
from tests.support.records import by_name, pixels, read_records

CLASS_MASK = "image/segmentation/class/encoded"


def halves(left, right, dtype=np.uint8):
    return np.repeat(np.array([[left] * 50 + [right] * 50], dtype), 50, axis=0)


def test_masks_of_any_lossless_format_keep_their_values(tmp_path):
    kinds = {"a.gif": np.uint8, "b.tiff": np.uint16, "c.tif": np.float32, "d.bmp": np.uint8}
    files = images(*(f"images/{name[0]}.jpg" for name in kinds))
    for name, dtype in kinds.items():
        mask = Image.fromarray(halves(3, 200, dtype))
        files[f"masks/{name}"] = encoded(mask, Image.registered_extensions()[name[1:]])
    source = lay_out(tmp_path / "in", files)
    stats = convert(source, tmp_path / "out", class_masks=source / "masks")
    for record in read_records(tmp_path / "out"):
        assert np.array_equal(pixels(record, CLASS_MASK)[..., 0], halves(3, 200))
    assert stats.splits["train"].mask_pixels == {"3": 10_000, "200": 10_000}


def panoptic():
    segments = [
        {"id": 7 + 2 * 256 + 256**2, "category_id": 2, "bbox": [0, 0, 50, 50], "area": 2500},
    ]
    document = coco(
        ["a.jpg", "b.jpg"], [{"segments_info": segments}, {"image_id": 2, "segments_info": []}]
    )
    png = encoded(Image.fromarray(halves((7, 2, 1), (0, 0, 0))), "PNG")
    files = {"annotations/panoptic_val.json": document} | images("val/a.jpg", "val/b.jpg")
    return files | {f"annotations/panoptic_val/{name}.png": png for name in "ab"}


@pytest.mark.parametrize("start", ["", "annotations/panoptic_val.json"])
def test_panoptic_segments_become_instance_masks_and_a_class_mask(tmp_path, start):
    convert(lay_out(tmp_path / "in", panoptic()) / start, tmp_path / "out", include="masks")
    records = by_name(read_records(tmp_path / "out", "validation"))
    assert np.array_equal(pixels(records["val/a.jpg"], CLASS_MASK)[..., 0], halves(2, 0))
    assert np.array_equal(pixels(records["val/a.jpg"], "image/object/mask")[..., 0], halves(1, 0))
    assert CLASS_MASK not in records["val/b.jpg"]


def test_panoptic_pngs_are_never_lost_in_silence(tmp_path):
    source = lay_out(tmp_path / "in", panoptic())
    stats = convert(source, tmp_path / "boxes")
    assert stats.splits["validation"].objects == 1 and "--include masks" in stats.warnings[0]
    (source / "annotations/panoptic_val/a.png").unlink()
    with pytest.raises(DataError, match="panoptic PNG is not there"):
        convert(source, tmp_path / "masks", include="masks")


def test_real_panoptic_masks_have_the_areas_that_the_file_states(real_data, tmp_path):
    source = real_data / "tools/coco_panoptic"
    convert(source, tmp_path, include="masks", keep_category_ids=True)
    stated = json.loads((source / "sample_data/panoptic_examples.json").read_text())["annotations"]
    records = {int(each["image/source_id"][0]): each for each in read_records(tmp_path)}
    assert sum(len(each["segments_info"]) for each in stated) == 50
    for each in stated:
        record = records[each["image_id"]]
        classes = pixels(record, CLASS_MASK)
        for segment, png in zip(each["segments_info"], record["image/object/mask"], strict=True):
            inside = pixels({"": [png]}, "") > 0
            assert inside.sum() == segment["area"]
            assert set(classes[inside]) == {segment["category_id"]}


def test_a_labelme_file_stands_for_the_image_that_it_holds(tmp_path):
    image = photo(3, (100, 50))
    data = base64.b64encode(encoded(image, "PNG")).decode()
    text = labelme(("cat", "rectangle", [[10, 5], [60, 30]]), imageData=data)
    source = lay_out(tmp_path / "in", {"alone/a.json": text, "b.json": text} | images("b.jpg"))
    convert(source, tmp_path / "out", image_format="png")
    records = by_name(read_records(tmp_path / "out"))
    assert records.keys() == {"alone/a.json", "b.jpg"}
    assert np.array_equal(pixels(records["alone/a.json"]), image)
    assert records["alone/a.json"]["image/object/bbox/xmax"] == pytest.approx([0.6])
