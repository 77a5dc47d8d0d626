"""Writes a data set's pictures as files, in class folders or with COCO annotations."""

import itertools
import logging
import posixpath
import shlex
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.tools import ExtractOptions
from beam_pipeline.dataset import example, keys, published
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError, OutputError, UsageError
from beam_pipeline.progress import Progress
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.sample.geometry import LONGEST_SIDE, Size
from beam_pipeline.sample.split_names import TRAIN, split_named
from beam_pipeline.sources.id_lists import read_ids
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.tools.extract import drawing, names
from beam_pipeline.tools.extract.coco import CocoFiles

_log = logging.getLogger(__name__)
_CLASSES = "classes.txt"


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
    writer, total = _Writer(options, stats, layout), sum(len(numbers) for _, numbers in chosen)
    # No layout has folds.
    for split, sets in itertools.groupby(
        chosen, lambda pair: split_named(pair[0].splits[0]) or TRAIN
    ):
        records = (record for stored, numbers in sets for record in _records(stored, numbers))
        for _ in storage.overlapped(writer.write, writer.files(split, records)):
            progress(writer.count, total)
    return Extracted(total, layout, writer.finish())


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
    if any(key.startswith(keys.COLUMN_PREFIX) for key in stats.features):
        _log.warning("Kept columns are not written. `convert --container parquet` has them.")
    return options.format or ("coco" if lost or stats.multi_label else "folders")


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
    absent, chosen = dict.fromkeys(read_ids(options.ids), True), []
    for each in sets:
        numbers = [n for n, name in enumerate(each.column("id")) if absent.pop(name, False)]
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


class _Writer:
    def __init__(self, options: ExtractOptions, stats: Stats, layout: str) -> None:
        self._options, self._stats, self._is_coco = options, stats, layout == "coco"
        self._paths, self.count = names.Paths(stats.image_format), 0
        self._has_masks = keys.CLASS_MASK in stats.features
        self._has_splits = {split_named(name) or TRAIN for name in stats.splits} != {TRAIN}

    def files(self, split: str, records: Iterator[Record]) -> Iterator[tuple[str, Record]]:
        """Each record with its path. The split's annotation files follow them."""
        coco = CocoFiles(self._stats) if self._is_coco else None
        for record in records:
            path = self._paths.new(self._steps(record, split))
            self.count += 1
            if coco:
                coco.add(record, path, self.count)
            yield path, record
        if coco:
            coco.write(storage.join(self._options.output, "annotations"), split)

    def _steps(self, record: Record, split: str) -> list[str]:
        name = record.id.removeprefix("images/") if self._has_masks else record.id
        if self._is_coco:
            steps = names.steps_of(name)
        else:
            is_named = self._has_splits or split_named(name.partition("/")[0])
            label = next(iter(record.labels(self._stats)), None)
            steps = names.in_class_folders(name, split if is_named else None, label)
        return ["images"] * self._has_masks + steps

    def write(self, file: tuple[str, Record]) -> None:
        (path, record), options = file, self._options
        files = {path: drawing.painted(record, self._stats) if options.draw else record.image}
        for mask in record.values(keys.CLASS_MASK):
            files[f"masks/{posixpath.splitext(path)[0].removeprefix('images/')}.png"] = mask
        for name, data in files.items():
            with storage.writer(storage.join(options.output, name), durable=False) as target:
                target.write(data)

    def finish(self) -> str:
        stats, output, flags = self._stats, self._options.output, list[object]()
        folders = [
            names.safe_step(name.encode(errors="backslashreplace").decode())
            for name in stats.classes
        ]
        if not self._is_coco and keys.OBJECT_LABEL not in stats.features and stats.classes:
            if renamed := [
                new for new, old in zip(folders, stats.classes, strict=True) if new != old
            ]:
                _log.warning(
                    "Classes whose folders have other names: %d, such as %s.",
                    len(renamed),
                    renamed[0],
                )
            storage.write(
                listed := storage.join(output, _CLASSES),
                "\n".join([*dict.fromkeys(folders), ""]).encode(),
            )
            flags += ["--class_names", listed]
        kinds = ["masks"] * (keys.OBJECT_MASK in stats.features) + ["keypoints"] * bool(
            stats.keypoint_names
        )
        wanted = {
            "--include": kinds
            and self._is_coco
            and ",".join(
                ["labels"] * (keys.LABEL in stats.features)
                + ["captions"] * (keys.CAPTION in stats.features)
                + kinds
            ),
            "--class_masks": self._has_masks and storage.join(output, "masks"),
            "--image_format": stats.image_format == "png" and "png",
            "--channels": stats.channels != 3 and stats.channels,
            "--label_offset": stats.label_offset,
            "--keep_category_ids": self._is_coco
            and stats.options.get("keep_category_ids")
            and "true",
            "--folds": stats.options.get("folds"),
        }
        flags += [each for pair in wanted.items() if pair[1] for each in pair]
        return shlex.join(map(str, ["shardwright", "convert", output, "NEW", *flags]))
