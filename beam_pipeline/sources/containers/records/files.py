"""Turns the records of one file into samples."""

import importlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from beam_pipeline.sources.rows import RecordRow, check_size, count_annotations
from beam_pipeline.sources.scan_result import Diagnostics, SourceMetadata
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage import members

# Each kind of file of records, by the name of its module.
RECORDS: dict[str, RecordFormat] = {
    name: importlib.import_module(f"beam_pipeline.sources.containers.records.{name}").FORMAT
    for name in ("tfrecord", "parquet", "array_record")
}
# The usual keys of an image and of a class mask, as patterns for `cells.first_of`.
_IMAGE_KEYS = ("image/encoded|image|img|jpe?g|png|webp|photo|picture|(image|img)_(raw|bytes|data)",)
_MASK_KEYS = (keys.CLASS_MASK, "annotation|label|mask|segmentation(_mask|_map)?|seg_map")
_CHOOSE_KEYS = "Choose with --image_column, --label_column, --caption_column and --box_columns."
_MOST_KEYS_SHOWN = 60
_MOST_SOURCE_ID_DIGITS = 9
ROWS_TO_LOOK_AT = 32


class NoImageColumnError(DataError):
    """The records of a file hold no images, so it is a table of other things."""


class ImageKeys(NamedTuple):
    """The keys under which a record holds its encoded image and its class mask."""

    image: str
    mask: str | None


class FileStart(NamedTuple):
    """The format, the metadata and the first records of a file."""

    format_name: str
    outline: Outline
    rows: list[Row]


def no_records(path: str) -> DataError:
    """Returns the error for a file that should hold records, but has no known format."""
    return DataError(
        f"Cannot read {path}: it does not start as a file of records does.\n"
        "Download it again, or take it out of the input. If it is a pointer, run `git lfs pull`."
    )


def format_of(head: bytes) -> str | None:
    """Returns the name of the record format that starts with these bytes, or None."""
    for name, record_format in RECORDS.items():
        if record_format.recognises(head):
            return name
    return None


def prepare_for_reading(file: Blob, options: SourceOptions) -> tuple[Container, str | None]:
    """Returns a container for a file, and the name of its record format or None.

    If the format needs to seek and the file cannot, the container is a copy in a spill file.
    """
    container = Container.from_file(file)
    with container.opened(options.unpacked) as opened:
        format_name = format_of(opened.head)
        if not format_name or opened.locator or RECORDS[format_name].is_sequential:
            return container, format_name
        with SpillFile(options, container.locator) as spill_file:
            copy = spill_file.add(chunks(opened.stream))
            return container._replace(locator=copy), format_name


def read_start(file: Blob, options: SourceOptions) -> FileStart | None:
    """Reads a file's metadata and first records, or returns None if it is no file of records."""
    container, format_name = prepare_for_reading(file, options)
    if not format_name:
        return None
    record_format = RECORDS[format_name]
    with container.opened(options.unpacked) as opened:
        outline = record_format.outline(opened)
        # If the schema names the image columns, their bytes need not be read to find them.
        wants_images = not outline.declared.image_columns
        rows = itertools.chain.from_iterable(
            record_format.rows(opened, piece, wants_images) for piece in outline.pieces
        )
        return FileStart(format_name, outline, list(itertools.islice(rows, ROWS_TO_LOOK_AT)))


def with_outline(declared: Declared, outline: Outline) -> Declared:
    """Returns `declared` with the classes and image columns of a file's own metadata."""
    classes = declared.classes | outline.declared.classes
    return replace(declared, classes=classes, image_columns=outline.declared.image_columns)


def choose_image_keys(
    path: str, rows: list[Row], declared: Declared, options: SourceOptions
) -> ImageKeys:
    """Returns the keys of the image and of any class mask, judging by a file's first records.

    Raises NoImageColumnError if no key holds images, and DataError if the choice is not clear.
    """
    names = list(dict.fromkeys(key for row in rows for key in row.values))
    key_list = f"Its keys are: {', '.join(names[:_MOST_KEYS_SHOWN]) or 'none'}.\n"
    usual_key = cells.first_of(_IMAGE_KEYS, names)
    with_images = _keys_with_images(rows, usual_key) | declared.image_columns
    mask = None
    if len(with_images) > 1:
        mask = cells.first_of(_MASK_KEYS, sorted(with_images))

    if options.image_column:
        if options.image_column not in (*names, *with_images):
            raise DataError(f"{path} has no key {options.image_column}. {key_list}{_CHOOSE_KEYS}")
        if mask == options.image_column:
            mask = None
        return ImageKeys(options.image_column, mask)

    candidates = sorted(with_images - {mask, keys.OBJECT_MASK})
    if not candidates:
        if cells.first_of((".*url",), names):
            raise NoImageColumnError(f"{path} holds no images. {key_list}{listing.FETCH_URLS}")
        raise NoImageColumnError(
            f"{path} holds no encoded images, such as JPEGs. {key_list}{_CHOOSE_KEYS}"
        )
    if keys.ENCODED in candidates:
        image = keys.ENCODED
    elif len(candidates) == 1:
        image = candidates[0]
    else:
        raise DataError(
            f"{path} has images in {', '.join(candidates)}.\nChoose one with --image_column."
        )
    is_expected_key = image == usual_key or image in declared.image_columns
    if not is_expected_key and RowReader(names, declared, options, image).unknown:
        raise DataError(f"{path} has a layout that is not known. {key_list}{_CHOOSE_KEYS}")
    return ImageKeys(image, mask)


def _keys_with_images(rows: list[Row], usual_key: str | None) -> set[str]:
    """Returns the keys that hold an encoded image. Under `usual_key`, any bytes count as one."""
    image_keys = set()
    for row in rows:
        for key, values in row.values.items():
            has_usual_bytes = key == usual_key and any(isinstance(v, bytes) for v in values)
            if has_usual_bytes or _starts_with_image(values):
                image_keys.add(key)
    return image_keys


def _starts_with_image(values: list[Any]) -> bool:
    first = values[0] if values else None
    return isinstance(first, bytes) and image_formats.format_of(first) is not None


@dataclass(frozen=True)
class ReadRecords(Task):
    """A task that divides a file of records into pieces, and says how to read them."""

    file: Blob
    # The file's path relative to the input.
    name: str
    # The split of the file's records. None leaves it to --splits.
    split: str | None
    declared: Declared
    options: SourceOptions
    image_keys: ImageKeys
    # How many images `plan` keeps.
    preview_images: int = 0
    # The split that the file is named for, even if --splits divides it.
    named_split: str | None = None
    # Whether other files of the input are named for other splits.
    has_other_splits: bool = False
    # Whether the records name their own splits.
    has_split_key: bool = False

    def run(self) -> Iterator[Task | Result]:
        """Yields a task for each piece, or raises DataError if the file holds no records."""
        container, format_name = prepare_for_reading(self.file, self.options)
        if not format_name:
            raise no_records(self.file.uri)
        with container.opened(self.options.unpacked) as opened:
            outline = RECORDS[format_name].outline(opened)
        declared = with_outline(self.declared, outline)
        for number, piece in enumerate(outline.pieces):
            # A preview takes all its images from the first piece.
            preview_images = self.preview_images if number == 0 else 0
            yield _ReadPiece(
                file_task=replace(self, declared=declared, preview_images=preview_images),
                container=container,
                format_name=format_name,
                piece=piece,
            )


@dataclass(frozen=True)
class _ReadPiece(Task):
    """A task that yields a row for each record in one piece of a file, and then their classes."""

    file_task: ReadRecords
    container: Container
    format_name: str
    piece: Any

    def run(self) -> Iterator[Result]:
        """Yields a `RecordRow` for each record of the piece, and then the converter's notes.

        Raises DataError if a record's values are not valid, or if the images add up to more than
        the container's allowance.
        """
        task = self.file_task
        origin = (self.container.locator, self.piece)
        with (
            self.container.opened(task.options.unpacked) as opened,
            SpillFile(task.options, *origin, preview_images=task.preview_images) as spill_file,
        ):
            converter = _RecordConverter(task, spill_file)
            expanded_bytes = 0
            for row in self._rows(opened):
                try:
                    converted = converter.convert(row)
                except ParseError as error:
                    cause, fix = error.args
                    raise DataError(
                        f"{task.file.uri}, record {row.number}: {cause}.\n{fix}"
                    ) from None
                yield converted
                expanded_bytes += converted.row["source_bytes"]
                self.container.check_growth(expanded_bytes)
        yield from converter.finish()

    def _rows(self, opened: Opened) -> Iterator[Row]:
        """Returns the piece's records. A preview skips most images, if the format allows that."""
        record_format = RECORDS[self.format_name]
        with_images = record_format.rows(opened, self.piece, True)
        if not self.file_task.options.is_preview or record_format.is_sequential:
            return with_images
        without_images = record_format.rows(opened, self.piece, False)
        count = self.file_task.preview_images
        return itertools.chain(
            itertools.islice(with_images, count), itertools.islice(without_images, count, None)
        )


class _RecordConverter:
    """A converter from records to manifest rows, which also collects the classes that it sees."""

    def __init__(self, task: ReadRecords, spill_file: SpillFile) -> None:
        self._task = task
        self._spill_file = spill_file
        # The records of one file may differ in their keys, so each set of keys has a reader.
        self._readers: dict[tuple[str, ...], RowReader] = {}
        self._metadata = SourceMetadata()
        self._measurements: dict[tuple[str, ...], MeasurementCheck] = {}

    def convert(self, row: Row) -> RecordRow:
        """Returns the row for a record. A damaged or empty record gets a reject reason."""
        task = self._task
        values = row.values
        image_key, mask_key = task.image_keys
        uri = f"{task.file.uri}#{row.number}"
        # This is unique in the input, and is the id of a record that states none.
        position_id = listing.image_id(f"{task.name}#{row.number}")

        reader = self._reader_for(values)
        annotations = reader.annotations(values, f"{task.file.uri}, record {row.number}")
        annotations = annotations._replace(uri=uri, origin=task.file.uri)
        self._check_labels(reader.labels, annotations.labels)
        check_size(annotations, count_annotations(annotations), task.options)
        image = self._store_image(uri, row, image_key)
        split = self._choose_split(annotations.split, reader.split, row)

        sample = Sample(reader.name(values) or position_id, uri, split, annotations.labels)
        sample.size = image.size
        sample.version = image.version
        sample.objects = annotations.objects
        sample.captions = annotations.captions
        sample.group = annotations.group
        sample.columns = tuple(sorted(annotations.columns))
        wants_mask = mask_key == keys.CLASS_MASK or "masks" in task.options.include
        if mask_key and wants_mask and values.get(mask_key):
            sample.class_mask = self._store_image(f"{uri}/{mask_key}", row, mask_key)
        if row.parse_error:
            sample.problem = "damaged", f"in {task.file.uri}, its record {row.parse_error}"
        elif not image.size:
            sample.problem = "empty", f"its record has no bytes under {image_key}"

        for name, number in reader.numbered_classes(values):
            self._metadata.declared_classes.setdefault(name, number)
            self._metadata.category_ids.add((name, str(number)))
        source_id = "".join(cells.texts(values.get(keys.SOURCE_ID, [])[:1], "the id"))
        if source_id.isdecimal() and len(source_id) <= _MOST_SOURCE_ID_DIGITS:
            sample.source_id = int(source_id)
        return RecordRow(to_row(sample), position_id)

    def _choose_split(self, record_split: str | None, key: str | None, row: Row) -> str | None:
        """Returns a record's split, given the one that it states under `key` and its file's name.

        Stops if the record contradicts a file that is named for validation or test.
        """
        task = self._task
        if task.options.split_column or not key:
            return record_split or task.split
        if record_split in (None, task.named_split):
            return task.split
        # Tools call a file `train` by default, whatever it holds, so that name proves nothing.
        if task.has_other_splits and task.named_split not in (None, TRAIN):
            raise stops.stop(
                f"{task.file.uri} is named for {task.named_split}, but its column {key} puts "
                f"record {row.number} in {record_split}.",
                stops.Way("To follow that column", {"split_column": key}),
                IGNORE_COLUMN,
            )
        return record_split

    def _check_labels(self, label_keys: tuple[str, ...], labels: tuple[str, ...]) -> None:
        """Counts a record's labels, and stops if their key seems to hold measurements.

        Labels that come from several keys are not checked.
        """
        if len(label_keys) != 1:
            return
        if label_keys not in self._measurements:
            check = MeasurementCheck(self._task.file.uri, label_keys[0], self._task.options)
            self._measurements[label_keys] = check
        self._measurements[label_keys].add(labels)

    def _reader_for(self, values: Values) -> RowReader:
        """Returns the reader for records with these keys, which is created on first use."""
        names = tuple(values)
        if names not in self._readers:
            task = self._task
            self._readers[names] = RowReader(
                names, task.declared, task.options, task.image_keys.image
            )
        return self._readers[names]

    def _store_image(self, uri: str, row: Row, key: str) -> Blob:
        """Returns the image under a key as a file, and spills it if it cannot be read in place."""
        data, *others = row.values.get(key) or [b""]
        if others:
            raise ParseError(
                f"it has {1 + len(others)} values under {key}",
                "Put each image in a record of its own.",
            )
        if isinstance(data, UnreadImage):
            return Blob(uri, data.size, members.UNREAD)
        if not isinstance(data, bytes):
            raise ParseError(f"{key} holds no encoded image", "Choose another --image_column.")
        size = len(data)
        if row.locator:
            version = row.locator.part(row.data.find(data), size).as_version()
        else:
            version = self._spill_file.add_image([data])
        return Blob(uri, size, version)

    def finish(self) -> Iterator[SourceMetadata | Diagnostics]:
        """Stops if the labels were measurements, and yields the classes that were declared."""
        for check in self._measurements.values():
            check.finish()
        yield self._metadata
        for reader in self._readers.values():
            yield reader.declared_classes()
