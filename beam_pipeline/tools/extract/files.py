"""Writes the files of each extracted record, and finds the flags that convert them back."""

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

# The record key that shows that a data set has each kind of annotation, by its name in `--include`.
_KEY_BY_KIND = {
    "labels": keys.LABEL,
    "captions": keys.CAPTION,
    "masks": keys.OBJECT_MASK,
    "keypoints": keys.KEYPOINT_X,
}
# `convert` reads these kinds only if `--include` names them.
_KINDS_ON_REQUEST = {"masks", "keypoints"}


class FileWriter:
    """A writer of the images, masks, annotations and tables of one extraction.

    `output_format` is "folders" or "coco". Only `write_image` may be called on several threads.
    """

    def __init__(self, options: ExtractOptions, stats: Stats, output_format: str) -> None:
        self._options = options
        self._stats = stats
        self._is_coco = output_format == "coco"
        self._paths = names.Paths(stats.image_format)
        # The number of records that have been given a path.
        self.count = 0
        self._folder_by_class = names.class_folders(class_numbers(stats.classes))
        # The class folders that have an image. None stands for unlabelled images.
        self._used_folders: set[str | None] = set()
        self._column_keys = sorted(
            key for key in stats.features if key.startswith(keys.COLUMN_PREFIX)
        )
        self._columns_path = storage.join(options.output, "columns.csv")
        self._column_rows: list[list[str]] = []
        self._has_class_masks = keys.CLASS_MASK in stats.features
        self._has_splits = {split_named(name) or TRAIN for name in stats.splits} != {TRAIN}

    def assign_paths(self, split: str, records: Iterator[Record]) -> Iterator[tuple[str, Record]]:
        """Yields a new relative path with each record of a split, and collects its annotations.

        After the last record, this writes the split's COCO files, if that is the format.
        """
        coco = CocoFiles(self._stats) if self._is_coco else None
        for record in records:
            path = self._paths.new(self._path_parts(record, split))
            self.count += 1
            if coco:
                coco.add(record, path, self.count)
            if self._column_keys:
                self._column_rows.append([path, *(_cell(record, key) for key in self._column_keys)])
            yield path, record
        if coco:
            coco.write(storage.join(self._options.output, "annotations"), split)

    def _path_parts(self, record: Record, split: str) -> list[str]:
        """Returns the folders and the file name for a record's image."""
        image_id = record.id
        # With class masks, the output has an `images` folder and a `masks` folder side by side.
        if self._has_class_masks:
            image_id = image_id.removeprefix("images/")
        if self._is_coco:
            parts = names.safe_parts(image_id)
        else:
            split_folder = None
            if self._has_splits or split_named(image_id.partition("/")[0]):
                split_folder = split
            class_folder = None
            labels = record.labels(self._stats)
            if labels:
                escaped_label = labels[0].encode(errors="backslashreplace").decode()
                class_folder = self._folder_by_class[escaped_label]
            self._used_folders.add(class_folder)
            parts = names.in_class_folders(image_id, split_folder, class_folder)
        if self._has_class_masks:
            return ["images", *parts]
        return parts

    def write_image(self, path_and_record: tuple[str, Record]) -> None:
        """Writes a record's image, painted if `--draw` is set, and its class mask if it has one."""
        path, record = path_and_record
        if self._options.draw:
            files = {path: drawing.paint_annotations(record, self._stats)}
        else:
            files = {path: record.image}
        for mask in record.values(keys.CLASS_MASK):
            stem = posixpath.splitext(path)[0].removeprefix("images/")
            files[f"masks/{stem}.png"] = mask
        for name, data in files.items():
            with storage.writer(storage.join(self._options.output, name), durable=False) as target:
                target.write(data)

    def write_class_names(self) -> str | None:
        """Writes `classes.txt` if the folders alone would give the classes other numbers.

        Returns the file's path, or None if the file is not needed.
        """
        used = sorted(folder for folder in self._used_folders if folder)
        if not used:
            return None
        classes = list(self._folder_by_class)
        folders = list(self._folder_by_class.values())
        if used == classes == folders and not any(folder.isdecimal() for folder in used):
            return None
        renamed = [folder for folder in folders if folder not in classes]
        if renamed:
            _log.warning(
                "Classes whose folders have other names: %d, such as %s.", len(renamed), renamed[0]
            )
        path = storage.join(self._options.output, "classes.txt")
        storage.write(path, "".join(f"{folder}\n" for folder in folders).encode())
        return path

    def write_columns(self) -> None:
        """Writes the user's own columns, if any, to `columns.csv`, with a row for each image."""
        if self._column_keys:
            header = ["file", *(key.removeprefix(keys.COLUMN_PREFIX) for key in self._column_keys)]
            write_csv(self._columns_path, [header, *self._column_rows])

    def convert_flags(self, class_names_path: str | None) -> list[str]:
        """Returns the flags with which `convert` turns the files into the same data set again."""
        stats = self._stats
        flags = []
        if self._column_keys:
            # Otherwise `convert` would take columns.csv for the annotations.
            flags += ["--input_format", self._input_format()]
        if stats.target_column:
            flags += ["--table", self._columns_path, "--target_column", stats.target_column]
        if class_names_path:
            flags += ["--class_names", class_names_path]
        kinds = [kind for kind, key in _KEY_BY_KIND.items() if key in stats.features]
        if self._is_coco and _KINDS_ON_REQUEST.intersection(kinds):
            flags += ["--include", ",".join(kinds)]
        if self._has_class_masks:
            flags += ["--class_masks", storage.join(self._options.output, "masks")]
        if stats.image_format == "png":
            flags += ["--image_format", "png"]
        if stats.channels != 3:
            flags += ["--channels", str(stats.channels)]
        if stats.label_offset:
            flags += ["--label_offset", str(stats.label_offset)]
        if self._is_coco and stats.options.get("keep_category_ids"):
            flags += ["--keep_category_ids", "true"]
        if stats.options.get("folds"):
            flags += ["--folds", str(stats.options["folds"])]
        return flags

    def _input_format(self) -> str:
        if self._is_coco:
            return "coco"
        return "folders" if self._stats.classes else "flat"


def _cell(record: Record, key: str) -> str:
    """Returns a key's first value as the text of a CSV cell, or "" if the record has none."""
    values = record.values(key)
    if not values:
        return ""
    if isinstance(values[0], bytes):
        return record.texts(key)[0]
    if isinstance(values[0], float):
        # numpy writes the fewest digits that give the same float32 back.
        return str(np.float32(values[0]))
    return str(values[0])
