"""Turns a record into a thumbnail, with its masks as a second image to lay over it."""

import base64
import io
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.image.encode import open_stored
from beam_pipeline.errors import DataError
from beam_pipeline.tools.report.shapes import MOST_OBJECTS, Shapes, colour_of, shapes_of

_MASK_ALPHA = 120
# These values of a class mask are the background and the padding, and are not painted.
_TRANSPARENT_VALUES = [0, 255]
# The browser enlarges a PNG of up to this side without smoothing.
_PIXEL_ART_SIDE = 48
# A thumbnail of up to this side is encoded losslessly if that fits.
_SPRITE_SIDE = 96
# The lossy encodings to try, from the best to the smallest: a reduction factor and a quality.
_LOSSY_SETTINGS = ((1, 80), (1, 55), (2, 70), (4, 70), (8, 50))


class Thumbnail(NamedTuple):
    """A small image for the page, with its annotations."""

    # The image as a data URI.
    uri: str
    # Whether the browser should enlarge the image without smoothing.
    is_tiny: bool
    # The painted masks as a data URI, or "" if there are none.
    mask_uri: str
    shapes: Shapes


class LegendEntry(NamedTuple):
    """One value of the class masks, with its CSS colour and its share of all pixels as text."""

    name: str
    colour: str
    share: str


def mask_legend(stats: Stats) -> list[LegendEntry]:
    """Returns a list with one entry for each value in the class masks, the commonest first."""
    splits = stats.splits.values()
    pixel_counts: Counter[str] = Counter()
    for split in splits:
        pixel_counts += Counter(split.mask_pixels)
    names = {0: "background", 255: "padding or ignored"}
    # If no image has a label, the class names belong to the masks' values.
    has_image_labels = any(any(split.class_counts.values()) for split in splits)
    if not has_image_labels:
        first_value = stats.label_offset
        # A value as high as the number of classes shows that the list leaves out the background.
        if not first_value and str(len(stats.classes)) in pixel_counts:
            first_value = 1
        names |= dict(enumerate(stats.classes, first_value))

    total = pixel_counts.total()
    entries = []
    for text, count in pixel_counts.most_common():
        value = int(text)
        name = f"{names[value]} ({value})" if value in names else f"value {value}"
        colour = "transparent" if value in _TRANSPARENT_VALUES else f"rgb{colour_of(value)}"
        share = f"{count / total:.1%}" if 1000 * count >= total else "<0.1%"
        entries.append(LegendEntry(name, colour, share))
    return entries


def draw(record: Record, stats: Stats, side: int, most_bytes: int, focus: str | None) -> Thumbnail:
    """Returns a record's thumbnail, whose longer side is at most `side` pixels.

    The image and its masks are compressed to fit in `most_bytes` together, if possible. Boxes of
    the class `focus` are drawn first. An image that does not decode raises a `DataError`.
    """
    try:
        image = _decode_small(record.image, side)
        masks = mask_layer(record, image.size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(
            f"The record {record.id} holds an image that does not decode ({error}).\n"
            "Check the data set with `shardwright verify --decode`."
        ) from None
    mask_uri = _data_uri(masks, most_bytes // 2) if masks else ""
    return Thumbnail(
        uri=_data_uri(image, most_bytes - len(mask_uri)),
        is_tiny=stats.image_format == "png" and max(image.size) <= _PIXEL_ART_SIDE,
        mask_uri=mask_uri,
        shapes=shapes_of(record, image.size, stats.keypoint_names, focus),
    )


def _decode_small(data: bytes, side: int) -> Image.Image:
    image = open_stored(data)
    image.thumbnail((side, side))
    image.load()
    return image


def _data_uri(image: Image.Image, most_bytes: int) -> str:
    """Returns the best encoding that fits in `most_bytes`, or else the smallest one.

    The limit keeps the page's size from depending on how noisy the images are.
    """
    for image_format, candidate, settings in _encodings(image):
        buffer = io.BytesIO()
        candidate.save(buffer, image_format, **settings)
        base64_length = buffer.tell() * 4 / 3
        if base64_length <= most_bytes:
            break
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _encodings(image: Image.Image) -> Iterator[tuple[str, Image.Image, Any]]:
    """Yields a format, an image and Pillow's settings for each encoding, from best to smallest."""
    has_alpha = image.mode == "RGBA"
    if has_alpha or max(image.size) <= _SPRITE_SIDE:
        yield "png", image, {}
    lossy_format = "webp" if has_alpha else "jpeg"
    for reduction, quality in _LOSSY_SETTINGS:
        yield lossy_format, image.reduce(reduction), {"quality": quality}


def mask_layer(record: Record, size: tuple[int, int]) -> Image.Image | None:
    """Paints a record's masks into a translucent RGBA image, or returns None if none shows."""

    def decode_mask(data: bytes) -> np.ndarray:
        return np.asarray(open_stored(data).resize(size, Image.Resampling.NEAREST))

    width, height = size
    layer = np.zeros((height, width, 4), np.uint8)
    for data in record.values(keys.CLASS_MASK):
        palette = np.array([(*colour_of(label), _MASK_ALPHA) for label in range(256)], np.uint8)
        palette[_TRANSPARENT_VALUES] = 0
        layer = palette[decode_mask(data)]
    encoded_masks = record.values(keys.OBJECT_MASK)[:MOST_OBJECTS]
    objects = zip(encoded_masks, record.values(keys.OBJECT_LABEL), strict=False)
    masks = [(decode_mask(data) > 0, label) for data, label in objects]
    # Large objects are painted first, so that small ones stay visible on top of them.
    for mask, label in sorted(masks, key=lambda pair: -int(pair[0].sum())):
        layer[mask] = (*colour_of(label), _MASK_ALPHA)
    if not layer.any():
        return None
    return Image.fromarray(layer)
