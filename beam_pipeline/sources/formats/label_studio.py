"""Label Studio's JSON: a list of tasks, with coordinates in percent."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box, image_formats
from beam_pipeline.sources import annotation_files
from beam_pipeline.sources.findings import Finding
from beam_pipeline.sources.formats import AnnotationFormat, Evidence, shapes, signed
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.parsing import fields
from beam_pipeline.sources.parsing.json_stream import json_rows
from beam_pipeline.sources.parsing.text import TextFile
from beam_pipeline.sources.path_resolver import NoImagesError
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.read_plan import ReadPlan
from beam_pipeline.sources.rows import AnnotationRow

_SIGN = re.compile(r'\A\s*\[\s*\{(?=.*?"data"\s*:\s*\{)(?=.*?"result"\s*:\s*\[)', re.DOTALL)
# Label Studio puts it before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """The images are Label Studio's own copies, or the files that were uploaded."""
    files = evidence.files
    with contextlib.suppress(NoImagesError):
        return annotation_files.plan_files(probe, files, read)
    return annotation_files.plan_files(probe, files, functools.partial(read, as_uploaded=True))


def read(
    file: TextFile, options: SourceOptions, as_uploaded: bool = False
) -> Iterator[AnnotationRow | Finding]:
    drawn = Drawing(options)
    for row in annotation_files.each_row(
        file.path, json_rows(file), functools.partial(_row, drawn)
    ):
        yield row._replace(uri=_UPLOAD_PREFIX.sub("", row.uri)) if as_uploaded else row
    yield from drawn.findings()


def _row(drawn: Drawing, task: dict[str, Any]) -> AnnotationRow:
    data, include = fields.mapping(task.get("data"), "`data`"), drawn.options.include
    images = (v for v in data.values() if isinstance(v, str) and image_formats.has_image_name(v))
    name = fields.path(data.get("image") or next(images, None), "the image in `data`")
    if name.startswith("/data/"):
        name = unquote(name.rpartition("?d=")[2])
    made = [
        fields.mapping(each, "an annotation")
        for each in fields.listed(task.get("annotations"), "`annotations`")
    ]
    made = [each for each in made if not each.get("was_cancelled")]
    # Several people may annotate one task. Their boxes together would count each object twice.
    drawn.note("earlier_annotation_left_out", len(made[:-1]))
    labels, captions, objects = [], [], []
    for result in _results(made[-1]) if made else ():
        if not (kind := fields.text(result.get("type"), "`type`")):
            raise fields.Fault("a result has no `type`")
        value = fields.mapping(result.get("value", {}), "`value`")
        if kind == "choices" and "x" not in value:
            labels += [
                fields.class_name(v, "a choice") for v in fields.listed(value.get(kind), kind)
            ]
        elif kind == "textarea" and "x" not in value:
            captions += [
                fields.text(v, "a text") for v in fields.listed(value.get("text"), "`text`")
            ]
        else:
            objects += _objects(kind, value, result, drawn)
    return AnnotationRow(
        name,
        labels=tuple(labels) if "labels" in include else (),
        objects=tuple(objects),
        captions=tuple(filter(None, captions)) if "captions" in include else (),
    )


def _results(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    """With a separate <Labels> tag a shape comes twice under one id, once with its class."""
    results = [
        fields.mapping(r, "a result") for r in fields.listed(annotation.get("result"), "`result`")
    ]
    labelled = {str(each.get("id")) for each in results if each.get("type") == "labels"}
    return [r for r in results if r.get("type") == "labels" or str(r.get("id", "")) not in labelled]


def _objects(kind: str, value: dict[str, Any], result: dict[str, Any], drawn: Drawing) -> list[Box]:
    classes = fields.listed(value.get(kind), f"`{kind}`") if kind.endswith("labels") else []
    if kind.removesuffix("labels") not in ("", "rectangle", "polygon", "ellipse"):
        return drawn.left_out(kind.removesuffix("labels"))
    if "points" in value:
        outline: shapes.Outline = fields.points(value["points"], "`points`")
    elif "radiusX" in value:
        outline = shapes.ellipse(*fields.members(value, "x", "y", "radiusX", "radiusY"))
    elif "height" in value:
        box = fields.members(value, "x", "y", "width", "height")
        outline = shapes.rectangle(*fields.corners(box, "xywh"))
    else:
        return drawn.left_out("other")
    points = np.reshape(outline, (-1, 2)) / 100
    if degrees := fields.number(value.get("rotation") or 0, "`rotation`"):
        # It turns in pixels, about its x and y.
        sides = np.array(fields.members(result, "original_width", "original_height")).clip(1)
        pivot = (sides * fields.members(value, "x", "y") / 100).tolist()
        in_pixels = shapes.turned((points * sides).ravel().tolist(), degrees, pivot)
        points = np.reshape(in_pixels, (-1, 2)) / sides
    outline = points.ravel().tolist()
    names = [fields.class_name(each, "a class") for each in classes] or ["object"]
    return [box for name in names for box in drawn.outlined(name, outline, relative=True)]


FORMAT = AnnotationFormat(
    plan, "JSON list of Label Studio's tasks", signed(_SIGN, ".json"), is_last_resort=True
)
