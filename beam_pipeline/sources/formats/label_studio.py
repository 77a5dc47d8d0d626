"""Label Studio's JSON: a list of tasks, with coordinates in percent."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box, image_formats
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence, signed
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.json_stream import json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.shapes import Drawing
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.path_resolver import NoImagesError
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import TASK_NOT_ANNOTATED, ScanNote

_SIGN = re.compile(r'\A\s*\[\s*\{(?=.*?"data"\s*:\s*\{)(?=.*?"result"\s*:\s*\[)', re.DOTALL)
# Label Studio puts it before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")
# A result whose value has one of these is about a region, and not about the whole image.
_GEOMETRY = {"x", "points", "rle", "vertices"}
# These answer a question about the image or a region, and draw nothing.
_ANSWERS = {"choices", "textarea", "rating", "number", "datetime", "relation"}


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """The images are Label Studio's own copies, or the files that were uploaded."""
    files = evidence.files
    with contextlib.suppress(NoImagesError):
        return annotation_files.plan_files(probe, files, read)
    return annotation_files.plan_files(probe, files, functools.partial(read, as_uploaded=True))


def read(
    file: TextFile, options: SourceOptions, as_uploaded: bool = False
) -> Iterator[AnnotationRow | ScanNote]:
    drawn = Drawing(options)
    for row in annotation_files.each_row(
        file.path, json_rows(file), functools.partial(_row, drawn)
    ):
        yield row._replace(uri=_UPLOAD_PREFIX.sub("", row.uri)) if as_uploaded else row
    yield from drawn.scan_result()


def _row(drawn: Drawing, task: dict[str, Any]) -> AnnotationRow:
    data, include = fields.mapping(task.get("data"), "`data`"), drawn.options.include
    images = (v for v in data.values() if isinstance(v, str) and image_formats.has_image_name(v))
    name = fields.path(data.get("image") or next(images, None), "the image in `data`")
    if name.startswith("/data/"):
        name = unquote(name.rpartition("?d=")[2])
    annotation = _chosen_annotation(task, drawn)
    if annotation is None:
        return AnnotationRow(name, optional=True, left_out=TASK_NOT_ANNOTATED)
    results = [_Result.of(each) for each in fields.listed(annotation.get("result"), "`result`")]
    regions = {each.id for each in results if each.kind not in _ANSWERS} - {None}
    # With a separate <Labels> tag a shape comes twice under one id, once with its class.
    labelled = {each.id for each in results if each.kind == "labels"} - {None}
    labels, captions, objects = [], [], []
    for result in results:
        kind, value = result.kind, result.value
        if kind not in _ANSWERS:
            if kind == "labels" or result.id not in labelled:
                objects += _objects(kind, value, result.whole, drawn)
        elif result.id in regions or not _GEOMETRY.isdisjoint(value):
            drawn.note("answer_about_region_left_out")
        elif kind == "choices":
            choices = fields.listed(value.get(kind), kind)
            labels += [fields.class_name(each, "a choice") for each in choices]
        elif kind == "textarea":
            texts = fields.listed(value.get("text"), "`text`")
            captions += [fields.text(each, "a text") for each in texts]
        else:
            drawn.note(f"{kind}_left_out")
    return AnnotationRow(
        name,
        labels=tuple(labels) if "labels" in include else (),
        objects=tuple(objects),
        captions=tuple(filter(None, captions)) if "captions" in include else (),
    )


def _chosen_annotation(task: dict[str, Any], drawn: Drawing) -> dict[str, Any] | None:
    """Returns the ground truth, else the last annotation, or None if nobody finished the task.

    Several people may annotate one task. Their boxes together would count each object twice.
    """
    listed = fields.listed(task.get("annotations"), "`annotations`")
    annotations = [fields.mapping(each, "an annotation") for each in listed]
    finished = [each for each in annotations if not each.get("was_cancelled")]
    if not finished:
        return None
    drawn.note("earlier_annotation_left_out", len(finished) - 1)
    ground_truths = [each for each in finished if each.get("ground_truth")]
    return (ground_truths or finished)[-1]


class _Result(NamedTuple):
    """One shape or answer of an annotation. Those of one region share an id."""

    id: str | None
    kind: str
    value: dict[str, Any]
    whole: dict[str, Any]

    @classmethod
    def of(cls, item: Any) -> Self:
        whole = fields.mapping(item, "a result")
        kind = fields.text(whole.get("type"), "`type`")
        if not kind:
            raise fields.ParseError("a result has no `type`")
        return cls(
            id=str(whole["id"]) if whole.get("id") is not None else None,
            kind=kind,
            value=fields.mapping(whole.get("value", {}), "`value`"),
            whole=whole,
        )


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
