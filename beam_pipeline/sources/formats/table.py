"""Reads tables in CSV, TSV, JSON and JSONL that have a row for each image, box or caption.

This module finds the tables and their column of images. `layout.columns` works out what the other
columns mean, and `automl` reads the tables that have no header.
"""

import contextlib
import functools
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TEST, TRAIN
from beam_pipeline.sources.containers import split_files
from beam_pipeline.sources.containers.archives.webdataset_members import without_member_flags
from beam_pipeline.sources.formats import automl, vertex
from beam_pipeline.sources.formats.base import AnnotationFormat, Evidence
from beam_pipeline.sources.formats.parsing import caption_lines, delimited, fields, json_table
from beam_pipeline.sources.formats.parsing.delimited import NotATableError
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import is_json, is_list
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout import annotation_files, class_codes, roles, split_lists
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.layout.columns import (
    CAPTIONS,
    LABELS,
    boxes,
    find_column,
    matching,
    plain,
)
from beam_pipeline.sources.layout.columns.cells import Declared, Values, flattened
from beam_pipeline.sources.layout.columns.first_rows import FirstRows
from beam_pipeline.sources.layout.columns.labels import MeasurementCheck
from beam_pipeline.sources.layout.columns.reader import RowReader
from beam_pipeline.sources.layout.path_resolver import NoImagesError, PathResolver, find_resolver
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, extension
from beam_pipeline.sources.scan_result import Diagnostics, ScanNote

_EXTENSIONS = (".csv", ".tsv", ".jsonl", ".ndjson")
# The extensions of files that may hold numbered captions.
_CAPTION_EXTENSIONS = (".txt", ".token", ".tsv", ".csv")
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
    if file_name.endswith(_CAPTION_EXTENSIONS) and caption_lines.starts(probe.head(path)):
        return True
    is_requested = options.input_format == "table" or options.image_root or column_flags(options)
    if file_name.endswith(".json"):
        if not is_json_table(probe, path):
            return False
    elif not file_name.endswith(_EXTENSIONS) and file_name != "captions.txt":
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

    if is_requested or any(map(delimited.names_image, names)):
        return True
    # Any table has ids, so ids without an extension count only if they lead to images.
    rows = [AnnotationRow(uri=name, origin=path) for name in names]
    try:
        split = annotation_files.split_of_file(probe, path)
        resolver = find_resolver(probe.inside_only(), rows, split)
    except NoImagesError:
        return False
    except DataError:
        # Any other fault is reported when the table is read.
        return True
    if resolver.digits or file_name.endswith(".json"):
        return not _may_list_classes(probe, path, names, resolver)
    return True


def _may_list_classes(probe: InputProbe, path: str, ids: list[str], resolver: PathResolver) -> bool:
    """Tells whether a table's ids may number a few classes, and match images only by chance."""
    file = probe.start_of(path)
    first_rows = _read_first_rows(file, _find_dialect(file, probe.options), probe.options)
    if matching(first_rows.names, *_IMAGE_COLUMNS[:-1]):
        return False
    groups = [group for group in probe.images if paths.is_inside(group.folder, resolver.folder)]
    image_count = sum(group.count for group in groups)
    return len(ids) < _ROWS_TO_LOOK_AT and 2 * len(set(ids)) <= image_count


def is_json_table(probe: InputProbe, path: str) -> bool:
    """Returns whether a .json file starts with rows that have labels, captions or boxes.

    Tools keep many other lists about images, such as their sources or a model's predictions. Those
    count only if a flag asks for a table.
    """
    options = probe.options
    row = json_table.first_row(probe.head(path))
    if not row:
        return False
    names = flattened(row.values)
    wanted = [options.image_column, options.target_column]
    wanted += [*options.label_column, *options.caption_column]
    is_named = any(find_column(name, names) in names for name in filter(None, wanted))
    if options.input_format == "table" or is_named:
        return True
    is_output = "score" in row.values or re.search("(?i)result|predict", posixpath.basename(path))
    is_by_id = not any(delimited.names_image(str(value)) for value in row.values.values())
    if is_output and is_by_id:
        return False
    has_box = boxes.find_columns(row.values) is not None
    return _has_captions(names) or bool(matching(names, *LABELS)) or has_box


def _has_captions(values: Values) -> bool:
    return "sentences/raw" in values or bool(matching(values, *CAPTIONS))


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
    files, skipped = _choose_tables(probe, _with_other_folders(probe, evidence.files))
    split_by_path = {path: annotation_files.split_of_file(probe, path) for path in files}
    _check_split_names(probe, split_by_path)

    path_by_split = {split: path for path, split in split_by_path.items()}
    training_tables = {}
    if TRAIN in path_by_split and TEST in path_by_split:
        training_tables[path_by_split[TEST]] = probe.text(path_by_split[TRAIN])
    read: annotation_files.Reader = functools.partial(_read, training_tables)

    notes = ReadPlan()
    others = [path for path in _files_near(probe, files, ".csv", ".tsv") if path not in files]
    names = class_codes.find_names(probe, others, _first_annotations(probe, read, files[0]), notes)
    lists = _lists_beside_captions(probe, files)
    is_chosen_by_list = any(split_list.split == TRAIN for split_list in lists)
    if names or is_chosen_by_list:
        read = functools.partial(_read_adjusted, read, names, is_chosen_by_list)

    read_plan = annotation_files.plan_files(probe, files, read)
    split_lists.add_lists(read_plan, probe, lists)
    read_plan.used |= notes.used
    read_plan.diagnostics.merge(notes.diagnostics)
    for path, cause in skipped.items():
        read_plan.skip_file(path, cause)
    return read_plan


def _choose_tables(probe: InputProbe, files: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the tables to read, and the cause for each that is skipped because they overlap."""
    skipped: dict[str, str] = {}
    for cause_of in (_lemmatised, _without_images, _copy_in_json):
        if not _may_overlap(probe, files):
            break
        causes = {path: cause_of(probe, path, files) for path in files}
        if not all(causes.values()):
            skipped |= {path: cause for path, cause in causes.items() if cause}
            files = [path for path in files if path not in skipped]
    if _may_overlap(probe, files):
        raise DataError(
            f"{', '.join(files)} are tables of images, but not one for each split.\n"
            "Give the one to read as --input."
        )
    return files, skipped


def _may_overlap(probe: InputProbe, files: list[str]) -> bool:
    """Tells whether two of the tables may describe the same images."""
    if len(files) == 1 or _are_one_for_each_folder(probe, files):
        return False
    # A table covers the split that it is named for, or else its folder.
    scopes = {annotation_files.split_of_file(probe, path) or paths.parent(path) for path in files}
    return len(scopes) < len(files) or probe.root in scopes


def _are_one_for_each_folder(probe: InputProbe, files: list[str]) -> bool:
    """Tells whether each table lies among images, in a folder that holds no other table."""
    folders = {paths.parent(path) for path in files}
    if len(folders) < len(files) or not folders <= {group.folder for group in probe.images}:
        return False
    return not any(paths.is_inside(one, other) for one, other in itertools.permutations(folders, 2))


def _with_other_folders(probe: InputProbe, files: list[str]) -> list[str]:
    """Returns the tables with those of further image folders, since only so many are recognised."""
    if len(files) == 1 or not _are_one_for_each_folder(probe, files):
        return files
    folders_left = {group.folder for group in probe.images} - set(map(paths.parent, files))
    # Where each image has a file of its own, the folder has several.
    kind = extension(files[0])
    lone_files = [
        group.files[0] for group in probe.groups if (group.kind, group.count) == (kind, 1)
    ]
    others = [
        file.uri
        for file in lone_files
        if paths.parent(file.uri) in folders_left and file.uri not in probe.options.table
    ]
    return sorted(files + [path for path in others if _is_table(probe, path)])


def _lemmatised(probe: InputProbe, path: str, files: list[str]) -> str | None:
    if "lemma" in posixpath.basename(path).lower() and caption_lines.starts(probe.head(path)):
        return "it holds the captions in their lemmatised form"
    return None


def _without_images(probe: InputProbe, path: str, files: list[str]) -> str | None:
    """Returns a cause for a table about another data set, as Karpathy's three come together."""
    if annotation_files.split_of_file(probe, path):
        return None
    try:
        rows = list(_first_annotations(probe, functools.partial(_read, {}), path))
        if rows:
            find_resolver(probe.inside_only(), rows, split=None)
    except NoImagesError:
        return "none of its images is there"
    except DataError:
        pass
    return None


def _copy_in_json(probe: InputProbe, path: str, files: list[str]) -> str | None:
    """Returns a cause for JSON beside a table of another kind, unless it seems to add captions."""
    stems = {posixpath.splitext(other)[0] for other in files if extension(other) != ".json"}
    row = json_table.first_row(probe.head(path))
    if extension(path) != ".json" or not stems or not row:
        return None
    if _has_captions(flattened(row.values)) and posixpath.splitext(path)[0] not in stems:
        return None
    return "another table describes the images. To read it, give it as --input"


def _first_annotations(
    probe: InputProbe, read: annotation_files.Reader, path: str
) -> Iterator[AnnotationRow]:
    for item in itertools.islice(read(probe.text(path), probe.options), _ROWS_TO_LOOK_AT):
        if isinstance(item, AnnotationRow):
            yield item


def _files_near(probe: InputProbe, files: list[str], *kinds: str) -> list[str]:
    """Returns the input's files of these kinds, first those that lie beside the first table."""
    folder = paths.parent(files[0])
    names = [name for name in probe.file_names(folder) if extension(name) in kinds]
    beside = [storage.join(folder, name) for name in sorted(names)]
    elsewhere = sorted(file.uri for file in probe.files(*kinds))
    return [path for path in dict.fromkeys(beside + elsewhere) if path not in probe.options.table]


def _lists_beside_captions(probe: InputProbe, files: list[str]) -> list[split_lists.SplitList]:
    """Returns the lists of each split's images that come with one file of numbered captions."""
    if len(files) > 1 or annotation_files.split_of_file(probe, files[0]):
        return []
    if _find_dialect(probe.text(files[0]), probe.options) != caption_lines.DIALECT:
        return []
    lists = []
    for path in _files_near(probe, files, ".txt"):
        split = roles.read_name(posixpath.basename(path)).split
        if not split or caption_lines.starts(probe.head(path)):
            continue
        with contextlib.suppress(NoImagesError):
            lists.append(split_lists.open_list(probe, path, split))
    return list(filter(None, lists))


def _read_adjusted(
    read: annotation_files.Reader,
    class_names: dict[str, str],
    is_chosen_by_list: bool,
    file: TextFile,
    options: SourceOptions,
) -> Iterator[AnnotationRow | ScanNote]:
    """Yields what `read` does, with names for class codes, and as optional rows if lists choose."""
    for item in read(file, options):
        if isinstance(item, AnnotationRow):
            item = class_codes.with_names(item, class_names)._replace(optional=is_chosen_by_list)
        yield item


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
        flag = options.flag_naming(flags[0], next(iter(options.keep_columns), ""))
        raise DataError(
            f"--{flag} names a table's column, but {cause}.\n"
            f"Drop --{flag}, or give --input a table with a header."
        )


def _find_dialect(file: TextFile, options: SourceOptions) -> delimited.Dialect | None:
    """Returns the dialect of a CSV or TSV file, or None for JSON and JSONL."""
    if is_json(file.path):
        return None
    if caption_lines.starts(next(filter(str.strip, file.lines()), "")):
        return caption_lines.DIALECT
    return delimited.find_dialect(file, functools.partial(_may_be_image_column, options))


def _read_values(file: TextFile, dialect: delimited.Dialect | None) -> Iterator[tuple[int, Values]]:
    """Yields each row's line number, and the list of values that the row has in each column."""
    if not dialect:
        for line, item in json_table.rows(file):
            yield line, flattened(item)
        return
    if dialect == caption_lines.DIALECT:
        records = caption_lines.records(file)
    else:
        records = delimited.records(file, dialect)
    for line, row in records:
        yield line, {name: [cell] if cell else [] for name, cell in row.items()}


def _may_be_table(path: str) -> bool:
    if extension(path) == ".json":
        return is_list(path)
    return extension(path) in (*_EXTENSIONS, *_CAPTION_EXTENSIONS)


FORMAT = AnnotationFormat(
    plan=plan,
    looks_for="CSV, TSV, JSON or JSONL file that names its images",
    describes_many=_is_table,
    is_default_for=_may_be_table,
)
