"""A painted rectangle, its box, its masks, its keypoint and its area stay together."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks

from beam_pipeline import storage
from beam_pipeline.dataset import example
from beam_pipeline.encoding.annotations.masks import draw
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.errors import StorageError
from beam_pipeline.sample import Blob, Box, DeclaredSize, RejectedError, Sample, masks
from beam_pipeline.sample.frames import Frame
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.schema import Schema
from tests.support.images import encoded, write
from tests.support.kernel import encode_options, make_records

FITS = ["crop", "pad", "stretch", "shorter", "longer"]
BOX_KEYS = [f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]
GREY = encoded(Image.new("RGB", (100, 50), "grey"))


def record_of(data, objects=(), fit="pad", image_size=None, **fields):
    options = {"image_size": image_size, "image_format": "png", "interpolation": "bilinear"}
    schema = Schema(("cat",), False, fit, False, (1,), masks=True, keypoint_names=("nose",))
    spec = EncodeSpec(encode_options(**options), schema)
    records, row = make_records(Sample("a", "a", objects=tuple(objects), **fields), data, spec)
    repairs = {key[7:]: n for key, n in row["stat_counts"].items() if key.startswith("repair/")}
    return example.parse(records[0][12:-4]), repairs


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def extent(mask):
    return np.array(Image.fromarray(mask).getbbox())


def mask_file(tmp_path, data):
    path = str(write(tmp_path / "mask.png", data))
    return Blob(path, *storage.stat(path)[1:])


def painted(rng, orientation):
    """A file with a white rectangle off its centre, and the rectangle as stored and upright."""
    width, height = rng.randrange(90, 140), rng.randrange(50, 80)
    left, top = rng.randrange(0, width // 2 - 12), rng.randrange(0, height // 2 - 12)
    canvas = np.zeros((height, width), np.uint8)
    canvas[top : height // 2 + 8, left : width // 2 + 8] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(canvas), "PNG", exif=exif)
    return data, canvas, np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_annotations_follow_the_pixels(tmp_path, orientation, fit):
    for seed in range(8):
        rng = random.Random(f"{seed} {orientation} {fit}")
        data, in_file, upright = painted(rng, orientation)
        # Only a declared size with its sides swapped shows that a tool ignored the orientation.
        seen = in_file if orientation > 4 and seed % 2 else upright
        height, width = seen.shape
        left, top, right, bottom = extent(seen).tolist()
        relative = seed % 4 > 1
        unit = np.array([width, height]) if relative else np.ones(2)
        outline = np.array([[left, top], [right, top], [right, bottom], [left, bottom]]) / unit
        inner = np.argwhere(seen).mean(axis=0)[::-1] * 0.1 + np.array([width, height]) * 0.45
        runs = coco_masks.encode(np.asfortranarray(seen // 255))["counts"].decode()
        shapes = [
            masks.from_polygons([outline.ravel().tolist()]),
            masks.from_runs(Size(width, height), runs),
        ]
        box, nose = tuple(outline[::2].ravel().tolist()), (*(inner / unit).tolist(), 2)
        area = float(np.count_nonzero(seen))
        record, _ = record_of(
            data,
            [Box("cat", box, relative, area, mask=each, keypoints=nose) for each in shapes],
            fit,
            f"{rng.randrange(60, 200)}x{rng.randrange(60, 200)}",
            declared=DeclaredSize(width, height),
            class_mask=mask_file(tmp_path, encoded(Image.fromarray(seen // 255 * 7), "PNG")),
        )
        white = pixels(record["image/encoded"][0])[..., 0] > 127
        sides = np.array(white.shape[::-1] * 2)
        assert np.abs([record[key][0] for key in BOX_KEYS] * sides - extent(white)).max() <= 1
        classes = pixels(record["image/segmentation/class/encoded"][0])
        for mask in [*map(pixels, record["image/object/mask"]), (classes == 7).astype(np.uint8)]:
            assert (mask.shape, mask.max()) == (white.shape, 1)
            assert np.abs(extent(mask) - extent(white)).max() <= 1
        assert record["image/object/area"][0] == pytest.approx(white.sum(), abs=sum(white.shape))
        # The keypoint is off the rectangle's centre, so a mirrored one would land elsewhere.
        dot = np.zeros_like(seen)
        dot[int(inner[1]), int(inner[0])] = 1
        if seen is in_file:
            turn = Image.fromarray(dot)
            turn.getexif()[0x0112] = orientation
            dot = np.asarray(ImageOps.exif_transpose(turn))
        scale = np.array(record["image/source/scale"])
        expected = (np.argwhere(dot)[0][::-1] + 0.5) * scale + record["image/source/offset"]
        point = [record[f"image/object/keypoint/{axis}"][0] for axis in "xy"] * sides[:2]
        assert (np.abs(point - expected) <= scale * 0.51).all()


def test_repairs_keep_every_list_in_step():
    square = masks.from_polygons([[0, 0, 9, 0, 9, 9, 0, 9]])
    corners = [(-2, 5, 101, 30), (60, 30, 10, 5), (7, 5, 7, 30), (120, 5, 130, 30)]
    objects = [Box("cat", box, mask=square, keypoints=(box[0], 10, 1)) for box in corners]
    record, repairs = record_of(GREY, objects)
    assert np.allclose(
        [record[key] for key in BOX_KEYS], [[0, 0.1], [0.1, 0.1], [1, 0.6], [0.6, 0.6]]
    )
    assert {len(value) for key, value in record.items() if "/object/" in key} == {2}
    assert record["image/object/keypoint/visibility"] == [0, 1]
    assert repairs == {
        "box_clipped": 1,
        "box_corners_swapped": 1,
        "keypoint_left_out": 1,
        "object_left_out_without_area": 1,
        "object_left_out_outside_image": 1,
    }


def test_an_object_that_the_crop_removes_is_counted():
    record, repairs = record_of(GREY, [Box("cat", (0, 0, 20, 50))], "crop", 10)
    assert not [key for key in record if "/object/" in key]
    assert repairs == {"object_left_out_cropped": 1}


@pytest.mark.parametrize(
    ("declared", "right", "repair"),
    [
        (DeclaredSize(200, 100), 0.2, "annotations_rescaled"),
        (DeclaredSize(200, 100, binding=False), 0.4, "declared_size_ignored"),
        (DeclaredSize(640, 480), 0.4, "declared_size_ignored"),
    ],
)
def test_a_declared_size_that_is_not_the_images(declared, right, repair):
    record, repairs = record_of(GREY, [Box("cat", (0, 0, 40, 40))], declared=declared)
    assert record["image/object/bbox/xmax"] == [pytest.approx(right)]
    assert repairs[repair] == 1


def test_packed_polygons_draw_as_pycocotools_does():
    rng = random.Random(0)
    for _ in range(300):
        low = rng.choice([0, -5])
        polygons = [[round(rng.uniform(low, 45), 2) for _ in range(10)] for _ in range(2)]
        expected = coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, 30, 40)))
        drawn = draw(masks.from_pixel_polygons(polygons), Frame(Size(40, 30)), False)
        assert np.array_equal(drawn, expected)


def palette_png(ids, **settings):
    image = Image.fromarray(ids).convert("P")
    image.putpalette([0, 0, 0, 255, 255, 255, 10, 200, 30, 90, 0, 0])
    return encoded(image, "PNG", **settings)


@pytest.mark.parametrize(
    "save",
    [
        palette_png,
        lambda ids: palette_png(ids, bits=2),
        lambda ids: encoded(Image.fromarray(ids).convert("RGB"), "PNG"),
        lambda ids: encoded(Image.fromarray(ids.astype(np.uint16)), "PNG"),
    ],
    ids=["palette", "2-bit palette", "grey as RGB", "16-bit"],
)
def test_class_masks_keep_their_ids(tmp_path, save):
    ids = np.tile(np.repeat(np.array([0, 3, 1, 3], np.uint8), 25), (50, 1))
    record, _ = record_of(GREY, image_size=8, class_mask=mask_file(tmp_path, save(ids)))
    stored = Image.open(io.BytesIO(record["image/segmentation/class/encoded"][0]))
    rows = [[255] * 8] * 2 + [[0, 0, 3, 3, 1, 1, 3, 3]] * 4 + [[255] * 8] * 2
    assert (stored.mode, np.asarray(stored).tolist()) == ("L", rows)


@pytest.mark.parametrize(
    ("data", "detail"),
    [
        (encoded(Image.new("RGB", (100, 50), "red"), "PNG"), "holds colours"),
        (encoded(Image.new("L", (60, 60)), "PNG"), "60x60"),
        (encoded(Image.new("I;16", (100, 50), 300), "PNG"), "300"),
        (encoded(Image.new("L", (100, 50)), "PNG")[:-25], "mask.png"),
        (GREY, "not a PNG"),
    ],
    ids=["colours", "shape", "large id", "cut short", "JPEG"],
)
def test_a_bad_class_mask_rejects_its_image(tmp_path, data, detail):
    with pytest.raises(RejectedError, match=detail):
        record_of(GREY, class_mask=mask_file(tmp_path, data))


def test_a_class_mask_that_cannot_be_read_fails_the_run(fake_bucket, fake_gcs):
    fake_bucket.put("m.png", b"png")
    file = Blob("gs://bucket/m.png", *storage.stat("gs://bucket/m.png")[1:])
    fake_gcs.fault = lambda request: 403
    with pytest.raises(StorageError):
        record_of(GREY, class_mask=file)
