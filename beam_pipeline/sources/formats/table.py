"""Tables with a row for each image or each box: CSV, TSV and JSONL."""

import functools
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TEST, TRAIN
from beam_pipeline.sources.containers import split_files
from beam_pipeline.sources.containers.archives.webdataset_members import without_member_flags
from beam_pipeline.sources.findings import Diagnostics, Finding, SourceMetadata
from beam_pipeline.sources.formats import automl, table_columns, vertex
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import delimited
from beam_pipeline.sources.formats.parsing.delimited import NotATableError
from beam_pipeline.sources.formats.parsing.fields import Fault
from beam_pipeline.sources.formats.parsing.json_stream import is_json, is_list, json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.formats.table_columns import Columns
from beam_pipeline.sources.formats.table_rows import RowParser
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.layout.columns.labels import MeasurementCheck
from beam_pipeline.sources.layout.path_resolver import NoImagesError, find_resolver
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, extension

_EXTENSIONS = (".csv", ".tsv", ".jsonl", ".ndjson")
_COLUMN_FLAGS = (
    "image_column",
    "label_column",
    "caption_column",
    "split_column",
    "box_columns",
    "keep_columns",
    "group_by",
)
_ROWS_TO_LOOK_AT = 2000
_MOST_COLUMNS = 30_000


def _is_table(probe: InputProbe, path: str) -> bool:
    """Whether it is about images. A faulty one counts, so that reading it tells the fault."""
    name, options = posixpath.basename(path).lower(), probe.options
    # Kaggle's sample answers look like labels for the test images.
    if not (name.endswith(_EXTENSIONS) or name == "captions.txt") or "submission" in name:
        return False
    if vertex.recognises(probe, path):
        return False
    try:
        names = _first_names(probe.start_of(path), options)
    except NotATableError:
        return False
    except DataError:
        return any(map(delimited.names_image, re.split(r'["\s,;|]', probe.head(path))))
    is_meant = options.input_format == "table" or options.image_root or column_flags(options)
    if is_meant or not names or any(map(delimited.names_image, names)):
        return bool(names)
    # Any table has ids. These count if they lead to images.
    rows = [AnnotationRow(name, path) for name in names]
    try:
        find_resolver(probe.inside_only(), rows, annotation_files.split_of_file(probe, path))
    except DataError as error:
        return not isinstance(error, NoImagesError)
    return True


def _first_names(file: TextFile, options: SourceOptions) -> list[str]:
    """The images of the first rows, whatever the other columns mean."""
    dialect = _dialect(file, options)
    if dialect and not dialect.header:
        return [
            cell
            for _, cells in itertools.islice(delimited.rows(file, dialect), 20)
            for cell in cells
        ]
    head = _head(file, dialect)
    column = table_columns.Guess(file.path, head, options).image()
    return [str(row[column]) for row in head if row.get(column) not in (None, "")]


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    files = evidence.files
    splits = {path: annotation_files.split_of_file(probe, path) for path in files}
    owners = {splits[path] or paths.parent(path) for path in files}
    if files[1:] and (len(owners) < len(files) or probe.root in owners):
        raise DataError(
            f"{', '.join(files)} are tables of images, but not one for each split.\n"
            "Give the one to read as --input."
        )
    _check_split_names(probe, splits)
    of_split = {split: path for path, split in splits.items()}
    models = {}
    if TRAIN in of_split and TEST in of_split:
        models[of_split[TEST]] = probe.text(of_split[TRAIN])
    return annotation_files.plan_files(probe, files, functools.partial(_read, models))


def _check_split_names(probe: InputProbe, splits: dict[str, str | None]) -> None:
    """Stops at a table that is named for an unknown split, unless its rows name their splits."""
    if split_files.STOP_NAME in probe.options.accept:
        return
    files = [
        split_files.SplitFile(p, split, probe.roles.relative(p)) for p, split in splits.items()
    ]
    for file in filter(split_files.SplitFileCheck(files).is_doubtful, files):
        rows = itertools.islice(_read({}, probe.text(file.path), probe.options), _ROWS_TO_LOOK_AT)
        if not any(isinstance(row, AnnotationRow) and row.split for row in rows):
            raise split_files.unknown_split(file)


def _read(
    models: dict[str, TextFile], file: TextFile, options: SourceOptions
) -> Iterator[AnnotationRow | Finding]:
    path, dialect = file.path, _dialect(file, options)
    if dialect and not dialect.header:
        check_no_column_flags(options, f"{path} has no header")
        yield from _checked(automl.read(file, dialect, options), path, None, options)
        return
    model = _columns(models[path], options) if path in models else None
    if not (columns := _columns(file, options, model)):
        return
    decimal_comma = bool(dialect and dialect.decimal_comma)
    parser = RowParser(path, columns, options, decimal_comma, given_class_names(options))
    yield from _checked(_parsed(parser, file, dialect), path, columns.label, options)
    yield SourceMetadata.declaring(parser.declared_classes())
    if columns.unread:
        names = ", ".join(columns.unread[:8])
        yield Diagnostics(warnings={f"{path}: the masks in {names} were not read."})


def _parsed(
    parser: RowParser, file: TextFile, dialect: delimited.Dialect | None
) -> Iterator[AnnotationRow]:
    for line, row in _records(file, dialect):
        try:
            yield parser.parse(row, line)
        except Fault as fault:
            raise fault.at(file.path, line) from None


def _checked(
    items: Iterator[AnnotationRow | Finding], path: str, column: str | None, options: SourceOptions
) -> Iterator[AnnotationRow | Finding]:
    """Passes the items on, and stops if their labels are measurements."""
    check = MeasurementCheck(path, column, options)
    for item in items:
        if isinstance(item, AnnotationRow):
            check.add(item.labels)
        yield item
    check.finish()


def _head(file: TextFile, dialect: delimited.Dialect | None) -> list[dict[str, Any]]:
    head: list[dict[str, Any]] = []
    for _, row in itertools.islice(_records(file, dialect), _ROWS_TO_LOOK_AT):
        if len(row) > _MOST_COLUMNS:
            raise DataError(
                f"{file.path} has {len(row):,} columns, and a table may have {_MOST_COLUMNS:,}.\n"
                "Put an image's labels in one column. Pixels in a table are not read."
            )
        head.append(row)
    return head


def _columns(
    file: TextFile, options: SourceOptions, model: Columns | None = None
) -> Columns | None:
    dialect = _dialect(file, options)
    head = [] if dialect and not dialect.header else _head(file, dialect)
    return table_columns.Guess(file.path, head, options, model).columns() if head else None


def column_flags(options: SourceOptions) -> list[str]:
    """Returns the given flags that name a column, and not a member of a WebDataset."""
    options = without_member_flags(options)
    return [flag for flag in _COLUMN_FLAGS if getattr(options, flag)]


def check_no_column_flags(options: SourceOptions, cause: str) -> None:
    if given := column_flags(options):
        raise DataError(
            f"--{given[0]} names a table's column, but {cause}.\n"
            f"Drop --{given[0]}, or give --input a table with a header."
        )


def _dialect(file: TextFile, options: SourceOptions) -> delimited.Dialect | None:
    if is_json(file.path):
        return None
    return delimited.find_dialect(file, functools.partial(table_columns.is_image_column, options))


def _records(
    file: TextFile, dialect: delimited.Dialect | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    if dialect:
        return delimited.records(file, dialect)
    return ((line, _flattened(row)) for line, row in json_rows(file))


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """`objects.bbox` is a list with an entry for each object, however the row nests them."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            keys = dict.fromkeys(key for each in value for key in each)
            value = {key: [each.get(key) for each in value] for key in keys}
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": member for key, member in value.items()}
        else:
            flat[name] = value
    return flat


def _may_be_table(path: str) -> bool:
    return (
        is_list(path) if extension(path) == ".json" else extension(path) in (*_EXTENSIONS, ".txt")
    )


FORMAT = AnnotationFormat(
    plan, "CSV, TSV or JSONL file that names its images", _is_table, is_default_for=_may_be_table
)
