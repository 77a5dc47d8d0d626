"""A record as a small picture, with its masks as a second one to lay over it."""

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
# Background and padding.
_CLEAR = [0, 255]
# Up to the first side an image is enlarged without smoothing, and up to the second kept exact.
_PIXEL_ART_SIDE, _SPRITE_SIDE = 48, 96


class Thumbnail(NamedTuple):
    uri: str
    is_tiny: bool
    mask_uri: str
    shapes: Shapes


class LegendEntry(NamedTuple):
    name: str
    colour: str
    share: str


def mask_legend(stats: Stats) -> list[LegendEntry]:
    """The values of the class masks, the commonest first."""
    splits = stats.splits.values()
    pixels = sum((Counter(split.mask_pixels) for split in splits), Counter[str]())
    names = {0: "background", 255: "padding or ignored"}
    if not any(any(split.class_counts.values()) for split in splits):
        # A list of classes may leave out the background.
        first = stats.label_offset or int(str(len(stats.classes)) in pixels)
        names |= dict(enumerate(stats.classes, first))
    return [
        LegendEntry(
            f"{names[value]} ({value})" if value in names else f"value {value}",
            "transparent" if value in _CLEAR else f"rgb{colour_of(value)}",
            f"{count / pixels.total():.1%}" if 1000 * count >= pixels.total() else "<0.1%",
        )
        for value, count in ((int(value), count) for value, count in pixels.most_common())
    ]


def draw(record: Record, stats: Stats, side: int, most_bytes: int, focus: str | None) -> Thumbnail:
    try:
        image = _thumbnail(record.image, side)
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


def _thumbnail(data: bytes, side: int) -> Image.Image:
    image = open_stored(data)
    image.thumbnail((side, side))
    image.load()
    return image


def _data_uri(image: Image.Image, most_bytes: int) -> str:
    """As good as fits, because the page's size must not depend on how noisy the images are."""
    for kind, smaller, settings in _encodings(image):
        buffer = io.BytesIO()
        smaller.save(buffer, kind, **settings)
        if buffer.tell() * 4 / 3 <= most_bytes:
            break
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _encodings(image: Image.Image) -> Iterator[tuple[str, Image.Image, Any]]:
    has_alpha = image.mode == "RGBA"
    if has_alpha or max(image.size) <= _SPRITE_SIDE:
        yield "png", image, {}
    for shrink, quality in ((1, 80), (1, 55), (2, 70), (4, 70), (8, 50)):
        yield "webp" if has_alpha else "jpeg", image.reduce(shrink), {"quality": quality}


def mask_layer(record: Record, size: tuple[int, int]) -> Image.Image | None:
    def shrunk(data: bytes) -> np.ndarray:
        return np.asarray(open_stored(data).resize(size, Image.Resampling.NEAREST))

    layer = np.zeros((size[1], size[0], 4), np.uint8)
    for data in record.values(keys.CLASS_MASK):
        palette = np.array([(*colour_of(label), _MASK_ALPHA) for label in range(256)], np.uint8)
        palette[_CLEAR] = 0
        layer = palette[shrunk(data)]
    pairs = zip(record.values(keys.OBJECT_MASK), record.values(keys.OBJECT_LABEL), strict=False)
    masks = [(shrunk(data) > 0, label) for data, label in list(pairs)[:MOST_OBJECTS]]
    # Small objects lie on large ones.
    for mask, label in sorted(masks, key=lambda pair: -int(pair[0].sum())):
        layer[mask] = (*colour_of(label), _MASK_ALPHA)
    return Image.fromarray(layer) if layer.any() else None
