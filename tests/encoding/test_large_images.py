"""Large images take turns, and are converted in strips that change no pixel."""

import shutil
import threading
import time

import numpy as np
import pytest
from PIL import Image, ImageCms

from beam_pipeline import convert
from beam_pipeline.encoding.image import budget, colour, decode, resize
from beam_pipeline.errors import DataError
from beam_pipeline.pipeline import encode
from beam_pipeline.sample import resampling
from tests.support.images import encoded, photo, psnr, write
from tests.support.kernel import encode_options, stored_pixels

PHOTO = photo(1, (301, 203))
DEEP = Image.fromarray(np.asarray(PHOTO.convert("L")).astype(np.uint16) * 257)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
FILES = {
    "rgb": encoded(PHOTO, "PNG", icc_profile=SRGB),
    "alpha": encoded(Image.merge("RGBA", [*PHOTO.split(), PHOTO.convert("L")]), "PNG"),
    "palette": encoded(PHOTO.convert("P"), "PNG", transparency=PHOTO.convert("P").getpixel((9, 9))),
    "16 bits": encoded(DEEP, "PNG"),
    "cmyk": encoded(PHOTO.convert("CMYK")),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("interpolation", ["lanczos", "nearest"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_strips_give_the_pixels_of_the_whole(name, interpolation, channels, monkeypatch):
    options = {"image_size": "50x40", "channels": channels, "interpolation": interpolation}
    whole = stored_pixels(FILES[name], color="srgb", **options)
    monkeypatch.setattr(budget, "MAX_ORDINARY_PIXELS", 0)
    monkeypatch.setattr(colour, "_STRIP_PIXELS", 5000)
    monkeypatch.setattr(resize, "_STRIP_PIXELS", 5000)

    strips = stored_pixels(FILES[name], color="srgb", **options)

    # Colours are divided by alpha once more. Pillow, the stand-in, takes the passes the other way.
    is_exact = (channels != 4 or name in ("rgb", "16 bits", "cmyk")) and resampling.simd
    assert np.array_equal(strips, whole) if is_exact else psnr(strips, whole) > 45


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encoded(photo(0, (800, 400))), 100 * 50),
        (encoded(photo(0, (800, 400)), progressive=True), 800 * 400),
        (encoded(photo(0, (800, 400)), "BMP"), 800 * 400),
    ],
    ids=["baseline", "progressive", "bmp"],
)
def test_an_image_asks_for_the_pixels_that_its_decoder_holds(data, expected):
    asked = []
    decode.decode(data, encode_options(image_size=8), "crop", asked.append)
    assert asked == [expected]


def test_a_tiff_over_pillows_own_limit_is_loaded(monkeypatch):
    data = encoded(PHOTO, "TIFF", compression="tiff_lzw")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(stored_pixels(data), PHOTO)


def test_a_larger_image_is_not_overtaken():
    pixels, order = budget.PixelBudget(), []

    def reserve(count):
        pixels.acquire(count, 10)
        order.append(count)
        pixels.release(count)

    pixels.acquire(4, 10)
    threads = [threading.Thread(target=reserve, args=[count], daemon=True) for count in (10, 3)]
    for thread in threads:
        thread.start()
        time.sleep(0.2)
    assert order == []
    pixels.release(4)
    for thread in threads:
        thread.join(30)
    assert order == [10, 3]


ALONE = """
import os, time
def alone(image, sample):
    os.mkdir(taken := __file__ + ".taken")
    time.sleep(0.3)
    os.rmdir(taken)
    if os.path.exists(__file__ + ".die"):
        os._exit(1)
    return image.resize((8, 8))
"""


@pytest.mark.slow
@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
def test_large_images_take_turns(tmp_path, monkeypatch, processes):
    large = encoded(Image.new("1", (6000, 6000)), "PNG")
    for split in ("train", "validation", "test"):
        write(tmp_path / f"in/{split}/large.png", large)
    code = write(tmp_path / "alone.py", ALONE.encode())
    options = {"transform": f"{code}:alone", "max_pixels": 50_000_000, "channels": 1, "workers": 3}
    monkeypatch.setattr(encode, "wants_processes", lambda *_: processes)
    if processes:  # What a child held when it died must come back, or the next run would wait.
        write(tmp_path / "alone.py.die", b"")
        with pytest.raises(DataError, match="A worker process died"):
            convert(tmp_path / "in", tmp_path / "out", **options)
        (tmp_path / "alone.py.die").unlink()
        shutil.rmtree(tmp_path / "alone.py.taken", ignore_errors=True)

    assert convert(tmp_path / "in", tmp_path / "out", **options).counts.written == 3


@pytest.mark.parametrize("command", ["convert", "plan"])
def test_a_size_that_cannot_be_stored_is_refused_as_a_flag(cli, tmp_path, command):
    done = cli(command, tmp_path / "absent", tmp_path / "out", "--image_size=224,13378")

    assert done.returncode == 2
    assert "--image_size 13378x13378 cannot be stored" in done.stderr
    assert "the largest square is 13377" in done.stderr


@pytest.mark.parametrize("flags", [["--channels=1"], ["--fit=longer"]])
def test_a_size_that_can_be_stored_is_not_refused(cli, tmp_path, flags):
    done = cli("convert", tmp_path / "absent", tmp_path / "out", "--image_size=13378", *flags)

    assert "absent" in done.stderr and "--image_size" not in done.stderr
