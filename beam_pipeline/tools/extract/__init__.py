"""Writes a data set's images as files, in class folders or with COCO or YOLO annotations."""

import itertools
import logging
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.config.tools import ExtractOptions
from beam_pipeline.dataset import columns, keys, published
from beam_pipeline.dataset.containers.rows import class_numbers
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.slices import SplitSlice
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, OutputError, UsageError
from beam_pipeline.progress import Progress
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.reading.views import in_view
from beam_pipeline.sample import Sample
from beam_pipeline.sample.geometry import LONGEST_SIDE, Size
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.formats.id_lists import read_ids, strip_unless_existing
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.tools import matches
from beam_pipeline.tools.extract import commands, drawing, images, names, originals
from beam_pipeline.tools.extract.attached_values import AttachedValues
from beam_pipeline.tools.extract.files import FileWriter, in_threads, output_split
from beam_pipeline.tools.extract.images import ExtractedImage
from beam_pipeline.tools.extract.originals import Originals, ReadInput

_log = logging.getLogger(__name__)

# To tell whether the output folder is empty, only this many of its entries are listed.
_MOST_ENTRIES_LISTED = 100
# This many rows of the manifest are Python objects at a time.
_ROWS_AT_ONCE = 1000

# One split of the data set, and the numbers of the records to extract from it.
_Selection = tuple[StoredSet, np.ndarray]


class Extracted(NamedTuple):
    """The result of `extract`, which `extract --json` prints."""

    # The number of images that were written.
    images: int
    # "folders", "coco" or "yolo".
    format: str
    # The command that converts the files to a data set again.
    convert_back: str
    # The command that updates the data set itself from the files. It is None unless they are the
    # originals of all its images.
    update: str | None


def extract(options: ExtractOptions, progress: Progress, read_input: ReadInput) -> Extracted:
    """Writes the chosen images and their annotations into the output folder.

    Without `--image_size`, the largest stored size is used. The output folder must be new or empty,
    or this raises an `OutputError`. Only `--from_sources` may call `read_input`.
    """
    stats = published.read_stats(options.folder)
    output_format = _choose_format(options, stats)
    _check_output(options.output)
    if options.from_sources:
        originals.check_are_known(options, stats)
    splits = [split_named(name) or name for name in options.split] or list(stats.splits)
    size = options.image_size[0] if options.image_size else Size(LONGEST_SIDE, LONGEST_SIDE)
    stored_splits = [StoredSet(options.folder, [split], size) for split in dict.fromkeys(splits)]
    selections = _select_records(stored_splits, options)
    if options.where is not None:
        selections = _keep_matching(selections, options)
    if options.image_size and str(size) not in stats.sizes:
        raise UsageError(
            f"{options.folder} has no size {size}.\nChoose from {', '.join(stats.sizes)}."
        )

    rows = _manifest_rows(selections, stats, options)
    writer = FileWriter(options, stats, output_format, rows)
    attached = AttachedValues(options.folder, stats, options.from_sources)
    with tempfile.TemporaryDirectory(prefix="shardwright-") as unpack_folder:
        sources = None
        if options.from_sources:
            sources = Originals(options, stats, rows, read_input, unpack_folder)
        extracted = map(attached.add, _read_images(selections, rows, sources, options))
        for count, _ in enumerate(writer.write_images(extracted), start=1):
            progress(count, len(rows))
    layout_flags = writer.finish()
    if not options.draw:
        attached.write(options.output)

    fold_count = sum(not split_named(stored.splits[0]) for stored, _ in selections)
    flags = dict(layout_flags)
    if writer.shape_kinds:
        flags["include"] = ["labels", "captions", *sorted(writer.shape_kinds)]
    convert_back = commands.convert_back(options, stats, flags, fold_count)
    update = None
    if options.from_sources and len(rows) == stats.counts.written:
        update = commands.update(options, stats, layout_flags)
    return Extracted(len(rows), output_format, convert_back, update)


def _manifest_rows(selections: list[_Selection], stats: Stats, options: ExtractOptions) -> pa.Table:
    """Returns the needed columns of the manifest, with a row for each selected record in order."""
    wanted = ["id", "split", "source_id", "group", *columns.user_keys(stats)]
    if options.from_sources:
        wanted += originals.COLUMNS
    known = columns.schema_of(stats).names
    wanted = [name for name in dict.fromkeys(wanted) if name in known]
    return pa.concat_tables(stored.table(wanted).take(numbers) for stored, numbers in selections)


def _read_images(
    selections: list[_Selection], rows: pa.Table, sources: Originals | None, options: ExtractOptions
) -> Iterator[ExtractedImage]:
    """Yields each selected image in order: the stored one, or else its original in `sources`."""
    stats = selections[0][0].stats
    column_names = list(columns.user_keys(stats))

    def with_rows() -> Iterator[tuple[dict[str, Any], Sample | None]]:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some_rows = rows.slice(start, _ROWS_AT_ONCE)
            samples = sources.samples(some_rows, start) if sources else ()
            yield from itertools.zip_longest(some_rows.to_pylist(), samples)

    def read(item: tuple[Record, tuple[dict[str, Any], Sample | None]]) -> ExtractedImage:
        record, (row, sample) = item
        image = images.from_record(record, row, column_names, stats, has_shapes=not sources)
        if sources and sample:
            return sources.replace(image, sample, row)
        if options.draw:
            return image._replace(data=drawing.paint_annotations(record, stats))
        return image

    records = (record for stored, numbers in selections for record in stored.records(numbers))
    items = zip(records, with_rows(), strict=True)
    return in_threads(read, items) if sources or options.draw else map(read, items)


def _choose_format(options: ExtractOptions, stats: Stats) -> str:
    """Returns the requested format, or else "folders" if those can show all annotations."""
    if stats.feature_map:
        raise DataError(
            f"{options.folder} holds features, and no images.\n"
            "Extract the data set that the features were computed from."
        )
    if options.format == "folders" and stats.multi_label:
        raise UsageError(f"{options.folder} has several labels per image.\nUse --format coco.")
    if options.format:
        return options.format
    folders = names.class_folders(class_numbers(stats.classes))
    renames_classes = any(folder != name for name, folder in folders.items())
    if stats.object_ids or keys.CAPTION in stats.features or stats.multi_label or renames_classes:
        return "coco"
    return "folders"


def _check_output(output: str) -> None:
    """Raises an `OutputError` if the output is a file, or a folder with visible entries."""
    folders, files = storage.children(output, _MOST_ENTRIES_LISTED)
    entries = [*folders, *(file.name for file in files)]
    visible = [name for name in entries if not is_hidden(name)]
    if visible:
        problem = f"holds {visible[0]}"
    elif storage.stat(output):
        problem = "is a file"
    else:
        return
    raise OutputError(
        f"{output} {problem}, and nothing is overwritten.\nGive --output a new or an empty folder."
    )


def _select_records(stored_splits: list[StoredSet], options: ExtractOptions) -> list[_Selection]:
    """Returns pairs of a stored split and its record numbers, sorted by the split to write under.

    All records are selected, or only those that `--ids` lists.

    Listed ids without a record cause a warning, or a `DataError` if no id has a record.
    """
    stored_splits = sorted(stored_splits, key=lambda stored: output_split(stored.splits[0]))
    if not options.ids:
        return [(stored, np.arange(stored.count)) for stored in stored_splits]
    ids_by_split = [stored.column("id") for stored in stored_splits]
    wanted = strip_unless_existing(
        read_ids(options.ids), set(itertools.chain.from_iterable(ids_by_split))
    )
    # Each id is removed from here when its record is found.
    missing = dict.fromkeys(wanted, True)
    selections = []
    for stored, ids in zip(stored_splits, ids_by_split, strict=True):
        numbers = [number for number, image_id in enumerate(ids) if missing.pop(image_id, False)]
        if numbers:
            selections.append((stored, np.array(numbers)))

    searched = options.folder
    if options.split:
        searched += f" in {', '.join(options.split)}"
    first_missing = next(iter(missing), "")
    message = f"Ids that have no record in {searched}: {len(missing):,}, such as {first_missing}."
    if not selections:
        raise DataError(f"{message}\n`shardwright inspect --id` says what became of an image.")
    if missing:
        _log.warning("%s", message)
    return selections


def _keep_matching(selections: list[_Selection], options: ExtractOptions) -> list[_Selection]:
    """Returns the selected records that match `--where`. Raises a `DataError` if none does."""
    kept = []
    for stored, numbers in selections:
        is_match = in_view(stored, [SplitSlice(stored.splits[0])], options.where)
        matching = numbers[is_match[numbers]]
        if len(matching):
            kept.append((stored, matching))
    if not kept:
        searched = options.folder
        if options.split or options.ids:
            searched += " that --split and --ids select"
        raise matches.no_match_error(searched, options.where)
    return kept
