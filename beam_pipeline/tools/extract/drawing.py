"""A picture with its annotations painted on, in the report's colours."""

import io

from PIL import ImageDraw

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.image.encode import open_stored
from beam_pipeline.tools.report.shapes import colour_of
from beam_pipeline.tools.report.thumbnails import mask_layer


def painted(record: Record, stats: Stats) -> bytes:
    image = open_stored(record.image).convert("RGBA")
    if layer := mask_layer(record, image.size):
        image.alpha_composite(layer)
    draw, (width, height) = ImageDraw.Draw(image), image.size
    line, letters = max(1, round(max(image.size) / 250)), max(9, round(max(image.size) / 45))

    def tag(text: str, x: float, y: float, colour: tuple[int, ...]) -> None:
        length = draw.textlength(text := " ".join(text.split()), font_size=letters)
        x, y = max(0, min(x, width - length - 2)), max(0, y - letters - 2)
        draw.rectangle((x, y, x + length + 2, y + letters + 2), colour)
        draw.text((x + 1, y), text, "black", font_size=letters)

    corners = zip(*map(record.values, keys.BOX_CORNERS), strict=True)
    boxes = [(a * width, b * height, c * width, d * height) for a, b, c, d in corners]
    colours = list(map(colour_of, record.values(keys.OBJECT_LABEL)))
    for box, colour in zip(boxes, colours, strict=True):
        draw.rectangle(box, outline=colour, width=line)
    for box, colour, name in zip(boxes, colours, record.texts(keys.OBJECT_TEXT), strict=True):
        tag(name, box[0], box[1], colour)
    for x, y, visibility in zip(*map(record.values, keys.KEYPOINTS), strict=True):
        if visibility:
            draw.circle((x * width, y * height), line + 1, "white", "black")
    if words := ", ".join(record.labels(stats)) or "".join(record.texts(keys.CAPTION)[:1]):
        tag(words, 0, height, (255, 255, 255))
    buffer, is_png = io.BytesIO(), stats.image_format == "png"
    (image if is_png else image.convert("RGB")).save(buffer, stats.image_format, quality=95)
    return buffer.getvalue()
