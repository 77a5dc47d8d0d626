"""Reads LabelMe's format: a JSON file for each image, which may hold the image's bytes too."""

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
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence, has_signature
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

_SIGNATURE = re.compile(r'"shapes"\s*:\s*\[')
_EMBEDDED_IMAGE = re.compile(r'"imageData"\s*:\s*"')
# LabelMe's own converters do not treat these labels as classes.
_NOT_CLASSES = {"__ignore__", "_background_"}


def _plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for the JSON files that have images, either beside them or embedded."""
    mappings = sidecars.pair(probe, evidence.groups, _image_named_in)
    for group in evidence.groups:
        key = group.folder, group.kind
        if key in mappings:
            continue
        # No image files were found for this folder, but the JSON files may hold their images.
        first_file = group.files[0].uri
        if _EMBEDDED_IMAGE.search(probe.head(first_file)):
            resolver = path_resolver.resolver_at(probe, group.folder)
            resolver = replace(resolver, example=("", first_file))
            split = probe.roles.parse_path(group.folder).split
            mappings[key] = SidecarMapping(
                folder=group.folder, is_deep=group.is_deep, resolver=resolver, split=split
            )
    if not mappings:
        raise sidecars.no_images(evidence.groups)
    plan = ReadPlan()
    plan.add_sidecars(Sidecars(mappings, functools.partial(_parse_file, probe.options)))
    return plan


def _parse_file(
    options: SourceOptions, file: Blob, content: str
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields the row and the diagnostics of one JSON file. A file without `shapes` is ignored."""
    if not _SIGNATURE.search(content):
        yield Diagnostics.ignoring(".json", file.uri)
        return
    drawing = Drawing(options)
    try:
        document = fields.as_dict(parse_json(content, file.uri), "it")
        yield _parse_document(document, file, drawing)
    except ParseError as error:
        raise error.at(file.uri, 1) from None
    yield from drawing.diagnostics()


def _parse_document(document: dict[str, Any], file: Blob, drawing: Drawing) -> AnnotationRow:
    """Returns the row for a LabelMe file, whose shapes become objects and flags become labels.

    If the file holds the image's bytes too, the row names it as `embedded`.
    """
    size = fields.declared_size([document.get("imageWidth"), document.get("imageHeight")])
    objects: list[Box] = []
    # An object that is partly hidden is drawn as several shapes with the same label and group.
    outlines_by_object: dict[tuple[str, str], list[shapes.Outline]] = {}
    for index, shape in enumerate(fields.as_list(document.get("shapes"), "`shapes`")):
        shape = fields.as_dict(shape, "a shape")
        label = fields.class_name(shape.get("label"), "`label`")
        kind = fields.text(shape.get("shape_type"), "`shape_type`") or "polygon"
        points = fields.points(shape.get("points"), "`points`")
        if label in _NOT_CLASSES:
            drawing.left_out("ignored")
            continue
        if kind == "mask" and size and points:
            left, top = map(int, fields.bounds(points)[:2])
            patch = _decode_mask(shape, drawing.options)
            objects += drawing.painted(label, patch, left, top, Size(size.width, size.height))
            continue
        outline = _outline(kind, points)
        if outline:
            group = fields.text(shape.get("group_id"), "`group_id`") or f"shape {index}"
            outlines_by_object.setdefault((label, group), []).append(outline)
        else:
            drawing.left_out(kind)
    for (label, _), outlines in outlines_by_object.items():
        objects += drawing.outlined(label, *outlines)

    # The flags that are set label the whole image.
    flags = fields.as_dict(document.get("flags") or {}, "`flags`")
    labels = [
        fields.class_name(flag, "a flag")
        for flag in flags
        if flags[flag] and flag not in _NOT_CLASSES
    ]
    return AnnotationRow(
        uri=_file_name(document.get("imagePath")),
        labels=tuple(labels) if "labels" in drawing.options.include else (),
        objects=tuple(objects),
        declared=size,
        embedded=file if document.get("imageData") else None,
    )


def _outline(kind: str, points: list[float]) -> shapes.Outline | None:
    """Returns a shape's outline, or None for a kind of shape without area, such as a line."""
    if kind == "rectangle" and len(points) >= 4:
        return shapes.rectangle(*fields.bounds(points))
    if kind == "circle" and len(points) == 4:
        # The points are the centre and one point on the circle.
        radius = math.dist(points[:2], points[2:])
        return shapes.ellipse(points[0], points[1], radius, radius)
    if kind in ("polygon", "oriented_rectangle", "rotation"):
        return points
    return None


def _decode_mask(shape: dict[str, Any], options: SourceOptions) -> np.ndarray:
    """Returns the pixels of a mask shape's embedded PNG, which are true inside the object."""
    try:
        image = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        if image.width * image.height > options.max_pixels:
            raise ValueError("it is over --max_pixels")
        return np.asarray(image.convert("L")) > 0
    except (KeyError, TypeError, ValueError, OSError, SyntaxError, Image.DecompressionBombError):
        raise ParseError("the `mask` of a shape is not a PNG in base 64") from None


def _file_name(path: Any) -> str:
    """Returns the last part of a Windows or POSIX path, or "" if the value is not text."""
    return re.split(r"[/\\]", path)[-1] if isinstance(path, str) else ""


def _image_named_in(content: str) -> str | None:
    """Returns the file name in `imagePath`, from a JSON text that may be cut off, or None."""
    match = re.search(r'"imagePath"\s*:\s*"([^"]+)"', content)
    return _file_name(match[1]) if match else None


FORMAT = AnnotationFormat(
    plan=_plan,
    looks_for="JSON file with `shapes`",
    describes_one=has_signature(_SIGNATURE, ".json"),
    is_last_resort=True,
)
