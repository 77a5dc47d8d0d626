"""Tables with a row for each image or each box: CSV, TSV and JSONL."""

import functools
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TEST, TRAIN
from beam_pipeline.sources.containers import split_files
from beam_pipeline.sources.containers.archives.webdataset_members import without_member_flags
from beam_pipeline.sources.formats import automl, vertex
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.formats.parsing.delimited import NotATableError
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import is_json, is_list, json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.layout.columns import matching, plain, spelled
from beam_pipeline.sources.layout.columns.cells import Declared, Values, flattened
from beam_pipeline.sources.layout.columns.first_rows import FirstRows
from beam_pipeline.sources.layout.columns.labels import MeasurementCheck
from beam_pipeline.sources.layout.columns.reader import RowReader
from beam_pipeline.sources.layout.path_resolver import NoImagesError, find_resolver
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, extension
from beam_pipeline.sources.scan_result import Diagnostics, ScanNote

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
# These are the names of the column of images, as `plain` gives them. An earlier pattern wins.
_IMAGE_COLUMNS = (
    "filename",
    "(image|img)?(file)?(path|name|uri|url)(?<!^name)|gcs(file)?(uri|path)|file|(image|img)file|fname",
    "images?|img|photo|picture",
    "(image|img|photo|file)id",
    "id|idcode|name",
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
    first = _first_rows(file, dialect, options)
    return first.texts(_image_column(first, options))


def _image_column(first: FirstRows, options: SourceOptions) -> str:
    if options.image_column:
        column = spelled(options.image_column, first.names)
        if column not in first.names:
            raise first.error(f"it has no column {column!r}", "Correct --image_column.")
        return column
    files = [name for name in first.names if any(map(delimited.names_image, first.texts(name, 20)))]
    found = matching(files or first.names, *_IMAGE_COLUMNS) or files
    if not found:
        error = first.error("no column seems to name images", "Name it with --image_column.")
        raise NotATableError(error.message)
    if len(found) > 1:
        raise first.error(
            f"{' or '.join(found)} may be the image", "Choose one with --image_column."
        )
    return found[0]


def _may_be_image_column(options: SourceOptions, name: str) -> bool:
    if options.image_column:
        return plain(name) == plain(options.image_column)
    return bool(matching([name], *_IMAGE_COLUMNS))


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
) -> Iterator[AnnotationRow | ScanNote]:
    path, dialect = file.path, _dialect(file, options)
    if dialect and not dialect.header:
        check_no_column_flags(options, f"{path} has no header")
        yield from _checked(automl.read(file, dialect, options), path, None, options)
        return
    known_labels = None
    if path in models and (training := _open(models[path], options)):
        known_labels = training.reader.labels or training.reader.box_labels
    table = _open(file, options, known_labels)
    if not table:
        return
    labels = table.reader.labels
    yield from _checked(table.rows(), path, labels[0] if len(labels) == 1 else None, options)
    yield table.reader.declared_classes()
    yield Diagnostics(warnings=set(table.warnings))


class _Table(NamedTuple):
    """A table whose columns are understood."""

    file: TextFile
    dialect: delimited.Dialect | None
    reader: RowReader
    image: str
    # The columns with the width and the height of the image on which the boxes were drawn.
    size: list[str]
    warnings: list[str]

    def rows(self) -> Iterator[AnnotationRow]:
        path = self.file.path
        for line, values in _rows(self.file, self.dialect):
            try:
                uri = fields.path(_one_value(values, self.image), self.image)
                said = self.reader.annotations(values, f"{path}, line {line}")
                size = fields.declared_size([_one_value(values, name) for name in self.size])
            except ParseError as parse_error:
                raise parse_error.at(path, line) from None
            yield said._replace(uri=uri, origin=path, line=line, row=line, declared=size)


def _one_value(values: Values, column: str) -> Any:
    """Returns a cell's value or None. A list of several stays a list, for its reader to refuse."""
    cell = values.get(column) or [None]
    return cell if len(cell) > 1 else cell[0]


def _open(
    file: TextFile, options: SourceOptions, known_labels: tuple[str, ...] | None = None
) -> _Table | None:
    """Works out what a table's columns mean. Returns None if it has no header or no rows.

    `known_labels` are the label columns of the training table, if this is the test table beside it.
    """
    dialect = _dialect(file, options)
    if dialect and not dialect.header:
        return None
    first = _first_rows(file, dialect, options)
    if not first.names:
        return None
    image = _image_column(first, options)
    declared = Declared(
        listed=dict(enumerate(given_class_names(options))),
        is_table=True,
        decimal_comma=bool(dialect and dialect.decimal_comma),
        no_label=None,
    )
    is_test = known_labels is not None
    if not is_test:
        first.check_flags()
    declared = first.learn(declared, image, known_labels)
    reader = RowReader(first.names, declared, options, image)
    first.check_meanings(reader)
    warnings = first.check_nothing_is_lost(reader, declared, may_lack_labels=is_test)
    size = []
    if reader.objects.box:
        free = [name for name in first.names if name not in reader.objects.box]
        size = matching(free, "(image|img)?width")[:1] + matching(free, "(image|img)?height")[:1]
    return _Table(file, dialect, reader, image, size, warnings)


def _checked(
    items: Iterator[AnnotationRow | ScanNote], path: str, column: str | None, options: SourceOptions
) -> Iterator[AnnotationRow | ScanNote]:
    """Passes the items on, and stops if their labels are measurements."""
    check = MeasurementCheck(path, column, options)
    for item in items:
        if isinstance(item, AnnotationRow):
            check.add(item.labels)
        yield item
    check.finish()


def _first_rows(
    file: TextFile, dialect: delimited.Dialect | None, options: SourceOptions
) -> FirstRows:
    rows = []
    for _, values in itertools.islice(_rows(file, dialect), _ROWS_TO_LOOK_AT):
        if len(values) > _MOST_COLUMNS:
            raise DataError(
                f"{file.path} has {len(values):,} columns, and a table may have "
                f"{_MOST_COLUMNS:,}.\n"
                "Put an image's labels in one column. Pixels in a table are not read."
            )
        rows.append(values)
    return FirstRows(file.path, rows, options)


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
    return delimited.find_dialect(file, functools.partial(_may_be_image_column, options))


def _rows(file: TextFile, dialect: delimited.Dialect | None) -> Iterator[tuple[int, Values]]:
    """Yields the line and the values of each row."""
    if not dialect:
        yield from ((line, flattened(row)) for line, row in json_rows(file))
        return
    for line, row in delimited.records(file, dialect):
        yield line, {name: [cell] if cell else [] for name, cell in row.items()}


def _may_be_table(path: str) -> bool:
    return (
        is_list(path) if extension(path) == ".json" else extension(path) in (*_EXTENSIONS, ".txt")
    )


FORMAT = AnnotationFormat(
    plan, "CSV, TSV or JSONL file that names its images", _is_table, is_default_for=_may_be_table
)
