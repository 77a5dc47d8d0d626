"""Each record's files, and the flags that would convert them back."""

import logging
import posixpath
from collections.abc import Iterator

import numpy as np

from beam_pipeline import storage
from beam_pipeline.config.tools import ExtractOptions
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.containers.rows import class_numbers
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample.split_names import TRAIN, split_named
from beam_pipeline.storage.csv_file import write_csv
from beam_pipeline.tools.extract import drawing, names
from beam_pipeline.tools.extract.coco import CocoFiles

_log = logging.getLogger(__name__)
_KINDS = {"labels": keys.LABEL, "captions": keys.CAPTION}
_ON_REQUEST = {"masks": keys.OBJECT_MASK, "keypoints": keys.KEYPOINT_X}


class FileWriter:
    def __init__(self, options: ExtractOptions, stats: Stats, layout: str) -> None:
        self._options, self._stats, self._is_coco = options, stats, layout == "coco"
        self._paths, self.count = names.Paths(stats.image_format), 0
        self._labels: set[str | None] = set()
        self._folders = names.class_folders(class_numbers(stats.classes))
        self._columns = sorted(key for key in stats.features if key.startswith(keys.COLUMN_PREFIX))
        self._rows: list[list[str]] = []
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
            if self._columns:
                self._rows.append([path, *(_cell(record, key) for key in self._columns)])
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
            if label is not None:
                label = self._folders[label.encode(errors="backslashreplace").decode()]
            self._labels.add(label)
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

    def write_class_names(self) -> str | None:
        """Gives the file, if the folders alone would number the classes otherwise."""
        used = sorted(filter(None, self._labels))
        classes, folders = list(self._folders), list(self._folders.values())
        if not used or (used == classes == folders and not any(map(str.isdecimal, used))):
            return None
        if renamed := [name for name in folders if name not in classes]:
            _log.warning(
                "Classes whose folders have other names: %d, such as %s.", len(renamed), renamed[0]
            )
        path = storage.join(self._options.output, "classes.txt")
        storage.write(path, "".join(f"{name}\n" for name in folders).encode())
        return path

    def write_columns(self) -> None:
        """Writes the kept columns as a table, with a row for each file."""
        if self._columns:
            header = ["file", *(key.removeprefix(keys.COLUMN_PREFIX) for key in self._columns)]
            write_csv(storage.join(self._options.output, "columns.csv"), [header, *self._rows])

    def flags(self, class_names: str | None) -> list[str]:
        stats, made = self._stats, self._stats.options
        held = [kind for kind, key in (_KINDS | _ON_REQUEST).items() if key in stats.features]
        wanted = {
            # columns.csv would otherwise pass for the annotations.
            "input_format": self._columns and self._format_to_read(),
            "class_names": class_names,
            "include": self._is_coco and _ON_REQUEST.keys() & held and ",".join(held),
            "class_masks": self._has_masks and storage.join(self._options.output, "masks"),
            "image_format": stats.image_format == "png" and "png",
            "channels": stats.channels != 3 and stats.channels,
            "label_offset": stats.label_offset,
            "keep_category_ids": self._is_coco and made.get("keep_category_ids") and "true",
            "folds": made.get("folds"),
        }
        return [
            str(each) for name, value in wanted.items() if value for each in (f"--{name}", value)
        ]

    def _format_to_read(self) -> str:
        if self._is_coco:
            return "coco"
        return "folders" if self._stats.classes else "flat"


def _cell(record: Record, key: str) -> str:
    values = record.values(key)
    if not values:
        return ""
    if isinstance(values[0], bytes):
        return record.texts(key)[0]
    # A float32 is written with the fewest digits that give it back.
    return str(np.float32(values[0]) if isinstance(values[0], float) else values[0])
