"""Writes a data set's images as files, in class folders or with COCO annotations."""

import itertools
import logging
import shlex
from typing import NamedTuple

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.tools import ExtractOptions
from beam_pipeline.dataset import keys, published
from beam_pipeline.dataset.containers.rows import class_numbers
from beam_pipeline.dataset.slices import SplitSlice
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, OutputError, UsageError
from beam_pipeline.progress import Progress
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.reading.views import in_view
from beam_pipeline.sample.geometry import LONGEST_SIDE, Size
from beam_pipeline.sample.split_names import TRAIN, split_named
from beam_pipeline.sources.formats.id_lists import read_ids, strip_unless_existing
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.tools import matches
from beam_pipeline.tools.extract import names
from beam_pipeline.tools.extract.files import FileWriter

_log = logging.getLogger(__name__)

# To tell whether the output folder is empty, only this many of its entries are listed.
_MOST_ENTRIES_LISTED = 100

# One split of the data set, and the numbers of the records to extract from it.
_Selection = tuple[StoredSet, np.ndarray]


class Extracted(NamedTuple):
    """The result of `extract`, which `extract --json` prints."""

    # The number of images that were written.
    images: int
    # "folders" or "coco".
    format: str
    # The command that converts the files to a data set again.
    convert_back: str


def extract(options: ExtractOptions, progress: Progress) -> Extracted:
    """Writes the chosen images and their annotations into the output folder.

    Without `--image_size`, the largest stored size is used. The output folder must be new or empty,
    or this raises an `OutputError`.

    Returns the number of images, the format, and a command that converts the output again.
    """
    stats = published.read_stats(options.folder)
    output_format = _choose_format(options, stats)
    _check_output(options.output)
    splits = [split_named(name) or name for name in options.split] or list(stats.splits)
    size = options.image_size[0] if options.image_size else Size(LONGEST_SIDE, LONGEST_SIDE)
    stored_splits = [StoredSet(options.folder, [split], size) for split in splits]
    selections = _select_records(stored_splits, options)
    if options.where is not None:
        selections = _keep_matching(selections, options)
    if options.image_size and str(size) not in stats.sizes:
        raise UsageError(
            f"{options.folder} has no size {size}.\nChoose from {', '.join(stats.sizes)}."
        )

    writer = FileWriter(options, stats, output_format)
    total = sum(len(numbers) for _, numbers in selections)
    for split, group in itertools.groupby(selections, lambda pair: _output_split(pair[0])):
        records = itertools.chain.from_iterable(
            stored.records(numbers) for stored, numbers in group
        )
        for _ in storage.parallel_map(writer.write_image, writer.assign_paths(split, records)):
            progress(writer.count, total)
    writer.write_columns()
    class_names_path = writer.write_class_names()
    flags = writer.convert_flags(class_names_path)
    command = shlex.join(["shardwright", "convert", options.output, "NEW", *flags])
    return Extracted(total, output_format, command)


def _output_split(stored: StoredSet) -> str:
    """Returns the split to write under. No output format has folds, so they count as training."""
    return split_named(stored.splits[0]) or TRAIN


def _choose_format(options: ExtractOptions, stats: Stats) -> str:
    """Returns the requested format, or else "folders" unless that would lose information."""
    if stats.feature_map:
        raise DataError(
            f"{options.folder} holds features, and no images.\n"
            "Extract the data set that the features were computed from."
        )
    lost_in_folders = []
    if stats.object_ids:
        lost_in_folders.append("boxes")
    if keys.CAPTION in stats.features:
        lost_in_folders.append("captions")
    if options.format == "folders" and stats.multi_label:
        raise UsageError(f"{options.folder} has several labels per image.\nUse --format coco.")
    if options.format == "folders" and lost_in_folders and not options.draw:
        _log.warning(
            "Class folders cannot hold %s. Use --format coco to keep them.",
            " or ".join(lost_in_folders),
        )
    if options.format:
        return options.format
    folders = names.class_folders(class_numbers(stats.classes))
    renames_classes = any(folder != name for name, folder in folders.items())
    if lost_in_folders or stats.multi_label or renames_classes:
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
    stored_splits = sorted(stored_splits, key=_output_split)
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
