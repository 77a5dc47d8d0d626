"""From a file of records to samples."""

import importlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from beam_pipeline import stops
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.samples import to_row
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Sample, image_formats
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources import listing
from beam_pipeline.sources.containers.container import Container, Opened, chunks
from beam_pipeline.sources.containers.records import Outline, RecordFormat, Row
from beam_pipeline.sources.containers.spill_file import SpillFile
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.layout.columns import cells
from beam_pipeline.sources.layout.columns.cells import Declared, UnreadImage, Values
from beam_pipeline.sources.layout.columns.labels import MeasurementCheck
from beam_pipeline.sources.layout.columns.reader import RowReader
from beam_pipeline.sources.layout.columns.splits import IGNORE_COLUMN
from beam_pipeline.sources.rows import RecordRow, check_size, size_of
from beam_pipeline.sources.scan_result import Diagnostics, SourceMetadata
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage import members

RECORDS: dict[str, RecordFormat] = {
    name: importlib.import_module(f"beam_pipeline.sources.containers.records.{name}").FORMAT
    for name in ("tfrecord", "parquet", "array_record")
}
_PICTURES = ("image/encoded|image|img|jpe?g|png|webp|photo|picture|(image|img)_(raw|bytes|data)",)
_MASKS = (keys.CLASS_MASK, "annotation|label|mask|segmentation(_mask|_map)?|seg_map")
_FLAGS = "Choose with --image_column, --label_column, --caption_column and --box_columns."
ROWS_TO_LOOK_AT = 32


class NoImageColumnError(DataError):
    """It is a table of other things."""


def no_records(path: str) -> DataError:
    return DataError(
        f"Cannot read {path}: it does not start as a file of records does.\n"
        "Download it again, or take it out of the input. If it is a pointer, run `git lfs pull`."
    )


def format_of(head: bytes) -> str | None:
    return next((name for name, each in RECORDS.items() if each.recognises(head)), None)


def seekable(container: Container, options: SourceOptions) -> tuple[Container, str | None]:
    """It, or a copy if its format needs one; and the name of that format."""
    with container.opened(options.unpacked) as opened:
        if not (name := format_of(opened.head)) or opened.at or RECORDS[name].is_sequential:
            return container, name
        with SpillFile(options, container.at) as spill_file:
            return container._replace(at=spill_file.add(chunks(opened.stream))), name


def choose_image_columns(
    path: str, rows: list[Row], declared: Declared, options: SourceOptions
) -> tuple[str, str | None]:
    """The keys of the picture and of the class mask, by a file's first records."""
    names = list(dict.fromkeys(key for row in rows for key in row.values))
    shown = f"Its keys are: {', '.join(names[:60]) or 'none'}.\n"
    held = {key for row in rows for key, values in row.values.items() if _is_picture(values)}
    usual = cells.first_of(_PICTURES, names)
    is_bytes = usual and any(isinstance(v, bytes) for r in rows for v in r.values.get(usual, ()))
    held |= declared.image_columns | ({str(usual)} if is_bytes else set())
    mask = cells.first_of(_MASKS, sorted(held)) if len(held) > 1 else None
    if options.image_column:
        if options.image_column not in (*names, *held):
            raise DataError(f"{path} has no key {options.image_column}. {shown}{_FLAGS}")
        return options.image_column, mask if mask != options.image_column else None
    if not (found := sorted(held - {mask, keys.OBJECT_MASK})):
        if cells.first_of((".*url",), names):
            raise NoImageColumnError(f"{path} holds no pictures. {shown}{listing.FETCH_URLS}")
        raise NoImageColumnError(
            f"{path} holds no encoded pictures, such as JPEGs. {shown}{_FLAGS}"
        )
    if found[1:] and keys.ENCODED not in found:
        raise DataError(
            f"{path} has pictures in {', '.join(found)}.\nChoose one with --image_column."
        )
    picture = keys.ENCODED if keys.ENCODED in found else found[0]
    if (
        picture not in (usual, *declared.image_columns)
        and RowReader(names, declared, options, picture).unknown
    ):
        raise DataError(f"{path} has a layout that is not known. {shown}{_FLAGS}")
    return picture, mask


def _is_picture(values: list[Any]) -> bool:
    first = values[0] if values else None
    return isinstance(first, bytes) and image_formats.format_of(first) is not None


@dataclass(frozen=True)
class ReadRecords(Task):
    file: Blob
    # Its path in the input.
    name: str
    split: str | None
    declared: Declared
    options: SourceOptions
    # The key of the picture, and that of the class mask.
    keys: tuple[str, str | None]
    # How many pictures `plan` keeps.
    pictures: int = 0
    # The split that the file is named for, even if --splits divides it.
    named_split: str | None = None
    # Whether other files of the input are named for other splits.
    has_other_splits: bool = False
    # Whether the records name their own splits.
    has_split_key: bool = False

    def run(self) -> Iterator[Task | Result]:
        container, kind = seekable(Container.of(self.file), self.options)
        if not kind:
            raise no_records(self.file.uri)
        with container.opened(self.options.unpacked) as opened:
            outline = RECORDS[kind].outline(opened)
        task = replace(self, declared=with_own(self.declared, outline))
        for number, piece in enumerate(outline.pieces):
            first = replace(task, pictures=self.pictures * (not number))
            yield _ReadPiece(first, container, kind, piece)


def with_own(beside: Declared, outline: Outline) -> Declared:
    own = outline.declared
    return replace(beside, classes=beside.classes | own.classes, image_columns=own.image_columns)


def first_rows(file: Blob, options: SourceOptions) -> tuple[str, Outline, list[Row]] | None:
    """None if it is no file of records."""
    container, kind = seekable(Container.of(file), options)
    if not kind:
        return None
    with container.opened(options.unpacked) as opened:
        outline = RECORDS[kind].outline(opened)
        # A schema that names the pictures spares reading them.
        wanted = not outline.declared.image_columns
        rows = (r for piece in outline.pieces for r in RECORDS[kind].rows(opened, piece, wanted))
        return kind, outline, list(itertools.islice(rows, ROWS_TO_LOOK_AT))


@dataclass(frozen=True)
class _ReadPiece(Task):
    of: ReadRecords
    container: Container
    kind: str
    piece: Any

    def run(self) -> Iterator[Result]:
        task, options = self.of, self.of.options
        with (
            self.container.opened(options.unpacked) as opened,
            SpillFile(options, self.container.at, self.piece, pictures=task.pictures) as spill_file,
        ):
            reader, expanded = _Samples(task, spill_file), 0
            for row in self._rows(opened):
                try:
                    yield (made := reader.row(row))
                except ParseError as error:
                    raise DataError(
                        f"{task.file.uri}, record {row.number}: {error.args[0]}.\n{error.args[1]}"
                    ) from None
                expanded += made.row["source_bytes"]
                self.container.check_growth(expanded)
        yield from reader.scan_result()

    def _rows(self, opened: Opened) -> Iterator[Row]:
        rows = RECORDS[self.kind].rows
        if not self.of.options.is_preview or RECORDS[self.kind].is_sequential:
            return rows(opened, self.piece, True)
        count = self.of.pictures
        first = itertools.islice(rows(opened, self.piece, True), count)
        return itertools.chain(
            first, itertools.islice(rows(opened, self.piece, False), count, None)
        )


class _Samples:
    def __init__(self, task: ReadRecords, spill_file: SpillFile) -> None:
        self._task, self._spill_file = task, spill_file
        self._fields: dict[tuple[str, ...], RowReader] = {}
        self._metadata = SourceMetadata()
        self._measurements: dict[tuple[str, ...], MeasurementCheck] = {}

    def row(self, row: Row) -> RecordRow:
        task, place = self._task, listing.image_id(f"{self._task.name}#{row.number}")
        uri, (picture, mask), values = f"{task.file.uri}#{row.number}", task.keys, row.values
        fields = self._fields_of(values)
        said = fields.annotations(values, f"{task.file.uri}, record {row.number}")
        said = said._replace(uri=uri, origin=task.file.uri)
        self._check_labels(fields.labels, said.labels)
        check_size(said, size_of(said), task.options)
        _, size, version = self._blob(uri, row, picture)
        split = self._split(said.split, fields.split, row)
        sample = Sample(fields.name(values) or place, uri, split, said.labels)
        sample.size, sample.version = size, version
        sample.objects, sample.captions = said.objects, said.captions
        sample.group, sample.columns = said.group, tuple(sorted(said.columns))
        if values.get(mask or "") and (mask == keys.CLASS_MASK or "masks" in task.options.include):
            sample.class_mask = self._blob(f"{uri}/{mask}", row, str(mask))
        if row.parse_error:
            sample.problem = "damaged", f"in {task.file.uri}, its record {row.parse_error}"
        elif not size:
            sample.problem = "empty", f"its record has no bytes under {picture}"
        for name, number in fields.numbered_classes(values):
            self._metadata.declared_classes.setdefault(name, number)
            self._metadata.category_ids.add((name, str(number)))
        source_id = "".join(cells.texts(values.get(keys.SOURCE_ID, [])[:1], "the id"))
        sample.source_id = int(source_id) if source_id.isdecimal() and len(source_id) < 10 else None
        return RecordRow(to_row(sample), place)

    def _split(self, own: str | None, key: str | None, row: Row) -> str | None:
        """Returns a record's split, from its `own` under `key` and the name of its file."""
        task = self._task
        if task.options.split_column or not key:
            return own or task.split
        if own in (None, task.named_split):
            return task.split
        # A file is called `train` by default, whatever it holds.
        if task.has_other_splits and task.named_split not in (None, TRAIN):
            raise stops.stop(
                f"{task.file.uri} is named for {task.named_split}, but its column {key} puts "
                f"record {row.number} in {own}.",
                stops.Way("To follow that column", {"split_column": key}),
                IGNORE_COLUMN,
            )
        return own

    def _check_labels(self, label_keys: tuple[str, ...], labels: tuple[str, ...]) -> None:
        if len(label_keys) != 1:
            return
        if label_keys not in self._measurements:
            check = MeasurementCheck(self._task.file.uri, label_keys[0], self._task.options)
            self._measurements[label_keys] = check
        self._measurements[label_keys].add(labels)

    def _fields_of(self, values: Values) -> RowReader:
        if (names := tuple(values)) not in self._fields:
            self._fields[names] = RowReader(
                names, self._task.declared, self._task.options, self._task.keys[0]
            )
        return self._fields[names]

    def _blob(self, uri: str, row: Row, key: str) -> Blob:
        data, *others = row.values.get(key) or [b""]
        if others:
            raise ParseError(f"it has {1 + len(others)} values under {key}", "Give each a record.")
        if isinstance(data, UnreadImage):
            return Blob(uri, data.size, members.UNREAD)
        if not isinstance(data, bytes):
            raise ParseError(f"{key} holds no encoded picture", "Choose another --image_column.")
        if row.at:
            return Blob(uri, len(data), row.at.part(row.data.find(data), len(data)).as_version())
        return Blob(uri, len(data), self._spill_file.add_image([data]))

    def scan_result(self) -> Iterator[SourceMetadata | Diagnostics]:
        for check in self._measurements.values():
            check.finish()
        yield self._metadata
        for fields in self._fields.values():
            yield fields.declared_classes()
