"""LabelMe: a JSON file beside each image."""

import base64
import functools
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, Box
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sources import pairing
from beam_pipeline.sources.findings import Diagnostics, Finding
from beam_pipeline.sources.formats import AnnotationFormat, shapes
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.parsing import fields, text
from beam_pipeline.sources.parsing.fields import Fault
from beam_pipeline.sources.parsing.json_stream import parse_json
from beam_pipeline.sources.probe import InputProbe, first_text
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.tasks import ReadPlan

_SIGN = re.compile(r'"shapes"\s*:\s*\[')
# What LabelMe's own converters take for no class.
_NO_CLASS = {"__ignore__", "_background_"}


def _parse(options: SourceOptions, file: Blob) -> Iterator[AnnotationRow | Finding]:
    content, drawn = text.decode(pairing.read_sidecar(file)), Drawing(options)
    if not _SIGN.search(content):
        yield Diagnostics(ignored=Counter([".json"]))
        return
    try:
        yield _row(fields.mapping(parse_json(content, file.uri), "it"), file.uri, drawn)
    except Fault as fault:
        raise fault.at(file.uri, 1) from None
    yield from drawn.findings()


def _row(document: dict[str, Any], path: str, drawn: Drawing) -> AnnotationRow:
    size = fields.declared_size([document.get("imageWidth"), document.get("imageHeight")])
    objects: list[Box] = []
    # The parts of an object that something hides in the middle share a group.
    parts: dict[tuple[str, str], list[shapes.Outline]] = {}
    for place, shape in enumerate(fields.listed(document.get("shapes"), "`shapes`")):
        label = fields.class_name(fields.mapping(shape, "a shape").get("label"), "`label`")
        kind = fields.text(shape.get("shape_type"), "`shape_type`") or "polygon"
        points = fields.points(shape.get("points"), "`points`")
        if label in _NO_CLASS:
            drawn.left_out("ignored")
        elif kind == "mask" and size and points:
            left, top = map(int, fields.bounds(points)[:2])
            objects += drawn.painted(
                label, _patch(shape, drawn.options), left, top, Size(*size[:2])
            )
        elif outline := _outline(kind, points):
            group = fields.text(shape.get("group_id"), "`group_id`") or f"shape {place}"
            parts.setdefault((label, group), []).append(outline)
        else:
            drawn.left_out(kind)
    for (label, _), outlines in parts.items():
        objects += drawn.outlined(label, *outlines)
    flags = fields.mapping(document.get("flags") or {}, "`flags`")
    labels = [fields.class_name(f, "a flag") for f in flags if flags[f] and f not in _NO_CLASS]
    labels = labels if "labels" in drawn.options.include else []
    # The file's own name is the image's. `imagePath` is often stale.
    return AnnotationRow(
        path[:-5], path, labels=tuple(labels), objects=tuple(objects), declared=size
    )


def _outline(kind: str, points: list[float]) -> shapes.Outline | None:
    if kind == "rectangle" and len(points) >= 4:
        return shapes.rectangle(*fields.bounds(points))
    if kind == "circle" and len(points) == 4:
        radius = math.dist(points[:2], points[2:])
        return shapes.ellipse(points[0], points[1], radius, radius)
    return points if kind in ("polygon", "oriented_rectangle", "rotation") else None


def _patch(shape: dict[str, Any], options: SourceOptions) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        if image.width * image.height > options.max_pixels:
            raise ValueError("it is over --max_pixels")
        return np.asarray(image.convert("L")) > 0
    except (KeyError, TypeError, ValueError, OSError, SyntaxError, Image.DecompressionBombError):
        raise Fault("the `mask` of a shape is not a PNG in base 64") from None


def _find(probe: InputProbe) -> list[str]:
    return [path for path in probe.sidecars(".json") if _SIGN.search(first_text(path))][:1]


def _plan(probe: InputProbe, _: list[str]) -> ReadPlan:
    return pairing.plan_beside_images(probe, ".json", functools.partial(_parse, probe.options))


FORMAT = AnnotationFormat(_find, _plan, "JSON file with `shapes` beside an image", None, True)
