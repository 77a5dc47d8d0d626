"""Joins the tables of --table to the images, and finds unread tables that should be joined."""

import contextlib
import copy
import io
import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from beam_pipeline import stops, storage
from beam_pipeline.config.path_pattern import SPLIT, names_in
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION, split_named
from beam_pipeline.sources.formats import loose_table, recognition, unread
from beam_pipeline.sources.formats.loose_table import IMAGE_COLUMNS, LooseTable
from beam_pipeline.sources.formats.parsing import delimited, fields
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.joining.table_rows import TableRow, shared_ending
from beam_pipeline.sources.layout import folders, roles
from beam_pipeline.sources.layout.class_names import given_class_names
from beam_pipeline.sources.layout.columns import find_column, matching, splits
from beam_pipeline.sources.layout.columns.cells import Declared, Values, texts
from beam_pipeline.sources.layout.columns.first_rows import FirstRows
from beam_pipeline.sources.layout.columns.labels import MeasurementCheck
from beam_pipeline.sources.layout.columns.reader import RowReader
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.unexplained import Unexplained
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, key_of
from beam_pipeline.sources.scan_result import IN_TABLE, Diagnostics
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.stops import Way

# The flags that name columns, each with the value that makes a table read no such column.
_COLUMN_FLAGS: dict[str, Any] = {
    "image_column": None,
    "label_column": ("none",),
    "caption_column": (),
    "split_column": "none",
    "keep_columns": (),
    "group_by": None,
}
# These are CelebA's codes. No other numbering is common enough to be assumed.
_SPLIT_BY_CODE = {"0": TRAIN, "1": VALIDATION, "2": TEST}
# Values that may be codes for splits, in that numbering or in another.
_POSSIBLE_CODES = {"0", "1", "2", "3"}
_ABOUT_SPLITS = re.compile("(?i)partition|split|subset|(?<![a-z])eval|train.*val.*test")
_TABLE_KINDS = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson")
_PLAIN_FORMATS = {"folders", "flat"}
# As a number of leading folders to drop, this keeps only the file's name.
_ALL_FOLDERS = 1000
_ROWS_TO_LOOK_AT = 2000
_MOST_FILES_TO_CHECK = 12
_MOST_TABLES_TO_OFFER = 2


@dataclass(frozen=True)
class _Table(Task):
    """A table whose columns are understood, and the task that reads it."""

    source: LooseTable
    # The user's options, without the columns that this table lacks.
    options: SourceOptions
    image_column: str
    reader: RowReader
    # Whether the split column holds numbers.
    has_codes: bool
    # How many leading folders of each name are not part of the images' paths.
    dropped: int
    # The length to which zeros fill a name that is a number, as they do in the images' names.
    digits: int
    # The split that the table is named for.
    split: str | None = None

    @property
    def path(self) -> str:
        return self.source.file.path

    @property
    def gives(self) -> list[str]:
        """Returns phrases such as "labels in breed" for all that is read from the table."""
        columns = {
            "splits": [self.reader.split],
            "labels": self.reader.labels,
            "captions": self.reader.captions,
            "groups": [self.options.group_by],
            "columns": self.options.keep_columns,
        }
        shown = {what: ", ".join(filter(None, names[:3])) for what, names in columns.items()}
        return [f"{what} in {names}" for what, names in shown.items() if names]

    def run(self) -> Iterator[Result]:
        """Yields the table's rows and notes. Stops if its codes for splits are not 0, 1 and 2."""
        reader = self.reader
        label_column = reader.labels[0] if len(reader.labels) == 1 else None
        measurements = MeasurementCheck(self.path, label_column, self.options)
        codes = set()
        for line, values in self.source.rows():
            try:
                if self.has_codes and reader.split:
                    code = fields.normalize_integer("".join(_cells(values, reader.split)))
                    codes.add(code)
                    values[reader.split] = [_SPLIT_BY_CODE.get(code, "")]
                row = self._row(line, values)
            except fields.ParseError as error:
                raise error.at(self.path, line) from None
            measurements.add(row.labels)
            yield row
        measurements.finish()
        codes.discard("")
        if self.has_codes and codes != _SPLIT_BY_CODE.keys():
            raise stops.stop(
                f"{self.path} numbers its splits {', '.join(sorted(codes)[:5])} in {reader.split}, "
                "which does not say which is for training.",
                advice="Write train, validation and test instead. Numbers are read only where 0, 1 "
                "and 2 all occur, in that order of meaning. --split_column none reads no splits.",
            )
        yield reader.declared_classes()
        yield self.source.file.notice()

    def _row(self, line: int, values: Values) -> TableRow:
        name = fields.path(",".join(_cells(values, self.image_column)), self.image_column)
        row = TableRow(*self.reader.annotations(values, f"{self.path}, line {line}"))
        return row._replace(
            uri=name.zfill(self.digits) if name.isdecimal() else name,
            origin=self.path,
            line=line,
            old_root="/".join(paths.parts(name)[:-1][: self.dropped]),
            folder_split=self.split,
        )


def _cells(values: Values, column: str) -> list[str]:
    return texts(values.get(column, []), column)


class _Preview:
    """The first rows of a table, and what they show without any assumption about its labels."""

    def __init__(self, probe: InputProbe, file: TextFile) -> None:
        self._probe = probe
        self.path = file.path
        self.source = self._open(file)
        rows = itertools.islice(self.source.rows(), _ROWS_TO_LOOK_AT)
        self._rows = [values for _, values in rows]
        self._first = FirstRows(self.path, self._rows, probe.options)
        self.names = self._first.names
        if not self.names:
            raise DataError(f"{self.path} has no rows.\nCheck that it is the whole file.")
        self.image_column = self._find_image_column()
        self.images = self._first.texts(self.image_column)
        self.others = [name for name in self.names if name != self.image_column]

    def _is_image(self, cell: str) -> bool:
        return key_of(re.split(r"[/\\]", cell)[-1]) in self._probe.folders_by_key

    def _open(self, file: TextFile) -> LooseTable:
        """Opens the table. A flag may call the second column of a list by the list's own name."""
        source = loose_table.open_table(file, self._is_image)
        name = _stem(file.path)
        is_named = any(name in _columns_in(self._probe.options, flag) for flag in _COLUMN_FLAGS)
        if source.has_header or not source.dialect or not is_named:
            return source
        first, *others = source.dialect.header
        return source._replace(dialect=source.dialect._replace(header=(first, name, *others[1:])))

    def _find_image_column(self) -> str:
        stated = find_column(self._probe.options.image_column or "", self.names)
        if stated in self.names:
            return stated
        for test in (delimited.names_image, self._is_image):
            candidates = [name for name in self.names if any(map(test, self._first.texts(name)))]
            if candidates:
                break
        candidates = candidates or self.names
        return (matching(candidates, *IMAGE_COLUMNS) or candidates)[0]

    def has(self, column: str) -> bool:
        """Tells whether the table has a column that a flag names."""
        return find_column(column, self.names) in self.names

    def names_many_images(self) -> bool:
        """Tells whether the table seems to name at least half as many images as it could."""
        probe = self._probe
        names = set(self.images)
        if not self.source.has_header and all(map(str.isdecimal, names)):
            # Any file has small numbers.
            names = {name for name in names if name.startswith("0") and name != "0"}
        matches = sum(map(self._is_image, names))
        if all(group.is_whole for group in probe.images):
            return 2 * matches > min(len(set(self.images)), probe.image_count)
        return bool(matches) or any(map(delimited.names_image, names))

    def holds_whole_numbers(self) -> bool:
        """Tells whether all columns beside the images hold nothing but whole numbers."""
        return all(cell.isdecimal() for name in self.others for cell in self._first.texts(name))

    def holds_codes(self, column: str) -> bool:
        """Tells whether a column holds only numbers that may stand for splits."""
        cells = set(map(fields.normalize_integer, self._first.texts(column)))
        return bool(cells) and cells <= _POSSIBLE_CODES

    def split_column(self) -> str | None:
        """Returns the column that holds splits, as words or as numbers, or None."""
        for name in self.others:
            cells = set(self._first.texts(name))
            # Images of nothing but trains may have the label `train`.
            is_label = matching([name], "labels?|class|category") and len(cells) < 2
            if cells and all(map(split_named, cells)) and not is_label:
                return name
        candidates = matching(self.others, "split|partition|subset")
        if len(self.others) == 1 and self._is_named_for_splits():
            candidates = [name for name in self.others if not matching([name], "labels?|class")]
        return next(filter(self.holds_codes, candidates), None)

    def _is_named_for_splits(self) -> bool:
        """Tells whether the file's name is like `partition`, and not like `train_split`."""
        name = _stem(self.path)
        split = roles.read_name(name).split
        if split and "eval" in name.lower():
            siblings = self._probe.file_names(paths.parent(self.path))
            split = TRAIN if any(roles.read_name(n).split == TRAIN for n in siblings) else None
        return bool(_ABOUT_SPLITS.search(name)) and not split

    def _dropped_folders(self) -> int:
        """Returns how many leading folders of the names are not in the known images' paths."""
        counts = []
        for name in self.images:
            parts = paths.parts(name.replace("\\", "/")) or [""]
            for folder in self._probe.folders_by_key.get(key_of(parts[-1]), ()):
                counts.append(len(parts) - shared_ending("/".join(parts), f"{folder}/name"))
                if not counts[-1] and len(parts) > 1:
                    return 0
                if len(parts) == 1:
                    break
        return min(counts, default=_ALL_FOLDERS)

    def understood(self, guesses_labels: bool) -> _Table:
        """Returns the task that reads the table, and raises DataError if a column is unclear.

        With `guesses_labels`, labels may be in columns that have no usual name.
        """
        options = _for_columns(self._probe.options, self.has)._replace(wants_objects=False)
        if not options.split_column and len(splits.find_columns(self.others, bool)) < 2:
            options = options._replace(split_column=self.split_column())
        first = FirstRows(self.path, self._rows, options)
        dialect = self.source.dialect
        declared = Declared(
            listed=dict(enumerate(given_class_names(options))),
            is_table=True,
            decimal_comma=bool(dialect and dialect.decimal_comma),
            no_label=None,
        )
        declared = first.learn(declared, self.image_column, None if guesses_labels else ())
        reader = RowReader(self.names, declared, options, self.image_column)
        first.check_meanings(reader)
        first.check_nothing_is_lost(reader, declared, may_lack_labels=not guesses_labels)
        has_codes = bool(reader.split and self.holds_codes(reader.split))
        lengths = {len(key) for key in self._probe.folders_by_key if key.isdigit()}
        return _Table(
            source=self.source,
            options=options,
            image_column=self.image_column,
            reader=reader,
            has_codes=has_codes,
            dropped=self._dropped_folders(),
            digits=min(lengths, default=0),
        )


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _columns_in(options: SourceOptions, flag: str) -> list[str]:
    value = getattr(options, flag)
    names = value if isinstance(value, tuple) else [value]
    return [name for name in names if name and name != "none"]


def _for_columns(options: SourceOptions, applies: Callable[[str], bool]) -> SourceOptions:
    """Returns the options for one table, whose flags name only the columns that apply to it."""
    changes: dict[str, Any] = {}
    for flag, no_column in _COLUMN_FLAGS.items():
        wanted = _columns_in(options, flag)
        present = tuple(filter(applies, wanted))
        if len(present) < len(wanted):
            changes[flag] = present or no_column
    if changes.get("caption_column") == ():
        changes["include"] = tuple(kind for kind in options.include if kind != "captions")
    return options._replace(**changes)


def _previews(probe: InputProbe) -> list[_Preview]:
    """Returns a preview of each --table. Raises DataError if one is missing, or is the input."""
    previews = []
    for path in dict.fromkeys(probe.options.table):
        if path == probe.options.input:
            raise DataError(f"{path} is both the input and a --table.\nDrop that --table.")
        if not storage.stat(path):
            raise DataError(
                f"There is no file at {path}.\nCheck the spelling of --table. A table in an "
                "archive is found only if that archive is the input."
            )
        previews.append(_Preview(probe, probe.text(path)))
    return previews


def for_own_tables(probe: InputProbe, own_tables: Collection[str]) -> InputProbe:
    """Returns a probe for the input's own tables, whose flags omit the columns of --table alone."""
    extra = _previews(probe)
    own = []
    for path in own_tables:
        # A fault in such a table is reported when it is read.
        with contextlib.suppress(DataError):
            own.append(_Preview(probe, probe.text(path)))

    def applies(column: str) -> bool:
        return any(table.has(column) for table in own) or not any(t.has(column) for t in extra)

    own_probe = copy.copy(probe)
    own_probe.options = _for_columns(probe.options, applies)
    return own_probe


@dataclass(frozen=True)
class _WithoutLabels:
    """A rule that gives an image the row of its path, but not the label."""

    row_of_image: Callable[[str], AnnotationRow | None]

    def __call__(self, uri: str) -> AnnotationRow | None:
        row = self.row_of_image(uri)
        return row._replace(labels=()) if row else None


def add_tables(probe: InputProbe, plan: ReadPlan) -> None:
    """Adds the tables of --table to a plan. Raises DataError if one of them would give nothing."""
    options = probe.options
    if plan.is_container:
        raise DataError(
            f"--table is for images that are files, and {options.input} holds records.\n"
            "Drop --table, or write the images as files with `shardwright extract` first."
        )
    previews = _previews(probe)
    if plan.metadata.input_formats.isdisjoint({"table", "webdataset"}):
        _check_flags(options, previews)

    tables = [preview.understood(guesses_labels=False) for preview in previews]
    has_labels = _has_labels(probe, plan) or any(table.reader.labels for table in tables)
    for preview, table, split in zip(previews, tables, _splits_by_name(probe), strict=True):
        if not has_labels or not (table.gives or split):
            table = preview.understood(guesses_labels=True)
        if not (table.gives or split):
            raise DataError(
                f"Nothing would be read from {table.path}. Its columns are: "
                f"{', '.join(preview.names)}.\nName one with --label_column, --split_column, "
                "--caption_column, --target_column, --group_by or --keep_columns. Boxes are read "
                "only from --input."
            )
        _add_table(probe, plan, replace(table, split=None if table.reader.split else split))
    plan.is_plain = False


def _add_table(probe: InputProbe, plan: ReadPlan, table: _Table) -> None:
    plan.tasks.append(table)
    plan.used.add(table.path)
    # The tally must exist even if the table names no image.
    plan.diagnostics.tally(probe.options.input, IN_TABLE + table.path, count=0)
    if table.reader.labels and plan.row_of_image:
        plan.row_of_image = _WithoutLabels(plan.row_of_image)
    if table.reader.objects.box and probe.options.wants_objects and not table.options.keep_columns:
        warning = f"The boxes in {table.path} were not read. To read them, give it as --input."
        plan.diagnostics.merge(Diagnostics(warnings={warning}))
    gives = " and ".join(table.gives) or f"the {table.split} images"
    plan.metadata.readings.append(f"{probe.roles.relative(table.path)} has {gives}")


def _check_flags(options: SourceOptions, previews: list[_Preview]) -> None:
    """Raises DataError if a flag names a column that no table and no --path_pattern has."""
    if options.box_columns:
        raise DataError("Boxes are not read from --table.\nGive the table of boxes as --input.")
    for flag in _COLUMN_FLAGS:
        for name in set(_columns_in(options, flag)) - set(names_in(options.path_pattern)):
            if not any(preview.has(name) for preview in previews):
                columns = (f"{table.path} has {', '.join(table.names)}" for table in previews)
                raise DataError(
                    f"No table has the column {name!r}. {'; '.join(columns)}.\n"
                    f"Correct --{options.flag_naming(flag, name)}."
                )


def _splits_by_name(probe: InputProbe) -> list[str | None]:
    """Returns the split that each --table is named for, as `test.txt` is, or None."""
    names = [roles.read_name(_stem(path)) for path in dict.fromkeys(probe.options.table)]
    named = {name.split for name in names}
    divided = probe.splits_to_divide(named)
    return [
        name.split if name.split not in divided and (name.is_plain or TRAIN in named) else None
        for name in names
    ]


def _has_labels(probe: InputProbe, plan: ReadPlan) -> bool:
    """Tells whether the images are annotated without any --table, if only by class folders."""
    options = probe.options
    formats = plan.metadata.input_formats
    if formats - _PLAIN_FORMATS or options.label_pattern or options.class_masks:
        return True
    if options.path_pattern or options.input_format == "flat":
        return "folders" in formats
    without_masks, _ = folders.without_masks(probe)
    return folders.find_rule(without_masks).has_class_folders


class _Head(TextFile):
    """The whole lines at the start of a file, which the probe has already read."""

    def __init__(self, probe: InputProbe, path: str) -> None:
        super().__init__(path, "utf-8")
        head = probe.head(path)
        self._text = head[: head.rfind("\n") + 1] or head

    def opened(self) -> contextlib.AbstractContextManager[IO[str]]:  # type: ignore[override]
        return io.StringIO(self._text)


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields a table that holds the only splits or the only labels, and is not read for them."""
    options = probe.options
    if options.input_format != "auto" or options.table or probe.is_file:
        return
    previews = list(_tables_in_input(probe, plan))
    if not previews:
        return
    with_splits = _unread_splits(probe, plan, previews)
    for_labels = []
    if "labels" in options.include and not options.label_column:
        for_labels = _label_flags([table for table in previews if table not in with_splits])

    # Detection may take one of the other tables for the input's own.
    formats: list[stops.Flags] = [{}]
    if plan.metadata.input_formats <= {"lists", "table"}:
        formats[:0] = [way.flags for way in unread.images_alone(probe, previews[0].path)]
    if with_splits:
        if plan.metadata.input_formats - {"lists", "table"} and _has_labels(probe, plan):
            for_labels = []
        readings = [
            Way("", {**labels, "table": [table.path, *labels["table"]], **input_format})
            for table in with_splits
            for labels in [*for_labels, {"table": []}]
            for input_format in formats
        ]
        seen = f"{with_splits[0].path} seems to say which split each image is in."
        yield Unexplained(seen, readings, if_accepted="To take no splits from it")
        return
    # If detection failed on the only table, its own error has the better readings.
    is_own_table = not plan.metadata.input_formats and len(previews) == 1
    if for_labels and not is_own_table and not _has_labels(probe, plan):
        readings = [Way("", {**labels, **each}) for labels in for_labels for each in formats]
        yield Unexplained(f"{for_labels[0]['table'][0]} seems to annotate the images.", readings)


def _tables_in_input(probe: InputProbe, plan: ReadPlan) -> Iterator[_Preview]:
    """Yields a preview of each of the largest text files that is a table about the images."""
    files = [
        file
        for file in probe.files(*_TABLE_KINDS)
        if paths.is_inside(file.uri, probe.root)
        and "submission" not in file.uri.lower()
        and not recognition.is_paired(probe, file.uri)
    ]
    mappings = plan.sidecars.mappings if plan.sidecars else {}
    sidecar_folders = {folder for folder, kind in mappings if kind == ".txt"} - {probe.root}
    files = [file for file in files if paths.parent(file.uri) not in sidecar_folders]
    files.sort(key=lambda file: (not _ABOUT_SPLITS.search(_stem(file.uri)), -file.size, file.uri))
    for file in files[:_MOST_FILES_TO_CHECK]:
        try:
            preview = _Preview(probe, _Head(probe, file.uri))
        except DataError:
            continue
        if preview.names_many_images():
            yield preview


def _unread_splits(probe: InputProbe, plan: ReadPlan, previews: list[_Preview]) -> list[_Preview]:
    """Returns the tables with splits that are misread, or unread where nothing else has splits."""
    options = probe.options
    if options.split_column:
        return []
    unread_tables = []
    has_splits = bool(options.splits or probe.splits - {None})
    for table in previews:
        column = table.split_column()
        if not column:
            continue
        if table.path not in plan.used:
            unread_tables.append(table)
            continue
        if plan.metadata.input_formats.isdisjoint({"lists", "table"}):
            continue
        # The input's own table takes splits only from words, under a usual name or in AutoML's way.
        is_understood = splits.find_columns([column], bool) or not table.source.has_header
        is_list = "lists" in plan.metadata.input_formats
        if is_list or table.holds_codes(column) or (len(table.others) == 1 and not is_understood):
            return [table]
        has_splits = True
    has_file_for_split = any(roles.read_name(_stem(path)).split for path in plan.used)
    if has_splits or has_file_for_split or SPLIT in names_in(options.path_pattern):
        return []
    return unread_tables[:_MOST_TABLES_TO_OFFER]


def _label_flags(previews: list[_Preview]) -> list[dict[str, Any]]:
    """Returns the flags for each way to take labels from the tables.

    Tables that are named for splits, such as `train.txt` and `test.txt`, are taken together.
    """
    of_splits = []
    ways: list[dict[str, Any]] = []
    for table in previews:
        flags: dict[str, Any] = {"table": [table.path]}
        if not table.source.has_header and len(table.others) > 1:
            if not table.holds_whole_numbers():
                continue
            flags["label_column"] = table.others[0]
        elif not _gives_labels(table):
            continue
        if re.search("(?i)train|val|test", _stem(table.path)):
            of_splits.append(flags)
        else:
            ways.append(flags)
    if of_splits:
        together = sorted(flags["table"][0] for flags in of_splits)
        ways.insert(0, {**of_splits[0], "table": together})
    return ways[:_MOST_TABLES_TO_OFFER]


def _gives_labels(preview: _Preview) -> bool:
    try:
        return bool(preview.understood(guesses_labels=True).reader.labels)
    except DataError:
        return False
