"""Images of more than 8 bits, or with bands that are not colours, from bytes to 8-bit pixels."""

import io

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from beam_pipeline.encoding import user_transform
from beam_pipeline.encoding.image import decode
from beam_pipeline.sample import RejectedError, Sample
from tests.support.kernel import encode_options, stored_pixels

LEVELS = np.random.default_rng(0).integers(0, 256, (40, 48, 13), np.uint8)
GREY, RGB = LEVELS[..., :1], LEVELS[..., :3]


def tiff(values, **settings):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **settings)
    return file.getvalue()


def opencv(extension):
    return lambda values: cv2.imencode(extension, values[..., ::-1])[1].tobytes()


def ppm(values, white=65535):
    kind = 6 if values.shape[2] == 3 else 5
    return b"P%d\n# a comment\n48 40\n%d\n" % (kind, white) + values.astype(">u2").tobytes()


def planar(values, **settings):
    if values.shape[2] == 1:
        return tiff(values[..., 0], **settings)
    photometric = "rgb" if values.shape[2] == 3 else "minisblack"
    planes = np.moveaxis(values, 2, 0)
    return tiff(planes, planarconfig="separate", photometric=photometric, **settings)


WRITERS = {
    "png": opencv(".png"),
    "lzw tiff": opencv(".tif"),
    "planar big-endian tiff": lambda values: planar(values, byteorder=">"),
    "tiled zstd tiff": lambda values: planar(values, tile=(16, 16), compression="zstd"),
    "ppm": ppm,
    "jpeg 2000": lambda values: imagecodecs.jpeg2k_encode(values, reversible=True),
}


def in_bits(levels, bits):
    return np.rint(levels * ((2**bits - 1) / 255)).astype(np.uint16)


def notices(data, **options):
    return set(decode.decode(data, encode_options(**options), "crop").notices)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("levels", [GREY, RGB], ids=["grey", "rgb"])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_few_bits_in_sixteen_are_noticed_and_scaled_without_loss(writer, levels, bits):
    data = WRITERS[writer](in_bits(levels, bits))
    assert {"narrow", f"high_bits/{bits}"} <= notices(data)
    stored = stored_pixels(data, value_range=(0, 2**bits - 1), channels=levels.shape[2])
    assert np.array_equal(stored, levels)


@pytest.mark.parametrize("writer", WRITERS)
def test_all_sixteen_bits_need_no_range(writer):
    data = WRITERS[writer](in_bits(RGB, 16))
    assert "narrow" not in notices(data)
    assert np.array_equal(stored_pixels(data), RGB)


def test_a_depth_that_the_header_states_needs_no_range():
    values = in_bits(RGB, 12)
    plain = b"P3 48 40 4095\n" + " ".join(map(str, values.ravel())).encode()
    jpeg2000 = imagecodecs.jpeg2k_encode(values, reversible=True, bitspersample=12)
    for data in (ppm(values, 4095), plain, jpeg2000):
        assert "narrow" not in notices(data)
        assert np.array_equal(stored_pixels(data), RGB)


@pytest.mark.parametrize("dtype", ["int16", "int32", "float16", "float32", "float64"])
def test_signed_and_floating_point_values(dtype):
    data = planar((RGB.astype(int) * 8 - 1000).astype(dtype), compression="zlib")
    assert "outside" in notices(data)
    assert np.array_equal(stored_pixels(data, value_range="-1000,1040"), RGB)


def test_a_narrow_span_in_the_middle_is_noticed():
    assert "narrow" in notices(tiff(GREY[..., 0].astype(np.uint16) * 4 + 30_000))


def test_missing_values_are_black_and_do_not_count():
    values = np.array([[np.nan, -9999, 0.2, 1.001]], np.float32)
    data = tiff(values, extratags=[(42113, "s", 0, "-9999")])
    assert notices(data).isdisjoint({"outside", "narrow"})
    assert stored_pixels(data, channels=1).ravel().tolist() == [0, 0, 51, 255]


def test_orientation_and_inverted_grey():
    data = tiff(in_bits(GREY, 16)[..., 0], photometric="miniswhite", extratags=[(274, "H", 1, 6)])
    assert np.array_equal(stored_pixels(data, channels=1), np.rot90(255 - GREY, -1))


THIRTEEN = {
    "interleaved": tiff(LEVELS, photometric="minisblack", planarconfig="contig"),
    "planar": planar(LEVELS, compression="lzw"),
    "tagged as rgb": tiff(LEVELS, photometric="rgb", planarconfig="contig"),
    "saved as an array": tiff(LEVELS),
    "pages": tiff(np.moveaxis(LEVELS, 2, 0)),
}


@pytest.mark.parametrize("layout", THIRTEEN)
def test_bands_are_chosen(layout):
    data = THIRTEEN[layout]
    assert notices(data) == {"more_pages" if layout == "pages" else "bands/13"}
    assert not notices(data, bands="4,3,2")
    assert np.array_equal(stored_pixels(data, bands="4,3,2"), LEVELS[..., [3, 2, 1]])
    assert np.array_equal(stored_pixels(data, bands="13", channels=1), LEVELS[..., 12:])
    with pytest.raises(RejectedError, match="band 14, and it has 13"):
        stored_pixels(data, bands="14")


def test_a_thumbnail_is_no_page():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB)
        writer.write(RGB[::4, ::4], subfiletype=1)
    assert not notices(file.getvalue())


def test_infrared_is_told_from_transparency():
    values = LEVELS[..., :4].copy()
    assert "alpha_like_data/4" in notices(tiff(values))
    values[..., 3] = np.linspace(-900, 900, 48).clip(0, 255)
    assert notices(tiff(values)) == {"alpha"}
    assert np.array_equal(stored_pixels(tiff(values), channels=4), values)
    on_white = Image.alpha_composite(Image.new("RGBA", (48, 40), "white"), Image.fromarray(values))
    assert np.abs(stored_pixels(tiff(values)) - np.array(on_white, int)[..., :3]).max() <= 1


def test_premultiplied_alpha():
    data = tiff(np.full((4, 4, 4), (50, 0, 25, 51), np.uint8), extrasamples=["assocalpha"])
    assert stored_pixels(data, channels=4)[0, 0].tolist() == [250, 0, 125, 51]


def test_many_bands_count_against_max_pixels():
    with pytest.raises(RejectedError, match="48x40 with 13 bands is over --max_pixels"):
        stored_pixels(THIRTEEN["planar"], max_pixels=48 * 40)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_is_cut_short_is_rejected(writer):
    data = WRITERS[writer](in_bits(RGB, 12))
    with pytest.raises(RejectedError, match="damaged"):
        stored_pixels(data[: len(data) * 3 // 4])


def transformed(tmp_path, data, body, **options):
    path = tmp_path / "user.py"
    path.write_text(f"import numpy as np\ndef f(image, sample):\n    return {body}\n")
    options = encode_options(transform=f"{path}:f", **options)
    decoded = decode.decode(data, options, "crop")
    return user_transform.apply(options.transform, decoded, Sample("a", "a"), options)[0]


@pytest.mark.parametrize("levels", [GREY, RGB], ids=["grey", "rgb"])
def test_a_transform_gets_the_full_depth(tmp_path, levels):
    data, channels = WRITERS["png"](in_bits(levels, 12)), levels.shape[2]
    to_eight_bits = "np.rint(np.asarray(image) / 4095 * 255).astype('uint8')"
    decoded = transformed(tmp_path, data, to_eight_bits, channels=channels)
    assert np.array_equal(decoded.pixels, levels) and not decoded.notices
    assert "narrow" in transformed(tmp_path, data, "image").notices
    decoded = transformed(tmp_path, data, "image", channels=channels, value_range="0,4095")
    assert np.array_equal(decoded.pixels, levels)


def test_a_transform_gets_all_bands(tmp_path):
    decoded = transformed(tmp_path, THIRTEEN["planar"], "image[..., 7:10]")
    assert np.array_equal(decoded.pixels, LEVELS[..., 7:10]) and not decoded.notices
    assert transformed(tmp_path, THIRTEEN["planar"], "image").notices == ["bands/13"]
