"""Reads Label Studio's JSON export: a list of tasks, one for each image.

A task has annotations by one or more people, and an annotation has a list of results. Each result
is a shape or the answer to a question. Coordinates are in percent of the image's size.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box, image_formats
from beam_pipeline.sources.formats import shapes
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence, has_signature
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

_SIGNATURE = re.compile(r'\A\s*\[\s*\{(?=.*?"data"\s*:\s*\{)(?=.*?"result"\s*:\s*\[)', re.DOTALL)
# Matches the random prefix that Label Studio puts before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")
# A result whose value has one of these keys is about a region, and not about the whole image.
_GEOMETRY_KEYS = {"x", "points", "rle", "vertices"}
# Results of these types answer a question about the image or a region, and draw nothing.
_ANSWER_KINDS = {"choices", "textarea", "rating", "number", "datetime", "relation"}


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for the export, whose images may have either of two kinds of name.

    The names of Label Studio's own copies are tried first, then those of the uploaded originals.
    """
    with contextlib.suppress(NoImagesError):
        return annotation_files.plan_files(probe, evidence.files, read)
    read_originals = functools.partial(read, use_original_names=True)
    return annotation_files.plan_files(probe, evidence.files, read_originals)


def read(
    file: TextFile, options: SourceOptions, use_original_names: bool = False
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields one row for each task, then diagnostics.

    With `use_original_names`, the prefix that Label Studio gave to each uploaded file is removed.
    """
    drawing = Drawing(options)
    parse_task = functools.partial(_parse_task, drawing)
    for row in annotation_files.parse_rows(file.path, json_rows(file), parse_task):
        if use_original_names:
            row = row._replace(uri=_UPLOAD_PREFIX.sub("", row.uri))
        yield row
    yield from drawing.diagnostics()


class _Result(NamedTuple):
    """One shape or answer of an annotation. The results about one region share an id."""

    id: str | None
    # The result's `type`, such as "rectanglelabels" or "choices".
    kind: str
    value: dict[str, Any]
    # The whole JSON object, which also has the image's size.
    raw: dict[str, Any]


def _parse_result(item: Any) -> _Result:
    """Returns one item of an annotation's `result`, and raises ParseError if it is malformed."""
    raw = fields.as_dict(item, "a result")
    kind = fields.text(raw.get("type"), "`type`")
    if not kind:
        raise fields.ParseError("a result has no `type`")
    return _Result(
        id=str(raw["id"]) if raw.get("id") is not None else None,
        kind=kind,
        value=fields.as_dict(raw.get("value", {}), "`value`"),
        raw=raw,
    )


def _parse_task(drawing: Drawing, task: dict[str, Any]) -> AnnotationRow:
    """Returns the row for a task's image, with the labels, objects and captions that are wanted.

    A task without a usable annotation gets a row that is marked as left out. Answers about a
    region, and answers other than choices and text, are only counted.
    """
    image_path = _image_path(task)
    annotation = _choose_annotation(task, drawing)
    if annotation is None:
        return AnnotationRow(image_path, optional=True, left_out=TASK_NOT_ANNOTATED)

    results = [_parse_result(item) for item in fields.as_list(annotation.get("result"), "`result`")]
    region_ids = {result.id for result in results if result.kind not in _ANSWER_KINDS} - {None}
    # With a separate <Labels> tag, a shape comes twice under one id. Only one copy has the class.
    labelled_ids = {result.id for result in results if result.kind == "labels"} - {None}

    labels = []
    captions = []
    objects = []
    for result in results:
        if result.kind not in _ANSWER_KINDS:
            if result.kind == "labels" or result.id not in labelled_ids:
                objects += _parse_shape(result, drawing)
        elif result.id in region_ids or not _GEOMETRY_KEYS.isdisjoint(result.value):
            drawing.count_repair("answer_about_region_left_out")
        elif result.kind == "choices":
            choices = fields.as_list(result.value.get("choices"), "choices")
            labels += [fields.class_name(choice, "a choice") for choice in choices]
        elif result.kind == "textarea":
            texts = fields.as_list(result.value.get("text"), "`text`")
            captions += [fields.text(text, "a text") for text in texts]
        else:
            drawing.count_repair(f"{result.kind}_left_out")

    include = drawing.options.include
    return AnnotationRow(
        uri=image_path,
        labels=tuple(labels) if "labels" in include else (),
        objects=tuple(objects),
        captions=tuple(filter(None, captions)) if "captions" in include else (),
    )


def _image_path(task: dict[str, Any]) -> str:
    """Returns `image` from the task's data, or else the first value with an image's extension."""
    data = fields.as_dict(task.get("data"), "`data`")
    image_names = (
        value
        for value in data.values()
        if isinstance(value, str) and image_formats.has_image_name(value)
    )
    path = fields.path(data.get("image") or next(image_names, None), "the image in `data`")
    if path.startswith("/data/"):
        # This is a URL on Label Studio's server, such as `/data/local-files/?d=pets/cat.jpg`.
        return unquote(path.rpartition("?d=")[2])
    return path


def _choose_annotation(task: dict[str, Any], drawing: Drawing) -> dict[str, Any] | None:
    """Returns the ground truth, or else the last annotation, or None if nobody finished the task.

    Several people may annotate one task. Their boxes together would count each object twice.
    """
    items = fields.as_list(task.get("annotations"), "`annotations`")
    annotations = [fields.as_dict(item, "an annotation") for item in items]
    finished = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not finished:
        return None
    drawing.count_repair("earlier_annotation_left_out", len(finished) - 1)
    ground_truths = [annotation for annotation in finished if annotation.get("ground_truth")]
    return (ground_truths or finished)[-1]


def _parse_shape(result: _Result, drawing: Drawing) -> list[Box]:
    """Returns one box for each of a shape's classes. A shape without a class is an "object"."""
    kind = result.kind
    value = result.value
    classes = fields.as_list(value.get(kind), f"`{kind}`") if kind.endswith("labels") else []
    shape_kind = kind.removesuffix("labels")
    if shape_kind not in ("", "rectangle", "polygon", "ellipse"):
        return drawing.left_out(shape_kind)

    outline: shapes.Outline
    if "points" in value:
        outline = fields.points(value["points"], "`points`")
    elif "radiusX" in value:
        outline = shapes.ellipse(*fields.named_numbers(value, "x", "y", "radiusX", "radiusY"))
    elif "height" in value:
        box = fields.named_numbers(value, "x", "y", "width", "height")
        outline = shapes.rectangle(*fields.corners(box, "xywh"))
    else:
        return drawing.left_out("other")

    points = np.reshape(outline, (-1, 2)) / 100
    degrees = fields.number(value.get("rotation") or 0, "`rotation`")
    if degrees:
        # The shape rotates about its x and y. That must be done in pixels, or it would be skewed.
        sides = np.array(
            fields.named_numbers(result.raw, "original_width", "original_height")
        ).clip(1)
        pivot = (sides * fields.named_numbers(value, "x", "y") / 100).tolist()
        in_pixels = shapes.rotated((points * sides).ravel().tolist(), degrees, pivot)
        points = np.reshape(in_pixels, (-1, 2)) / sides
    outline = points.ravel().tolist()

    labels = [fields.class_name(name, "a class") for name in classes] or ["object"]
    boxes = []
    for label in labels:
        boxes += drawing.outlined(label, outline, relative=True)
    return boxes


FORMAT = AnnotationFormat(
    plan=plan,
    looks_for="JSON list of Label Studio's tasks",
    describes_many=has_signature(_SIGNATURE, ".json"),
    is_last_resort=True,
)
