"""Reads CSV, TSV and JSONL tables that have a row for each image or for each box.

This module finds the tables and their column of images. `layout.columns` works out what the other
columns mean, and `automl` reads the tables that have no header.
"""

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
from beam_pipeline.sources.layout.columns import find_column, matching, plain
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
# The options whose values are names of columns.
_COLUMN_FLAGS = (
    "image_column",
    "label_column",
    "caption_column",
    "split_column",
    "box_columns",
    "keep_columns",
    "group_by",
)
# Patterns for the name of the column of images, as `plain` spells it. An earlier pattern wins.
_IMAGE_COLUMNS = (
    "filename",
    "(image|img)?(file)?(path|name|uri|url)(?<!^name)|gcs(file)?(uri|path)|file|(image|img)file|fname",
    "images?|img|photo|picture",
    "(image|img|photo|file)id",
    "id|idcode|name",
)
# The meanings of the columns are learned from this many rows.
_ROWS_TO_LOOK_AT = 2000
# This many rows are enough to see whether a table or a column names images.
_ROWS_TO_FIND_IMAGES = 20
_MAX_COLUMNS = 30_000


def _is_table(probe: InputProbe, path: str) -> bool:
    """Returns whether a file is a table about images.

    A faulty table counts too, so that reading it reports the fault.
    """
    options = probe.options
    file_name = posixpath.basename(path).lower()
    if not file_name.endswith(_EXTENSIONS) and file_name != "captions.txt":
        return False
    # Kaggle's sample submission looks like labels for the test images.
    if "submission" in file_name or vertex.is_vertex_file(probe, path):
        return False
    try:
        names = _first_image_names(probe.start_of(path), options)
    except NotATableError:
        return False
    except DataError:
        words = re.split(r'["\s,;|]', probe.head(path))
        return any(map(delimited.names_image, words))
    if not names:
        return False

    is_requested = options.input_format == "table" or options.image_root or column_flags(options)
    if is_requested or any(map(delimited.names_image, names)):
        return True
    # Any table has ids, so ids without an extension count only if they lead to images.
    rows = [AnnotationRow(uri=name, origin=path) for name in names]
    try:
        find_resolver(probe.inside_only(), rows, annotation_files.split_of_file(probe, path))
    except NoImagesError:
        return False
    except DataError:
        # Any other fault is reported when the table is read.
        pass
    return True


def _first_image_names(file: TextFile, options: SourceOptions) -> list[str]:
    """Returns the first values of the image column, or all first cells if there is no header."""
    dialect = _find_dialect(file, options)
    if dialect and not dialect.header:
        all_cells = []
        for _, cells in itertools.islice(delimited.rows(file, dialect), _ROWS_TO_FIND_IMAGES):
            all_cells += cells
        return all_cells
    first_rows = _read_first_rows(file, dialect, options)
    return first_rows.texts(_find_image_column(first_rows, options))


def _find_image_column(first_rows: FirstRows, options: SourceOptions) -> str:
    """Returns the column that names the images: --image_column, or else the most likely one.

    Raises NotATableError if no column fits, and DataError if several do or --image_column is wrong.
    """
    if options.image_column:
        column = find_column(options.image_column, first_rows.names)
        if column not in first_rows.names:
            raise first_rows.error(f"it has no column {column!r}", "Correct --image_column.")
        return column

    with_file_names = [
        name
        for name in first_rows.names
        if any(map(delimited.names_image, first_rows.texts(name, _ROWS_TO_FIND_IMAGES)))
    ]
    candidates = matching(with_file_names or first_rows.names, *_IMAGE_COLUMNS) or with_file_names
    if not candidates:
        error = first_rows.error("no column seems to name images", "Name it with --image_column.")
        raise NotATableError(error.message)
    if len(candidates) > 1:
        raise first_rows.error(
            f"{' or '.join(candidates)} may be the image", "Choose one with --image_column."
        )
    return candidates[0]


def _may_be_image_column(options: SourceOptions, name: str) -> bool:
    if options.image_column:
        return plain(name) == plain(options.image_column)
    return bool(matching([name], *_IMAGE_COLUMNS))


def plan(probe: InputProbe, evidence: Evidence) -> ReadPlan:
    """Returns the plan for reading one table, or one table for each split or subfolder.

    Raises DataError if there are several tables that may describe the same images.
    """
    files = evidence.files
    split_by_path = {path: annotation_files.split_of_file(probe, path) for path in files}
    # A table covers the split that it is named for, or else its folder.
    scopes = {split_by_path[path] or paths.parent(path) for path in files}
    may_overlap = len(scopes) < len(files) or probe.root in scopes
    if len(files) > 1 and may_overlap:
        raise DataError(
            f"{', '.join(files)} are tables of images, but not one for each split.\n"
            "Give the one to read as --input."
        )
    _check_split_names(probe, split_by_path)

    path_by_split = {split: path for path, split in split_by_path.items()}
    training_tables = {}
    if TRAIN in path_by_split and TEST in path_by_split:
        training_tables[path_by_split[TEST]] = probe.text(path_by_split[TRAIN])
    return annotation_files.plan_files(probe, files, functools.partial(_read, training_tables))


def _check_split_names(probe: InputProbe, split_by_path: dict[str, str | None]) -> None:
    """Stops the run if a table is named for an unknown split, unless its rows name their splits."""
    if split_files.STOP_NAME in probe.options.accept:
        return
    files = [
        split_files.SplitFile(path, split, probe.roles.relative(path))
        for path, split in split_by_path.items()
    ]
    for file in filter(split_files.SplitFileCheck(files).is_doubtful, files):
        rows = itertools.islice(_read({}, probe.text(file.path), probe.options), _ROWS_TO_LOOK_AT)
        if not any(isinstance(row, AnnotationRow) and row.split for row in rows):
            raise split_files.unknown_split(file)


def _read(
    training_tables: dict[str, TextFile], file: TextFile, options: SourceOptions
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields a table's rows, then its declared classes and its warnings.

    `training_tables` maps the path of a test table to the training table beside it. A test table
    often lacks the label column, and then none of its other columns must be taken for the label.
    """
    path = file.path
    dialect = _find_dialect(file, options)
    if dialect and not dialect.header:
        check_no_column_flags(options, f"{path} has no header")
        yield from _refuse_measurements(automl.read(file, dialect, options), path, None, options)
        return

    known_labels = None
    if path in training_tables:
        training = _open_table(training_tables[path], options)
        if training:
            known_labels = training.reader.labels or training.reader.box_labels
    table = _open_table(file, options, known_labels)
    if not table:
        return
    label_columns = table.reader.labels
    label_column = label_columns[0] if len(label_columns) == 1 else None
    yield from _refuse_measurements(table.rows(), path, label_column, options)
    yield table.reader.declared_classes()
    yield Diagnostics(warnings=set(table.warnings))


class _Table(NamedTuple):
    """A table whose columns are understood."""

    file: TextFile
    # This is None for JSON and JSONL.
    dialect: delimited.Dialect | None
    reader: RowReader
    image_column: str
    # The columns with the width and the height of the image on which the boxes were drawn.
    size_columns: list[str]
    warnings: list[str]

    def rows(self) -> Iterator[AnnotationRow]:
        """Yields an annotation row for each row of the table."""
        path = self.file.path
        for line, values in _read_values(self.file, self.dialect):
            try:
                uri = fields.path(_single_value(values, self.image_column), self.image_column)
                row = self.reader.annotations(values, f"{path}, line {line}")
                sides = [_single_value(values, column) for column in self.size_columns]
                size = fields.declared_size(sides)
            except ParseError as error:
                raise error.at(path, line) from None
            yield row._replace(uri=uri, origin=path, line=line, row=line, declared=size)


def _single_value(values: Values, column: str) -> Any:
    """Returns a cell's value or None. Several values stay a list, which `fields` then refuses."""
    cell = values.get(column) or [None]
    return cell if len(cell) > 1 else cell[0]


def _open_table(
    file: TextFile, options: SourceOptions, known_labels: tuple[str, ...] | None = None
) -> _Table | None:
    """Works out what a table's columns mean. Returns None if it has no header or no rows.

    `known_labels` are the label columns of the training table, if this is the test table beside it.
    """
    dialect = _find_dialect(file, options)
    if dialect and not dialect.header:
        return None
    first_rows = _read_first_rows(file, dialect, options)
    if not first_rows.names:
        return None
    image_column = _find_image_column(first_rows, options)

    declared = Declared(
        listed=dict(enumerate(given_class_names(options))),
        is_table=True,
        decimal_comma=bool(dialect and dialect.decimal_comma),
        no_label=None,
    )
    is_test_table = known_labels is not None
    if not is_test_table:
        first_rows.check_flags()
    declared = first_rows.learn(declared, image_column, known_labels)
    reader = RowReader(first_rows.names, declared, options, image_column)
    first_rows.check_meanings(reader)
    warnings = first_rows.check_nothing_is_lost(reader, declared, may_lack_labels=is_test_table)

    size_columns = []
    if reader.objects.box:
        # A column called `width` gives the image's width only if it is not part of the box.
        other_columns = [name for name in first_rows.names if name not in reader.objects.box]
        size_columns += matching(other_columns, "(image|img)?width")[:1]
        size_columns += matching(other_columns, "(image|img)?height")[:1]
    return _Table(
        file=file,
        dialect=dialect,
        reader=reader,
        image_column=image_column,
        size_columns=size_columns,
        warnings=warnings,
    )


def _refuse_measurements(
    items: Iterator[AnnotationRow | ScanNote], path: str, column: str | None, options: SourceOptions
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields the items unchanged, and stops the run if their labels look like measurements."""
    check = MeasurementCheck(path, column, options)
    for item in items:
        if isinstance(item, AnnotationRow):
            check.add(item.labels)
        yield item
    check.finish()


def _read_first_rows(
    file: TextFile, dialect: delimited.Dialect | None, options: SourceOptions
) -> FirstRows:
    """Returns a table's first rows, and raises DataError if one has too many columns."""
    rows = []
    for _, values in itertools.islice(_read_values(file, dialect), _ROWS_TO_LOOK_AT):
        if len(values) > _MAX_COLUMNS:
            raise DataError(
                f"{file.path} has {len(values):,} columns, and a table may have "
                f"{_MAX_COLUMNS:,}.\n"
                "Put an image's labels in one column. Pixels in a table are not read."
            )
        rows.append(values)
    return FirstRows(file.path, rows, options)


def column_flags(options: SourceOptions) -> list[str]:
    """Returns the flags that the user set to a column's name, and not to a WebDataset's member."""
    options = without_member_flags(options)
    return [flag for flag in _COLUMN_FLAGS if getattr(options, flag)]


def check_no_column_flags(options: SourceOptions, cause: str) -> None:
    """Raises DataError if a flag names a column. `cause` says why the input has no columns."""
    flags = column_flags(options)
    if flags:
        raise DataError(
            f"--{flags[0]} names a table's column, but {cause}.\n"
            f"Drop --{flags[0]}, or give --input a table with a header."
        )


def _find_dialect(file: TextFile, options: SourceOptions) -> delimited.Dialect | None:
    """Returns the dialect of a CSV or TSV file, or None for JSON and JSONL."""
    if is_json(file.path):
        return None
    return delimited.find_dialect(file, functools.partial(_may_be_image_column, options))


def _read_values(file: TextFile, dialect: delimited.Dialect | None) -> Iterator[tuple[int, Values]]:
    """Yields each row's line number, and the list of values that the row has in each column."""
    if not dialect:
        for line, item in json_rows(file):
            yield line, flattened(item)
        return
    for line, row in delimited.records(file, dialect):
        yield line, {name: [cell] if cell else [] for name, cell in row.items()}


def _may_be_table(path: str) -> bool:
    if extension(path) == ".json":
        return is_list(path)
    return extension(path) in (*_EXTENSIONS, ".txt")


FORMAT = AnnotationFormat(
    plan=plan,
    looks_for="CSV, TSV or JSONL file that names its images",
    describes_many=_is_table,
    is_default_for=_may_be_table,
)
