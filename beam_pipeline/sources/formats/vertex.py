"""Reads Vertex AI's JSONL import and export files, which have one JSON object for each image."""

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

# The resource label that gives an image's split.
_SPLIT_LABEL = "aiplatform.googleapis.com/ml_use"
_CORNER_KEYS = ("xMin", "yMin", "xMax", "yMax")


def read(file: TextFile, options: SourceOptions) -> Iterator[AnnotationRow | ScanNote]:
    """Yields one row for each image in a Vertex AI file."""
    for line, item in json_rows(file):
        try:
            yield _parse_image(_with_normalized_keys(item, "it"), file.path, line, options)
        except fields.ParseError as error:
            raise error.at(file.path, line) from None


def _normalize(name: str) -> str:
    """Returns a key in lower case and without underscores.

    Protobuf's JSON may have either `xMin` or `x_min`.
    """
    return name.replace("_", "").lower()


def _with_normalized_keys(value: Any, what: str) -> dict[str, Any]:
    return {_normalize(key): member for key, member in fields.as_dict(value, what).items()}


def _parse_image(
    item: dict[str, Any], path: str, line: int, options: SourceOptions
) -> AnnotationRow:
    """Returns the row for one line, with the split and the labels and boxes that are wanted.

    The keys of `item` must already be normalized.
    """
    classes = fields.as_list(item.get("classificationannotations"), "`classificationAnnotations`")
    if item.get("classificationannotation"):
        classes = [item["classificationannotation"], *classes]
    boxes = fields.as_list(item.get("boundingboxannotations"), "`boundingBoxAnnotations`")
    resource_labels = _with_normalized_keys(
        item.get("dataitemresourcelabels") or {}, "`dataItemResourceLabels`"
    )
    uri = fields.path(item.get("imagegcsuri"), "`imageGcsUri`")
    split = fields.split(resource_labels.get(_normalize(_SPLIT_LABEL)), "`ml_use`")

    labels = []
    if "labels" in options.include:
        labels = [_class_of(_with_normalized_keys(entry, "a classification")) for entry in classes]
    objects = []
    if options.wants_objects:
        objects = [_parse_box(_with_normalized_keys(box, "a box"), options) for box in boxes]
    return AnnotationRow(
        uri=uri,
        origin=path,
        line=line,
        row=line,
        split=split,
        labels=tuple(labels),
        objects=tuple(objects),
    )


def _class_of(annotation: dict[str, Any]) -> str:
    return fields.class_name(annotation.get("displayname"), "`displayName`")


def _parse_box(box: dict[str, Any], options: SourceOptions) -> Box:
    # Protobuf's JSON leaves out a value that is zero.
    corners = tuple(fields.number(box.get(key.lower(), 0), f"`{key}`") for key in _CORNER_KEYS)
    return Box(_class_of(box), corners, relative=options.box_units != "pixels")


def is_vertex_file(probe: InputProbe, path: str) -> bool:
    """Returns whether a file is JSON or JSONL, and has the key `imageGcsUri` near its start."""
    return is_json(path) and '"imagegcsuri"' in _normalize(probe.head(path))


FORMAT = AnnotationFormat(
    plan=read_with(read),
    looks_for="JSONL file with `imageGcsUri`",
    describes_many=is_vertex_file,
)
