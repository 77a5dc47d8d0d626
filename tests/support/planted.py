"""A set of drawn photos with one fault of each kind."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from tests.support.annotated import lay_out
from tests.support.images import encoded, photo

# Each suspect's id and issue, and its twin.
PLANTED = {
    ("train/cats/leak.jpg", "leak"): "valid/cats/0.jpg",
    ("train/cats/copy.jpg", "duplicate"): "train/cats/1.jpg",
    ("train/dogs/small.png", "near_duplicate"): "train/cats/2.jpg",
    ("train/dogs/small.png", "wrong_label"): "train/cats/2.jpg",
    ("train/dogs/blank.jpg", "blank"): "",
    ("train/dogs/blurry.jpg", "blurry"): "",
    ("train/dogs/dark.jpg", "dark"): "",
    ("train/dogs/bright.jpg", "bright"): "",
    ("train/dogs/tiny.jpg", "tiny"): "",
    ("train/dogs/long.jpg", "odd_shape"): "",
}


def scene(seed, size=(256, 192)):
    """A photo with sharp edges."""
    image, rng = photo(seed, size), np.random.default_rng(seed)
    for _ in range(30):
        corner = rng.integers(0, size)
        box = [*corner, *(corner + rng.integers(4, 60, 2))]
        ImageDraw.Draw(image).ellipse(box, tuple(rng.integers(0, 256, 3)))
    return image


def draw_planted(root):
    plain = ["valid/cats", *["train/cats"] * 3, *["train/dogs"] * 3, "valid/dogs"]
    files = {f"{folder}/{n}.jpg": encoded(scene(n)) for n, folder in enumerate(plain)}
    junk = {
        "blank": Image.new("RGB", (256, 192), "teal"),
        "blurry": scene(20).filter(ImageFilter.GaussianBlur(6)),
        "dark": scene(21).point(lambda level: level // 7),
        "bright": scene(22).point(lambda level: 220 + level // 8),
        "tiny": scene(23).resize((40, 30)),
        "long": scene(24, (800, 150)),
    }
    files |= {f"train/dogs/{name}.jpg": encoded(image) for name, image in junk.items()}
    files["train/cats/leak.jpg"] = encoded(scene(0), quality=40)
    files["train/cats/copy.jpg"] = files["train/cats/1.jpg"]
    files["train/dogs/small.png"] = encoded(scene(2).resize((160, 120)), "PNG")
    return lay_out(root, files)
