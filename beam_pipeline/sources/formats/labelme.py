"""LabelMe: a JSON file for each image, which may hold the image too."""

import base64
import functools
import io
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Blob, Box
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence, signed
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import parse_json
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.layout import path_resolver, sidecars
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.sidecars import SidecarMapping, Sidecars
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import Diagnostics, ScanNote

_SIGN = re.compile(r'"shapes"\s*:\s*\[')
_EMBEDS = re.compile(r'"imageData"\s*:\s*"')
# What LabelMe's own converters take for no class.
_NO_CLASS = {"__ignore__", "_background_"}


def _parse(options: SourceOptions, file: Blob, content: str) -> Iterator[AnnotationRow | ScanNote]:
    drawn = Drawing(options)
    if not _SIGN.search(content):
        yield Diagnostics.ignoring(".json", file.uri)
        return
    try:
        yield _row(fields.mapping(parse_json(content, file.uri), "it"), file, drawn)
    except ParseError as parse_error:
        raise parse_error.at(file.uri, 1) from None
    yield from drawn.scan_result()


def _row(document: dict[str, Any], file: Blob, drawn: Drawing) -> AnnotationRow:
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
    return AnnotationRow(
        _file_name(document.get("imagePath")),
        labels=tuple(labels),
        objects=tuple(objects),
        declared=size,
        embedded=file if document.get("imageData") else None,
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
        raise ParseError("the `mask` of a shape is not a PNG in base 64") from None


def _file_name(path: Any) -> str:
    return re.split(r"[/\\]", path)[-1] if isinstance(path, str) else ""


def _image_in(content: str) -> str | None:
    found = re.search(r'"imagePath"\s*:\s*"([^"]+)"', content)
    return _file_name(found[1]) if found else None


def _plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    mappings, made = sidecars.pair(probe, evidence.groups, _image_in), ReadPlan()
    for group in evidence.groups:
        key, split = (group.folder, group.kind), probe.roles.place(group.folder).split
        if key not in mappings and _EMBEDS.search(probe.head(first := group.files[0].uri)):
            resolver = replace(path_resolver.resolver_at(probe, group.folder), example=("", first))
            mappings[key] = SidecarMapping(group.folder, group.is_deep, resolver, split)
    if not mappings:
        raise sidecars.no_images(evidence.groups)
    made.add_sidecars(Sidecars(mappings, functools.partial(_parse, probe.options)))
    return made


FORMAT = AnnotationFormat(
    _plan, "JSON file with `shapes`", describes_one=signed(_SIGN, ".json"), is_last_resort=True
)
