"""Draws a small labelled image set, with the faults that real ones have."""

import argparse
import colorsys
import io
import random
from pathlib import Path

from PIL import Image, ImageDraw

# The number of corners, and of images.
CLASSES = {"circle": (60, 50), "square": (4, 40), "triangle": (3, 30)}


def colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value))


def draw(corners: int, rng: random.Random) -> bytes:
    width, height, hue = rng.randint(300, 640), rng.randint(300, 480), rng.random()
    ends = (Image.new("RGB", (width, height), colour(hue + shift, 0.3, 0.95)) for shift in (0, 0.2))
    image = Image.composite(*ends, Image.linear_gradient("L").resize((width, height)))
    centre = width / 2 + rng.randint(-30, 30), height / 2 + rng.randint(-30, 30)
    ImageDraw.Draw(image).regular_polygon(
        (centre, rng.randint(60, 115)), corners, rng.randrange(90), colour(hue + 0.55, 0.75, 0.75)
    )
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def first_images() -> dict[str, bytes]:
    rng = random.Random(0)
    files = {
        f"{name}/{number:03d}.jpg": draw(corners, rng)
        for name, (corners, count) in CLASSES.items()
        for number in range(count)
    }
    files["circle/cut_short.jpg"] = files["circle/000.jpg"][:2000]
    files["square/copy_of_a_triangle.jpg"] = files["triangle/000.jpg"]
    return files


def more_images() -> dict[str, bytes]:
    rng = random.Random(1)
    return {
        f"{name}/new_{number}.jpg": draw(corners, rng)
        for name, (corners, _) in CLASSES.items()
        for number in range(5)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--more", action="store_true", help="Draw 15 other images, with no faults.")
    options = parser.parse_args()
    files = more_images() if options.more else first_images()
    for name, data in files.items():
        path = options.folder / name
        # Files that are there stay untouched, so that a second conversion is up to date.
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    print(f"Drew {len(files)} images in {options.folder}.")
    if not options.more:
        print("On purpose, one of them is broken and one is in the wrong folder.")


if __name__ == "__main__":
    main()
