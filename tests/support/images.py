"""Seeded images to test on."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw


def photo(seed=0, size=(64, 48)):
    """Smooth colour with a little grain, which compresses as a photo does."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8))
    smooth = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))
    return Image.fromarray(np.clip(smooth + rng.normal(0, 3, smooth.shape), 0, 255).astype("uint8"))


def encoded(image, image_format="JPEG", **settings):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **settings)
    return buffer.getvalue()


def write(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def draw_folders(root, counts, size=(64, 48)):
    """`counts` maps a folder, such as "train/cats" or "", to its number of distinct JPEGs."""
    seed = 0
    for folder, count in counts.items():
        for number in range(count):
            seed += 1
            write(Path(root, folder, f"{number:03d}.jpg"), encoded(photo(seed, size)))
    return Path(root)


def psnr(first, second):
    error = np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))


def triangle(turn, ink=(200, 40, 40)):
    """A drawing with flat colours and crisp edges."""
    image = Image.new("RGB", (400, 400), (230, 230, 200))
    ImageDraw.Draw(image).regular_polygon((200, 200, 110), 3, turn, ink)
    return image
