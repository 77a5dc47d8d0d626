"""Each kind of image file that users meet: converted once, and read back by TensorFlow."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tensorflow as tf
from PIL import Image, ImageCms, ImageOps

import beam_pipeline
from tests.support.images import encoded, photo, psnr, write
from tests.support.records import by_name, pixels, read_list, read_records, read_stats

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image", "ignore:::PIL.TiffImagePlugin")

PHOTO = photo(1, (160, 120))
JPEG = encoded(PHOTO, quality=95)
ORANGE = (250, 120, 10)


def solid(mode, colour):
    return Image.new(mode, (16, 16), colour)


def with_orientation(orientation, image_format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    exif.get_ifd(0x8825)[2] = (46.0, 50.0, 33.0)
    return encoded(PHOTO, image_format, exif=exif, quality=95)


def with_frame(marker, precision=8):
    return JPEG.replace(b"\xff\xc0\x00\x11\x08", bytes([0xFF, marker, 0, 0x11, precision]))


def lossless_jpeg():
    """A valid 64x64 grey SOF3 file, in which every difference is zero."""
    frame = b"\xff\xc3\x00\x0b\x08\x00\x40\x00\x40\x01\x01\x11\x00"
    table = b"\xff\xc4\x00\x14\x00\x01" + bytes(15) + b"\x00"
    scan = b"\xff\xda\x00\x08\x01\x01\x00\x01\x00\x00" + bytes(64 * 64 // 8)
    return b"\xff\xd8" + frame + table + scan + b"\xff\xd9"


def png_claiming(width, height):
    data = encoded(solid("L", 0), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def heic(image):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=95)
    return buffer.getvalue()


def transparent_palette():
    image = solid("P", 0)
    image.putpalette(ORANGE)
    return encoded(image, "PNG", transparency=0)


MORE_FRAMES = {"save_all": True, "append_images": [photo(2, PHOTO.size)]}
PNG = encoded(PHOTO, "PNG")
SAME_PHOTO = {
    "plain.JPG": JPEG,
    "png_named.jpg": PNG,
    "no_extension": JPEG,
    "odd_extension.dat": PNG,
    "progressive.jpeg": encoded(PHOTO, quality=95, progressive=True),
    "restarts.jpg": encoded(PHOTO, quality=95, restart_marker_rows=1),
    "photo.bmp": encoded(PHOTO, "BMP"),
    "photo.ppm": encoded(PHOTO, "PPM"),
    "photo.avif": encoded(PHOTO, "AVIF", quality=95),
    "photo.heic": heic(PHOTO),
    "frames.gif": encoded(PHOTO, "GIF", **MORE_FRAMES),
    "frames.webp": encoded(PHOTO, "WEBP", lossless=True, **MORE_FRAMES),
    "frames.TIF": encoded(PHOTO, "TIFF", **MORE_FRAMES),
    "drone.JPG": encoded(PHOTO, "MPO", quality=95, **MORE_FRAMES),
    "cmyk.jpg": encoded(PHOTO.convert("CMYK"), quality=95),
    "junk_after.jpg": JPEG + b"trailing \xff\xd9 junk",
    "junk_before_end.jpg": JPEG[:-2] + b"junk" * 20 + JPEG[-2:],
    "zeros_before_end.jpg": JPEG[:-2] + bytes(500) + JPEG[-2:],
    "junk_in_header.jpg": JPEG.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
    "zero_scan_parameters.jpg": JPEG.replace(b"\x11\x00\x3f\x00", b"\x11\x00\x00\x00", 1),
    "broken_exif.jpg": JPEG[:2] + b"\xff\xe1\x00\x10Exif\0\0II*\0\xff\xff\xff\xff" + JPEG[2:],
}
SOLID = {
    "grey.jpg": (encoded(solid("L", 90)), (90, 90, 90)),
    "one_bit.png": (encoded(solid("1", 1), "PNG"), (255, 255, 255)),
    "palette.png": (encoded(solid("RGB", ORANGE).quantize(), "PNG"), ORANGE),
    "cmyk.tif": (encoded(solid("CMYK", (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
    "sixteen.png": (encoded(solid("I;16", 32768), "PNG"), (128, 128, 128)),
    "sixteen.tif": (encoded(solid("I;16", 32768), "TIFF"), (128, 128, 128)),
    "clear.png": (encoded(solid("RGBA", (9, 9, 9, 0)), "PNG"), (255, 255, 255)),
    "half_clear.png": (encoded(solid("RGBA", (0, 0, 0, 128)), "PNG"), (127, 127, 127)),
    "grey_alpha.png": (encoded(solid("LA", (0, 0)), "PNG"), (255, 255, 255)),
    "clear_palette.png": (transparent_palette(), (255, 255, 255)),
}
TURNED = {f"turned_{n}.jpg": with_orientation(n) for n in range(1, 9)} | {
    f"turned.{kind}": with_orientation(6, kind) for kind in ("png", "webp", "tiff")
}
EXTREME = {f"{w}x{h}.png": encoded(photo(3, (w, h)), "PNG") for w, h in [(1, 1), (1, 5000)]} | {
    f"{w}x{h}.jpg": encoded(photo(3, (w, h))) for w, h in [(1, 1), (5000, 1)]
}
HALF = len(JPEG) // 2
BAD = {
    "empty.jpg": (b"", "empty"),
    "page.jpg": (b"<html>404</html>", "not_an_image"),
    "header_only.jpg": (JPEG[:100], "damaged"),
    "cut.jpg": (JPEG[:HALF], "damaged"),
    "cut_with_end.jpg": (JPEG[:HALF] + b"\xff\xd9", "damaged"),
    "zero_tail.jpg": (JPEG[:HALF] + bytes(HALF), "damaged"),
    "zero_tail_with_end.jpg": (JPEG[:HALF] + bytes(9 * HALF) + b"\xff\xd9", "damaged"),
    "junk_then_cut.jpg": (SAME_PHOTO["junk_in_header.jpg"][:HALF] + b"\xff\xd9", "damaged"),
    "cut_cmyk.jpg": (SAME_PHOTO["cmyk.jpg"][:HALF] + b"\xff\xd9", "damaged"),
    "cut.png": (PNG[:9000], "damaged"),
    "zero_tail.png": (PNG[:9000] + bytes(len(PNG) - 9000), "damaged"),
    "lossless.jpg": (lossless_jpeg(), "unsupported"),
    "twelve_bit.jpg": (with_frame(0xC1, 12), "unsupported"),
    "bomb.png": (png_claiming(20_000, 20_000), "too_many_pixels"),
    "bigger_bomb.png": (png_claiming(90_000, 90_000), "too_many_pixels"),
    "bomb.jpg": (JPEG.replace(struct.pack(">HH", 120, 160), b"\xf0\0\xf0\0", 1), "too_many_pixels"),
    "heavy.jpg": (JPEG + bytes(2_000_000), "too_many_bytes"),
}
GOOD = SAME_PHOTO | TURNED | EXTREME | {name: data for name, (data, _) in SOLID.items()}
VARIANTS = {"own size": {}, "resized": {"image_size": 30, "fit": "longer", "image_format": "png"}}


@pytest.fixture(scope="module", params=VARIANTS)
def converted(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("awkward")
    for name, data in (GOOD | {name: data for name, (data, _) in BAD.items()}).items():
        write(root / "in" / name, data)
    limits = {"max_rejected": "100%", "max_file_bytes": "1MB"}
    beam_pipeline.convert(root / "in", root / "out", **limits, **VARIANTS[request.param])
    return root / "out"


@pytest.fixture(scope="module")
def records(converted):
    return by_name(read_records(converted))


def likeness(record, expected):
    stored = pixels(record)
    return psnr(stored, expected.resize(stored.shape[1::-1], Image.Resampling.LANCZOS))


def test_every_file_is_written_or_rejected_with_its_reason(converted, records):
    assert records.keys() == GOOD.keys()
    rejects = {row["id"]: row["reason"] for row in read_list(converted, "rejected")}
    assert rejects == {name: reason for name, (_, reason) in BAD.items()}
    counts = read_stats(converted)["counts"]
    assert (counts["found"], counts["rejected"]) == (len(GOOD) + len(BAD), len(BAD))


def test_tensorflow_decodes_all_in_the_declared_format_with_no_warning(converted, records, capfd):
    declared = read_stats(converted)["image_format"]
    for record in records.values():
        assert Image.open(io.BytesIO(record["image/encoded"][0])).format.lower() == declared
        image = tf.io.decode_image(record["image/encoded"][0])
        assert image.shape == (*record["image/height"], *record["image/width"], 3)
    assert "JPEG" not in capfd.readouterr().err


@pytest.mark.parametrize("name", SAME_PHOTO)
def test_the_first_frame_is_found_by_content(records, name):
    assert likeness(records[name], PHOTO) > 28


@pytest.mark.parametrize("name", SOLID)
def test_colours(records, name):
    assert np.abs(pixels(records[name]).astype(int) - SOLID[name][1]).max() <= 2


@pytest.mark.parametrize("name", TURNED)
def test_pixels_are_upright_and_carry_no_exif(records, name):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(TURNED[name])))
    record = records[name]
    assert (*record["image/source/width"], *record["image/source/height"]) == upright.size
    assert likeness(record, upright) > 30
    assert not Image.open(io.BytesIO(record["image/encoded"][0])).getexif()


@pytest.mark.parametrize("converted", ["own size"], indirect=True)
def test_a_clean_jpeg_is_copied_less_its_metadata(records):
    for name in ("plain.JPG", "turned_1.jpg", "drone.JPG", "junk_after.jpg"):
        assert records[name]["image/encoded"] == [JPEG], name
    assert b"junk" not in records["junk_before_end.jpg"]["image/encoded"][0]


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch", "shorter"])
def test_extreme_shapes_are_stored(tmp_path, fit):
    for name, data in EXTREME.items():
        write(tmp_path / "in" / name, data)
    beam_pipeline.convert(tmp_path / "in", tmp_path / "out", image_size=16, fit=fit)
    assert [min(pixels(r).shape[:2]) for r in read_records(tmp_path / "out")] == [16] * len(EXTREME)


def test_heic_without_the_extra_is_rejected_with_the_hint(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_pipeline.encoding.image.pillow.heif_version", lambda: None)
    write(tmp_path / "in/photo.heic", SAME_PHOTO["photo.heic"])
    with pytest.raises(
        beam_pipeline.ShardwrightError, match=r"photo\.heic.*pip install pillow-heif"
    ):
        beam_pipeline.convert(tmp_path / "in", tmp_path / "out")


def test_an_unusable_profile_is_counted(tmp_path):
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    for name, profile in {"garbage.jpg": b"no profile", "lab.jpg": lab}.items():
        write(tmp_path / "in" / name, encoded(PHOTO, icc_profile=profile))
    stats = beam_pipeline.convert(tmp_path / "in", tmp_path / "out", color="srgb")
    assert (stats.counts.written, stats.repairs) == (2, {"icc_profile_unusable": 2})
