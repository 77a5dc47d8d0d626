"""Vertex AI's import and export files: one JSON object for each image."""

from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.convert import Config
from beam_pipeline.sample import Box
from beam_pipeline.sources import probe
from beam_pipeline.sources.findings import Notes
from beam_pipeline.sources.parsing import fields
from beam_pipeline.sources.parsing.json_stream import json_rows
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.rows import AnnotationRow

_USE = "aiplatform.googleapis.com/ml_use"


def find(found: InputProbe) -> list[str]:
    files = [path for place in found.places() for path in found.files(place, ".jsonl")]
    return list(filter(is_vertex, files[:40]))


def is_vertex(path: str) -> bool:
    return '"imagegcsuri"' in _plain(probe.head(path))


def read(path: str, config: Config) -> Iterator[AnnotationRow | Notes]:
    for line, row in json_rows(path):
        try:
            yield _fragment(_members(row, "it"), path, line, config)
        except fields.Fault as fault:
            raise fault.at(path, line) from None


def _plain(name: str) -> str:
    """Protobuf's JSON has `xMin` or `x_min`."""
    return name.replace("_", "").lower()


def _members(value: Any, what: str) -> dict[str, Any]:
    return {_plain(key): member for key, member in fields.mapping(value, what).items()}


def _fragment(row: dict[str, Any], path: str, line: int, config: Config) -> AnnotationRow:
    classes = fields.listed(row.get("classificationannotations"), "`classificationAnnotations`")
    if row.get("classificationannotation"):
        classes = [row["classificationannotation"], *classes]
    boxes = fields.listed(row.get("boundingboxannotations"), "`boundingBoxAnnotations`")
    resource = _members(row.get("dataitemresourcelabels") or {}, "`dataItemResourceLabels`")
    labels = (_class(_members(each, "a classification")) for each in classes)
    objects = (_instance(_members(each, "a box"), config) for each in boxes)
    return AnnotationRow(
        fields.path(row.get("imagegcsuri"), "`imageGcsUri`"),
        path,
        line,
        line,
        split=fields.split(resource.get(_plain(_USE)), "`ml_use`"),
        labels=tuple(labels) if "labels" in config.include else (),
        objects=tuple(objects) if config.wants_objects else (),
    )


def _class(annotation: dict[str, Any]) -> str:
    return fields.class_name(annotation.get("displayname"), "`displayName`")


def _instance(box: dict[str, Any], config: Config) -> Box:
    # Protobuf's JSON leaves out a zero.
    names = "xMin", "yMin", "xMax", "yMax"
    corners = tuple(fields.number(box.get(name.lower(), 0), f"`{name}`") for name in names)
    return Box(_class(box), corners, relative=config.box_units != "pixels")
