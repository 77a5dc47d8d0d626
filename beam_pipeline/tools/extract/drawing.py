"""Paints a record's annotations onto its image, in the same colours as the report."""

import io

from PIL import ImageDraw

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.image.encode import open_stored
from beam_pipeline.tools.report.shapes import colour_of
from beam_pipeline.tools.report.thumbnails import mask_layer

# The image's longer side, divided by these numbers, gives the line width and the font size.
_SIDE_PER_LINE_WIDTH = 250
_SIDE_PER_FONT_SIZE = 45
_SMALLEST_FONT_SIZE = 9
_WHITE = (255, 255, 255)
_JPEG_QUALITY = 95


def paint_annotations(record: Record, stats: Stats) -> bytes:
    """Returns a record's image, in its stored format, with the annotations painted on.

    These are the masks, the boxes with their class names, and the keypoints. The image's labels, or
    else its first caption, go in the bottom left corner.
    """
    image = open_stored(record.image).convert("RGBA")
    masks = mask_layer(record, image.size)
    if masks:
        image.alpha_composite(masks)
    draw = ImageDraw.Draw(image)
    width, height = image.size
    longer_side = max(width, height)
    line_width = max(1, round(longer_side / _SIDE_PER_LINE_WIDTH))
    font_size = max(_SMALLEST_FONT_SIZE, round(longer_side / _SIDE_PER_FONT_SIZE))

    def draw_tag(text: str, x: float, bottom: float, colour: tuple[int, ...]) -> None:
        """Draws one line of text on a coloured bar, which is moved to stay inside the image."""
        text = " ".join(text.split())
        length = draw.textlength(text, font_size=font_size)
        left = max(0, min(x, width - length - 2))
        top = max(0, bottom - font_size - 2)
        draw.rectangle((left, top, left + length + 2, top + font_size + 2), colour)
        draw.text((left + 1, top), text, "black", font_size=font_size)

    corners = zip(*map(record.values, keys.BOX_CORNERS), strict=True)
    boxes = [
        (left * width, top * height, right * width, bottom * height)
        for left, top, right, bottom in corners
    ]
    colours = list(map(colour_of, record.values(keys.OBJECT_LABEL)))
    for box, colour in zip(boxes, colours, strict=True):
        draw.rectangle(box, outline=colour, width=line_width)
    # The names come after all the boxes, so that no outline crosses a name.
    for box, colour, name in zip(boxes, colours, record.texts(keys.OBJECT_TEXT), strict=True):
        draw_tag(name, box[0], box[1], colour)
    for x, y, visibility in zip(*map(record.values, keys.KEYPOINTS), strict=True):
        if visibility:
            draw.circle((x * width, y * height), line_width + 1, "white", "black")
    title = ", ".join(record.labels(stats))
    if not title:
        captions = record.texts(keys.CAPTION)
        title = captions[0] if captions else ""
    if title:
        draw_tag(title, 0, height, _WHITE)

    if stats.image_format != "png":
        image = image.convert("RGB")
    buffer = io.BytesIO()
    image.save(buffer, stats.image_format, quality=_JPEG_QUALITY)
    return buffer.getvalue()
