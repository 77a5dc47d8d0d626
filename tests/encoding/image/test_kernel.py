"""The fast path, against a full decode and Pillow's own operations."""

import io
import random

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageCms, ImageOps

from beam_pipeline.dataset import sketches
from beam_pipeline.encoding.image import decode, encode, moments, resize
from beam_pipeline.sample import resampling
from beam_pipeline.sample.geometry import Size, fit_geometry, oriented_size
from tests.support.images import encoded, photo, psnr
from tests.support.kernel import encode_options, stored_pixels

LANCZOS = Image.Resampling.LANCZOS


@pytest.fixture(params=["simd", "pillow"])
def resizer(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(resampling, "simd", None)


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


@pytest.mark.slow
def test_real_photos_reach_45_db(real_data, resizer):
    photos = [*real_data.glob("camera/*/*0[12]*.[jJ]*"), *real_data.glob("formats/exif*/L*.jpg")]
    photos += sorted(real_data.glob("coco/val2017/*"))[:15]
    assert len(photos) > 25
    for path in photos:
        data = path.read_bytes()
        full = upright(data)
        for side in (64, 224, 280):
            expected = ImageOps.fit(full, (side, side), LANCZOS)
            assert psnr(stored_pixels(data, image_size=side), expected) >= 45, (path, side)


def test_any_shape_orientation_and_scale_matches_pillow(resizer):
    rng = random.Random(0)
    for seed in range(60):
        exif = Image.Exif()
        exif[0x0112] = seed % 8 + 1
        source = photo(seed, (rng.randint(40, 900), rng.randint(40, 900)))
        data = encoded(source, quality=95, exif=exif, subsampling=seed % 3)
        size = rng.randint(16, 90), rng.randint(16, 90)
        for fit, expected in {
            "crop": ImageOps.fit(upright(data), size, LANCZOS),
            "stretch": upright(data).resize(size, LANCZOS),
        }.items():
            stored = stored_pixels(data, fit, image_size="{}x{}".format(*size))
            assert psnr(stored, expected) >= 45, (seed, fit)


def test_padding_changes_no_stored_byte_and_no_measure(resizer):
    rng = random.Random(1)
    for seed in range(40):
        plain = np.asarray(photo(seed, (rng.randint(20, 400), rng.randint(20, 400))))
        # The fourth byte is noise, which nothing may take for transparency.
        noise = np.random.default_rng(seed).integers(0, 256, plain.shape[:2], np.uint8)
        padded = np.dstack([plain, noise])[..., :3]
        assert resampling.with_padding(padded).shape[2] == 4
        orientation = seed % 8 + 1
        source = oriented_size(Size(plain.shape[1], plain.shape[0]), orientation)
        fit = rng.choice(["crop", "pad", "stretch", "shorter"])
        where = fit_geometry(source, Size(rng.randint(8, 300), rng.randint(8, 300)), fit)
        results = []
        for pixels in (plain, padded):
            stored = resize.transform(pixels, where, "lanczos", orientation=orientation)
            files = [encode.encode(stored, kind, 90) for kind in ("jpeg", "png")]
            metrics = sketches.measure([sketches.Sketch.of(pixels, orientation)])
            estimate = moments.estimate([moments.RowSample.of(stored, 1000, seed, 3)])
            results.append((files, metrics, estimate, moments.measure(stored)))
        assert results[0] == results[1], (seed, fit)


def test_a_large_jpeg_is_decoded_with_padding():
    data = encoded(photo(0, (900, 700)))
    pixels = decode.decode(data, encode_options(image_size=400), "crop").pixels
    assert resampling.with_padding(pixels).shape == (700, 900, 4)
    assert psnr(pixels, upright(data)) > 45


def test_other_views_of_four_bytes_are_not_taken_for_padded():
    whole = np.zeros((6, 6, 4), np.uint8)
    for view in (
        whole[..., 1:],
        whole[1:, :, :3],
        whole[::-1, :, :3],
        whole.swapaxes(0, 1)[..., :3],
    ):
        assert resampling.with_padding(view) is view


@pytest.mark.parametrize(
    ("fit", "shape"),
    [
        ("crop", (60, 80)),
        ("pad", (60, 80)),
        ("stretch", (60, 80)),
        ("shorter", (60, 120)),
        ("longer", (40, 80)),
    ],
)
def test_each_fit_gives_its_shape(fit, shape):
    stored = stored_pixels(encoded(Image.new("RGB", (200, 100), "white")), fit, image_size="80x60")
    assert stored.shape == (*shape, 3)
    black_rows = [row for row in range(shape[0]) if not stored[row].any()]
    assert black_rows == ([*range(10), *range(50, 60)] if fit == "pad" else [])


def test_other_filters(resizer):
    source = photo(0, (90, 70))
    for name in ("nearest", "bilinear"):
        stored = stored_pixels(encoded(source, "PNG"), "stretch", image_size=33, interpolation=name)
        expected = source.resize((33, 33), Image.Resampling[name.upper()])
        assert np.abs(stored.astype(int) - expected).max() <= (name == "bilinear")


def test_hidden_colour_never_bleeds_into_an_edge(resizer):
    sprite = Image.new("RGBA", (64, 64), (0, 255, 0, 0))
    sprite.paste((255, 0, 0, 255), (16, 16, 47, 47))
    data = encoded(sprite, "PNG")
    assert stored_pixels(data, image_size=20, background="#0000ff")[..., 1].max() == 0
    kept = stored_pixels(data, image_size=20, channels=4)
    assert kept[kept[..., 3] > 0][:, 1].max() == 0
    assert (kept[0, 0, 3], tuple(kept[10, 10])) == (0, (255, 0, 0, 255))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_grey_and_opaque_channels(image_format):
    data = encoded(photo(4), image_format)
    assert psnr(stored_pixels(data, channels=1)[..., 0], upright(data).convert("L")) > 45
    assert psnr(stored_pixels(data, channels=4), upright(data).convert("RGBA")) > 45


def test_drone_photos_stay_on_the_fast_path(real_data):
    data = (real_data / "camera/drone/DJI_0018.JPG").read_bytes()
    decoded = decode.decode(data, encode_options(image_size=224), "crop")
    assert (decoded.format, decoded.shrink) == ("MPO", 2)


def test_a_profile_is_applied_only_on_request(real_data):
    data = (real_data / "formats/wide_gamut/rgb-to-gbr-test.jpg").read_bytes()
    plain = Image.open(io.BytesIO(data))
    profile = io.BytesIO(plain.info["icc_profile"])
    managed = ImageCms.profileToProfile(plain, profile, ImageCms.createProfile("sRGB"))
    assert psnr(plain, managed) < 30
    assert psnr(stored_pixels(data, image_format="png"), plain) > 45
    assert psnr(stored_pixels(data, color="srgb"), managed) > 45


def test_pngsuite_matches_libpng(real_data):
    paths = sorted(real_data.glob("formats/pngsuite/*.png"))
    assert len(paths) > 150
    for path in paths:
        expected = tf.io.decode_png(path.read_bytes(), channels=4).numpy().astype(int)
        if path.name[0] != "t" and path.name[4] not in "46":
            expected[..., 3] = (
                255  # Below 8 bits, TensorFlow does not scale the alpha that it adds.
            )
        assert np.abs(stored_pixels(path.read_bytes(), channels=4) - expected).max() <= 1, path


@pytest.mark.parametrize("shape", [(1, 1, 1), (300, 7, 3), (700, 900, 4)])
def test_moments_are_exact(shape):
    values = np.random.default_rng(0).integers(200, 256, shape).astype(np.int64)
    expected = [shape[0] * shape[1], *values.sum((0, 1)), *(values**2).sum((0, 1))]
    assert moments.measure(values.astype(np.uint8)) == expected


def test_samples_of_mixed_shapes_get_their_own_estimates():
    rng = np.random.default_rng(0)
    shapes = [(rng.choice([5, 30]), rng.choice([4, 9]), rng.choice([1, 3, 4])) for _ in range(40)]
    images = [rng.integers(0, 256, shape) for shape in shapes]
    # Images this low are sampled in every row, and each stands for one of twice its size.
    sizes = [2 * image[..., 0].size for image in images]
    samples = [
        moments.RowSample.of(image.astype(np.uint8), size, 1, 1)
        for image, size in zip(images, sizes, strict=True)
    ]
    assert moments.estimate(samples) == [
        [size, *2 * image.sum((0, 1)), *2 * (image**2).sum((0, 1))]
        for image, size in zip(images, sizes, strict=True)
    ]


@pytest.mark.parametrize("period", [2, 7])
def test_estimates_from_some_rows_favour_no_stripe(period):
    pixels = np.zeros((224, 8, 1), np.uint8)
    pixels[::period] = 255
    for every in (2, 7, 30):
        audited = range(every, 1000 * every + 1, every)
        for numbers in (range(1, 1000 * every + 1), audited):
            samples = [moments.RowSample.of(pixels, pixels.size, n, every) for n in numbers]
            sums = np.sum(moments.estimate(samples), 0)
            assert sums[1] / sums[0] == pytest.approx(pixels.mean(), abs=0.5)
