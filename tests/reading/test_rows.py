"""The work on each row: its pixels, its window, and a user's transform."""

import functools
import io
import itertools
import operator
import random

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from beam_pipeline import convert, open_dataset
from beam_pipeline.errors import UsageError
from beam_pipeline.reading import jpeg, pixels
from beam_pipeline.reading.examples import Preparation
from beam_pipeline.reading.pixels import RowGeometry
from beam_pipeline.reading.rows import takes_generator
from beam_pipeline.reading.source import RecordSource
from tests.support.annotated import lay_out
from tests.support.images import encoded, photo, psnr


def noise(rng, height, width, channels=3):
    values = np.frombuffer(rng.randbytes(height * width * channels), np.uint8)
    return Image.fromarray(values.reshape((height, width, channels)[: 2 + (channels > 1)]))


def test_the_top_of_a_jpeg_is_what_a_whole_decode_gives():
    rng = random.Random(0)
    saved_rows = 0
    for _ in range(150):
        factor = rng.choice([1, 1, 2, 4, 8])
        height, width = rng.randint(1, 90), rng.randint(1, 40) + 32 * factor * (factor > 1)
        settings = {
            "subsampling": rng.randrange(3),
            "progressive": rng.random() < 0.3,
            "restart_marker_blocks": rng.choice([0, 0, 3]),
            # A comment may look like a frame's header.
            "comment": b"\xff\xc0\x00\x11\x08" + height.to_bytes(2, "big"),
        }
        data = encoded(noise(rng, height, width, rng.choice([1, 3, 3])), quality=50, **settings)
        if rng.random() < 0.1:
            data = data[:2] + b"\xff" + data[2:]  # Fill bytes may precede any marker.
        rows = rng.randint(1, height)
        top = jpeg.decode_top(data, [height, width], rows, "RGB", factor)
        reduced = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
        whole = simplejpeg.decode_jpeg(data, **reduced)
        needed = -(-rows // factor)
        np.testing.assert_array_equal(top[:needed], whole[:needed], str(settings))
        saved_rows += len(whole) - len(top)
    assert saved_rows > 1000


def recipe_for(folder, image_format, channels):
    [recipe] = Preparation(RecordSource(folder, "train", None), ("image",), channels, None).recipes
    recipe.stats.image_format = image_format
    recipe.stats.channels = channels
    return recipe


@pytest.mark.parametrize("has_simd", [True, False])
@pytest.mark.parametrize(("image_format", "channels"), [("jpeg", 3), ("jpeg", 1), ("png", 3)])
def test_any_frame_is_what_pillow_makes(folder, image_format, channels, has_simd, monkeypatch):
    if not has_simd:
        monkeypatch.setattr(pixels, "simd", None)
        monkeypatch.setattr("beam_pipeline.sample.resampling.simd", None)
    recipe = recipe_for(folder, image_format, channels)
    rng = random.Random(1)
    for number in range(120):
        stored = [rng.randint(1, 40), rng.randint(1, 40)]
        window = rng.choice([stored, [rng.randint(1, side) for side in stored]])
        corner = [
            rng.randint(0, side - length) for side, length in zip(stored, window, strict=True)
        ]
        scaled = rng.choice([window, [rng.randint(1, 30), rng.randint(1, 30)]])
        transpose, vertical, horizontal = (bool(number & bit) for bit in (1, 2, 4))
        sides = (
            [max(scaled)] * 2 if transpose else [side + rng.choice([0, 0, 3]) for side in scaled]
        )
        margin = [(side - length) // 2 for side, length in zip(sides, scaled, strict=True)]
        data = encoded(noise(rng, *stored, channels), image_format)
        frame = RowGeometry(stored, corner, window, scaled, margin, transpose, vertical, horizontal)
        out = np.full((*sides, channels), 77, np.uint8)
        pixels.write_image(data, recipe, frame, out)

        (top, left), (height, width) = corner, window
        part = Image.open(io.BytesIO(data)).crop((left, top, left + width, top + height))
        expected = Image.new(part.mode, sides[::-1])
        expected.paste(part.resize(scaled[::-1], Image.Resampling.BILINEAR), margin[::-1])
        names = ("TRANSPOSE", "FLIP_TOP_BOTTOM", "FLIP_LEFT_RIGHT")
        for name in itertools.compress(names, (transpose, vertical, horizontal)):
            expected = expected.transpose(Image.Transpose[name])
        error = np.abs(out.astype(int) - np.asarray(expected).reshape(out.shape)).max()
        assert error <= (scaled != window), frame


@pytest.mark.parametrize(("side", "factor"), [(120, 1), (60, 2), (30, 4), (16, 8)])
def test_a_large_window_is_reduced_while_decoding_and_stays_in_place(folder, side, factor):
    image = photo(2, (400, 360))
    # Sharp lines show a shift by a part of a pixel, and fine ones show aliasing.
    values = np.array(image)
    values[:, ::37] = values[::41] = 255
    values[:100, ::2] = 0
    data = encoded(Image.fromarray(values), quality=95, subsampling=0)
    frame = RowGeometry([360, 400], [29, 45], [301, 303], [side, side], [0, 0], False, False, True)
    assert jpeg.reduction(frame.window, frame.scaled) == factor
    out = np.empty((side, side, 3), np.uint8)
    pixels.write_image(data, recipe_for(folder, "jpeg", 3), frame, out)
    part = Image.open(io.BytesIO(data)).crop((45, 29, 348, 330))
    assert psnr(out[:, ::-1], part.resize((side, side), Image.Resampling.BILINEAR)) > 41


@pytest.fixture(scope="module")
def person(tmp_path_factory):
    """A white rectangle with its box and mask, and a red and a green spot for two keypoints."""
    image = np.zeros((90, 120, 3), np.uint8)
    image[20:70, 30:80] = 255
    image[27:33, 97:103] = (255, 0, 0)
    image[77:83, 17:23] = (0, 255, 0)
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [30, 20, 50, 50]}
    annotation["segmentation"] = [[30, 20, 80, 20, 80, 70, 30, 70]]
    annotation["keypoints"] = [100, 30, 2, 20, 80, 2]
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": 120, "height": 90}],
        "annotations": [annotation],
        "categories": [{"id": 1, "name": "person", "keypoints": ["left_eye", "right_eye"]}],
    }
    root = tmp_path_factory.mktemp("person")
    lay_out(root / "in", {"a.png": encoded(Image.fromarray(image), "PNG"), "coco.json": coco})
    convert(root / "in", root / "out", include="boxes,masks,keypoints", image_format="png")
    return root / "out"


def test_annotations_follow_a_resized_crop(person):
    records = open_dataset(person, image_size=(100, 80))
    batch = next(records.batches(200, augment="resized_crop:scale=0.02..1,flip"))
    unflipped = next(records.batches(200, augment="resized_crop:scale=0.02..1"))
    lost_boxes = seen_points = 0
    for row, image in enumerate(batch["image"]):
        is_white = image.min(axis=-1) > 127
        [box] = batch["boxes"][row] * [80, 100, 80, 100]
        if batch["box_labels"][row, 0] < 0:
            lost_boxes += 1
            assert not (is_white.any() or box.any() or batch["masks"][row].any())
        elif is_white.any():
            where = np.argwhere(is_white)
            assert box == pytest.approx([*where.min(axis=0), *(where.max(axis=0) + 1)], abs=1)
            assert np.mean(batch["masks"][row, 0] != is_white) < 0.03
        # A mirrored left eye is a right eye.
        is_flipped = not np.array_equal(image, unflipped["image"][row])
        for (y, x, visibility), channel in zip(
            batch["keypoints"][row, 0], (1, 0) if is_flipped else (0, 1), strict=True
        ):
            if visibility:
                seen_points += 1
                colour = image[min(79, int(y * 80)), min(99, int(x * 100))]
                assert colour[channel] == colour.sum() > 200
    assert lost_boxes > 0 and 50 < seen_points < 350


def test_a_window_gets_a_stored_size_with_enough_pixels(tmp_path):
    source = lay_out(tmp_path / "in", {"a/1.png": encoded(photo(1, (64, 64)), "PNG")})
    convert(source, tmp_path / "out", image_size="16,20,24,48", image_format="png")

    def stored_side(augment=(), **options):
        fields = ["image", "scale"]
        records = open_dataset(tmp_path / "out", fields=fields, **options)
        batch = next(records.batches(16, augment=augment))
        assert batch["image"].shape[1:] == (16, 16, 3)
        # A window is whole stored pixels, so its share of the side tells how many there are.
        shares = 16 / 64 / batch["scale"].ravel()
        is_whole = functools.partial(np.allclose, atol=1e-3)
        return next(n for n in (16, 20, 24, 48) if is_whole(shares * n, (shares * n).round()))

    assert stored_side("crop") == 16
    assert stored_side("resized_crop") == 24
    assert stored_side("resized_crop:scale=0.4..1") == 20
    assert stored_side("resized_crop:scale=0.01..0.1") == 48
    centre = open_dataset(tmp_path / "out", crop_fraction=0.8)[0]["image"]
    whole = open_dataset(tmp_path / "out", image_size=20)[0]["image"]
    np.testing.assert_array_equal(centre, whole[2:18, 2:18])
    # The random crops of training ignore it.
    assert stored_side("crop", crop_fraction=0.8) == 16


class Module:
    """It is called as a PyTorch module is."""

    def __init__(self, forward):
        self.forward = forward

    def __call__(self, *arguments, **keywords):
        return self.forward(*arguments, **keywords)


def decorated(function):
    return functools.wraps(function)(
        lambda *arguments, **keywords: function(*arguments, **keywords)
    )


class Callable:
    def __call__(self, item, generator): ...

    @decorated
    def of_one(self, item): ...

    @decorated
    def of_two(self, item, generator): ...


def test_only_a_required_second_argument_is_the_generator():
    def two(item, generator, strength=1): ...

    ones = [
        lambda item: 0,
        lambda item, scale=2: 0,
        lambda *inputs: 0,
        dict,
        operator.itemgetter("id"),
        functools.partial(two, generator=None),
        functools.partial(two, None),
        functools.wraps(two)(lambda item: two(item, None)),
        Module(lambda *inputs: 0),
        Callable().of_one,
    ]
    twos = [two, functools.partial(two, strength=2), Callable(), Callable().of_two]
    twos += [decorated(two), Module(two)]
    assert list(map(takes_generator, ones)) == [False] * len(ones)
    assert list(map(takes_generator, twos)) == [True] * len(twos)


def test_each_row_and_each_reading_of_an_item_has_its_own_random_numbers(folder):
    records = open_dataset(folder, transform=lambda item, generator: {"x": generator.random()})
    first, again, other = (next(records.batches(106, seed=seed))["x"] for seed in (1, 1, 2))
    assert len({*first, *other}) == 212 and first.tolist() == again.tolist()
    assert records[0] != records[0]


def test_a_transform_sees_each_record_once(folder):
    seen = []
    records = open_dataset(folder, "val", transform=lambda item: seen.append(item["id"]) or item)
    assert len(list(records.batches(4))) == 3
    assert sorted(seen) == sorted(records.ids)


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ({"x": 1}, {"x": 0.5}, "'x' as int64 for one image and as float64"),
        ({"x": np.uint8(1)}, {"x": 256}, "'x' as uint8"),
        ({"x": [1, 2]}, {"x": [1]}, "'x' differ in shape"),
        ({"x": 1}, {"x": 1, "y": 1}, "same keys"),
        ((1,), (1,), "must give a dict"),
    ],
)
def test_results_that_cannot_be_one_array_are_refused(folder, first, later, message):
    first_id = open_dataset(folder, "val").ids[0]
    records = open_dataset(
        folder, "val", transform=lambda item: first if item["id"] == first_id else later
    )
    with pytest.raises(UsageError, match=message):
        next(records.batches(4))


@pytest.mark.parametrize(
    ("opening", "options", "message"),
    [
        ({}, {"batch_size": 3, "hosts": 2, "augment": "mixup"}, "even batch size"),
        ({"split": "val"}, {"batch_size": 4, "augment": "cutmix"}, "for training"),
        ({"crop_fraction": 0}, {}, "crop_fraction must be"),
        ({"crop_fraction": 1.14}, {}, "crop_fraction must be"),
    ],
)
def test_wrong_options_are_refused_at_once(folder, opening, options, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(folder, **opening).batches(**options)
