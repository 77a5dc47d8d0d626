"""Writes a data set's pictures as files, in class folders or with COCO annotations."""

import itertools
import logging
import shlex
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.tools import ExtractOptions
from beam_pipeline.dataset import example, keys, published
from beam_pipeline.dataset.containers.rows import class_numbers
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, OutputError, UsageError
from beam_pipeline.progress import Progress
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample.geometry import LONGEST_SIDE, Size
from beam_pipeline.sample.split_names import TRAIN, split_named
from beam_pipeline.sources.formats.id_lists import as_meant, read_ids
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.tools.extract import names
from beam_pipeline.tools.extract.files import FileWriter

_log = logging.getLogger(__name__)


class Extracted(NamedTuple):
    images: int
    format: str
    # The command that makes a data set of it again.
    convert_back: str


def extract(options: ExtractOptions, progress: Progress) -> Extracted:
    stats = published.read_stats(options.folder)
    layout = _choose_format(options, stats)
    _check_output(options.output)
    splits = [split_named(name) or name for name in options.split] or list(stats.splits)
    size = options.image_size[0] if options.image_size else Size(LONGEST_SIDE, LONGEST_SIDE)
    chosen = _choose_records([StoredSet(options.folder, [s], size) for s in splits], options)
    if options.image_size and str(size) not in stats.sizes:
        raise UsageError(
            f"{options.folder} has no size {size}.\nChoose from {', '.join(stats.sizes)}."
        )
    writer, total = FileWriter(options, stats, layout), sum(len(numbers) for _, numbers in chosen)
    # No layout has folds.
    for split, sets in itertools.groupby(
        chosen, lambda pair: split_named(pair[0].splits[0]) or TRAIN
    ):
        records = (record for stored, numbers in sets for record in _records(stored, numbers))
        for _ in storage.parallel_map(writer.write, writer.files(split, records)):
            progress(writer.count, total)
    writer.write_columns()
    flags = writer.flags(writer.write_class_names())
    command = shlex.join(["shardwright", "convert", options.output, "NEW", *flags])
    return Extracted(total, layout, command)


def _choose_format(options: ExtractOptions, stats: Stats) -> str:
    if stats.feature_map:
        raise DataError(
            f"{options.folder} holds features, and no images.\nGive the set that they are of."
        )
    held = {"boxes": stats.object_ids, "captions": keys.CAPTION in stats.features}
    lost = [name for name, has in held.items() if has]
    if options.format == "folders" and stats.multi_label:
        raise UsageError(f"{options.folder} has several labels an image.\nUse --format coco.")
    if options.format == "folders" and lost and not options.draw:
        _log.warning("Folders hold no %s. --format coco does.", " and no ".join(lost))
    folders = names.class_folders(class_numbers(stats.classes))
    has_odd_classes = any(folder != name for name, folder in folders.items())
    return options.format or ("coco" if lost or stats.multi_label or has_odd_classes else "folders")


def _check_output(output: str) -> None:
    folders, files = storage.children(output, 100)
    there = [name for name in (*folders, *(file.name for file in files)) if not is_hidden(name)]
    if there or storage.stat(output):
        raise OutputError(
            f"{output} {f'holds {there[0]}' if there else 'is a file'}, and nothing is overwritten."
            "\nGive --output a new or an empty folder."
        )


def _choose_records(
    sets: list[StoredSet], options: ExtractOptions
) -> list[tuple[StoredSet, np.ndarray]]:
    sets.sort(key=lambda each: split_named(each.splits[0]) or TRAIN)
    if not options.ids:
        return [(each, np.arange(each.count)) for each in sets]
    ids = [each.column("id") for each in sets]
    wanted = as_meant(read_ids(options.ids), set(itertools.chain.from_iterable(ids)))
    absent, chosen = dict.fromkeys(wanted, True), []
    for each, its_ids in zip(sets, ids, strict=True):
        numbers = [n for n, name in enumerate(its_ids) if absent.pop(name, False)]
        chosen += [(each, np.array(numbers))] if numbers else []
    where = options.folder + (f" in {', '.join(options.split)}" if options.split else "")
    lack = f"Ids that have no record in {where}: {len(absent):,}, such as {next(iter(absent), '')}."
    if not chosen:
        raise DataError(f"{lack}\n`shardwright inspect --id` says what became of one.")
    if absent:
        _log.warning("%s", lack)
    return chosen


def _records(stored: StoredSet, numbers: np.ndarray) -> Iterator[Record]:
    for wanted in stored.ranges(numbers):
        for payload in stored.payloads(wanted, stored.read(wanted)).values():
            yield Record(example.parse(payload))
