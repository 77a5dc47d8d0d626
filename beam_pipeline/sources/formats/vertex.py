"""Vertex AI's import and export files: one JSON object for each image."""

from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.sample import Box
from beam_pipeline.sources.formats.base import AnnotationFormat, read_with
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.formats.parsing.json_stream import is_json, json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.rows import AnnotationRow
from beam_pipeline.sources.scan_result import ScanNote

_USE = "aiplatform.googleapis.com/ml_use"


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    for line, row in json_rows(file):
        try:
            yield _row(_members(row, "it"), file.path, line, options)
        except fields.ParseError as parse_error:
            raise parse_error.at(file.path, line) from None


def _plain(name: str) -> str:
    """Protobuf's JSON has `xMin` or `x_min`."""
    return name.replace("_", "").lower()


def _members(value: Any, what: str) -> dict[str, Any]:
    return {_plain(key): member for key, member in fields.mapping(value, what).items()}


def _row(row: dict[str, Any], path: str, line: int, options: SourceOptions) -> AnnotationRow:
    classes = fields.listed(row.get("classificationannotations"), "`classificationAnnotations`")
    if row.get("classificationannotation"):
        classes = [row["classificationannotation"], *classes]
    boxes = fields.listed(row.get("boundingboxannotations"), "`boundingBoxAnnotations`")
    resource = _members(row.get("dataitemresourcelabels") or {}, "`dataItemResourceLabels`")
    labels = (_class(_members(each, "a classification")) for each in classes)
    objects = (_instance(_members(each, "a box"), options) for each in boxes)
    return AnnotationRow(
        fields.path(row.get("imagegcsuri"), "`imageGcsUri`"),
        path,
        line,
        line,
        split=fields.split(resource.get(_plain(_USE)), "`ml_use`"),
        labels=tuple(labels) if "labels" in options.include else (),
        objects=tuple(objects) if options.wants_objects else (),
    )


def _class(annotation: dict[str, Any]) -> str:
    return fields.class_name(annotation.get("displayname"), "`displayName`")


def _instance(box: dict[str, Any], options: SourceOptions) -> Box:
    # Protobuf's JSON leaves out a zero.
    names = "xMin", "yMin", "xMax", "yMax"
    corners = tuple(fields.number(box.get(name.lower(), 0), f"`{name}`") for name in names)
    return Box(_class(box), corners, relative=options.box_units != "pixels")


def recognises(probe: InputProbe, path: str) -> bool:
    return is_json(path) and '"imagegcsuri"' in _plain(probe.head(path))


FORMAT = AnnotationFormat(read_with(read), "JSONL file with `imageGcsUri`", recognises)
