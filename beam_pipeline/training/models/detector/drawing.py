"""Draws detections on an image as the model saw it."""

import colorsys
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from beam_pipeline.training.models.detector.coco import Row

# Smaller images are enlarged, so that names are legible and hide little.
_MIN_SIDE = 640
# Steps of this size around the colour wheel keep the hues of any number of classes apart.
_GOLDEN_RATIO = 0.618
# Boxes with low scores raise the average precision, but would clutter an image.
MIN_SCORE_SHOWN = 0.3


def draw_detections(
    example: Row, detections: Row, classes: Sequence[str], min_score: float
) -> Image.Image:
    """Returns the example's image with a named box for each detection of at least `min_score`.

    If the example has true boxes, they are drawn thin and white.
    """
    image = Image.fromarray(example["image"])
    zoom = math.ceil(_MIN_SIDE / max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom))
    pen = ImageDraw.Draw(image)
    font = ImageFont.load_default(13)
    to_pixels = [image.height, image.width, image.height, image.width]
    if "boxes" in example:
        for box in example["boxes"][example["box_labels"] >= 0]:
            top, left, bottom, right = (box * to_pixels).tolist()
            pen.rectangle((left, top, right, bottom), outline="white")
    # The box with the highest score is drawn last, so that it lies on top.
    for index in reversed(range(detections["count"])):
        class_index = detections["classes"][index]
        score = detections["scores"][index]
        if score < min_score:
            continue
        top, left, bottom, right = detections["boxes"][index] * to_pixels
        colour = _colour(class_index)
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)

        one_line_name = " ".join(classes[class_index].split())
        text = f"{one_line_name} {score:.2f}"
        _, _, width, height = pen.textbbox((0, 0), text, font)
        x = max(0, min(left, image.width - width - 4))
        y = max(0, top - height - 2)
        pen.rectangle((x, y, x + width + 4, y + height + 2), fill=colour)
        pen.text((x + 2, y), text, "black", font)
    return image


def _colour(index: int) -> tuple[int, ...]:
    """Returns a bright (red, green, blue) for an index, with a hue far from its neighbours'."""
    channels = colorsys.hsv_to_rgb((0.15 + index * _GOLDEN_RATIO) % 1, 0.7, 1)
    return tuple(round(255 * channel) for channel in channels)
