"""Lays out the extracted images and their annotations as files, in one of the three formats."""

import itertools
import logging
import posixpath
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.config.tools import ExtractOptions
from beam_pipeline.dataset import columns, keys
from beam_pipeline.dataset.containers.rows import class_numbers
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import image_formats, tables
from beam_pipeline.sample.split_names import TRAIN, split_named
from beam_pipeline.threads import look_ahead
from beam_pipeline.tools.extract import names, side_files, yolo
from beam_pipeline.tools.extract.coco import CocoFiles
from beam_pipeline.tools.extract.images import ExtractedImage

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# An original may have tens of megabytes, so `storage.parallel_map` would hold too many.
_IMAGES_AT_ONCE = 32


class FileWriter:
    """A writer of the images, masks, annotations and side files of one extraction.

    `output_format` is "folders", "coco" or "yolo", and `rows` has the ids of all images to come.
    """

    def __init__(
        self, options: ExtractOptions, stats: Stats, output_format: str, rows: pa.Table
    ) -> None:
        self._output = options.output
        self._stats = stats
        self._format = output_format
        self._yolo = None
        if output_format == "yolo":
            self._yolo = yolo.YoloLabels(options.folder, stats, options.shapes)
        self._paths = names.Paths()
        self._count = 0
        user_keys = columns.user_keys(stats).values()
        self._table = side_files.Table([key.removeprefix(keys.COLUMN_PREFIX) for key in user_keys])
        self._details = side_files.Details()
        self._folder_by_class = names.class_folders(class_numbers(stats.classes))
        # The class folders that have an image. None stands for unlabelled images.
        self._used_folders: set[str | None] = set()
        self._used_splits: set[str] = set()
        self._used_formats: set[str] = set()
        self._has_class_masks = keys.CLASS_MASK in stats.features
        self._has_written_mask = False
        # Which of "masks" and "keypoints" any object has had. `convert` reads them on request.
        self.shape_kinds: set[str] = set()
        has_held_out = any(output_split(name) != TRAIN for name in stats.splits)
        first_folders = (image_id.partition("/")[0] for image_id in tables.values(rows["id"]))
        self._has_split_folders = has_held_out or all(map(split_named, first_folders))

    def write_images(self, images: Iterable[ExtractedImage]) -> Iterator[None]:
        """Writes the files of each image on several threads, and yields once for each image.

        The images of one split must come together, and so must those of all folds.
        """
        return in_threads(self._write_files, self._files_of_images(images))

    def _write_files(self, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            with storage.writer(storage.join(self._output, name), durable=False) as target:
                target.write(data)

    def _files_of_images(self, images: Iterable[ExtractedImage]) -> Iterator[dict[str, bytes]]:
        """Yields the files of each image by their paths, and writes each split's COCO files."""
        for split, of_split in itertools.groupby(images, lambda image: output_split(image.split)):
            self._used_splits.add(split)
            coco = CocoFiles(self._stats) if self._format == "coco" else None
            for image in of_split:
                image_format = str(image_formats.format_of(image.data))
                self._used_formats.add(image_format)
                path = self._paths.new(self._path_parts(image, split), image_format)
                self._count += 1
                if coco:
                    coco.add(image, path, self._count)
                yield self._files_of(image, path)
            if coco:
                coco.write(storage.join(self._output, "annotations"), split)

    def _path_parts(self, image: ExtractedImage, split: str) -> list[str]:
        """Returns the folders and the file name for an image."""
        if self._yolo:
            # Labelling tools expect one folder of images for each split.
            return ["images", yolo.SPLIT_FOLDERS[split], names.safe_parts(image.id)[-1]]
        image_id = image.id
        # With class masks, the output has an `images` folder and a `masks` folder side by side.
        if self._has_class_masks:
            image_id = image_id.removeprefix("images/")
        if self._format == "coco":
            parts = names.safe_parts(image_id)
        else:
            class_folder = self._folder_by_class[image.labels[0]] if image.labels else None
            self._used_folders.add(class_folder)
            split_folder = split if self._has_split_folders else None
            parts = names.in_class_folders(image_id, split_folder, class_folder)
        if self._has_class_masks:
            return ["images", *parts]
        return parts

    def _files_of(self, image: ExtractedImage, path: str) -> dict[str, bytes]:
        """Returns an image's own files, and notes for the side files what those do not hold."""
        files = {path: image.data}
        stem = posixpath.splitext(path)[0].removeprefix("images/")
        details: dict[str, Any] = {}
        if image.class_mask:
            files[f"masks/{stem}.png"] = image.class_mask
            self._has_written_mask = True
        elif self._has_class_masks:
            details["class_mask"] = False

        for instance in image.objects:
            if instance.mask:
                self.shape_kinds.add("masks")
            if instance.keypoints:
                self.shape_kinds.add("keypoints")
        lines: list[str | None] = [None] * len(image.objects)
        if self._yolo:
            lines = [self._yolo.line(instance, image.size) for instance in image.objects]
            files[f"labels/{stem}.txt"] = "".join(f"{line}\n" for line in lines if line).encode()
            if image.labels:
                details["labels"] = image.labels
        if self._format != "coco" and image.captions:
            details["captions"] = image.captions
        if self._format != "coco" and image.objects:
            details["objects"] = list(map(side_files.exact_object, image.objects, lines))
        self._details.add(path, image, details)
        self._table.add(path, image)
        return files

    def finish(self) -> dict[str, Any]:
        """Writes the files about all images, and returns the flags that state the layout."""
        flags: dict[str, Any] = {"input_format": self._format}
        if self._has_written_mask:
            flags["class_masks"] = storage.join(self._output, "masks")
            # Otherwise, masks that hold only 0 and padding would be taken for black and white.
            flags["mask_values"] = "255=255"
        header = self._header()
        if self._format == "folders":
            flags["path_pattern"] = self._path_patterns()
            class_names_path = self._write_class_names()
            if class_names_path and not header:
                flags["class_names"] = class_names_path
        if self._yolo:
            self._yolo.write_yaml(self._output, self._used_splits)
            for image_format in sorted(self._used_formats & yolo.UNREAD_FORMATS):
                _log.warning("Ultralytics will pass over the %s files.", image_format)
        # COCO has the source ids, and plain class folders get theirs from the order of the images.
        # The table also tells `convert` that any masks and attached columns are of `extract`.
        has_source_ids = self._format == "coco" or not header
        has_more_files = self._has_class_masks or bool(self._stats.attached)
        self._table.write(self._output, always=has_more_files or not has_source_ids)
        self._details.write(self._output, header)
        return flags

    def _header(self) -> dict[str, Any]:
        """Returns the first line of `details.jsonl`, or {} if the other files say it all.

        That line holds the facts about classes and keypoints for which the output format has no
        place, such as the category ids of a YOLO folder. A conversion of the files restores them.
        """
        stats = self._stats
        keypoints = {
            "keypoint_names": stats.keypoint_names,
            "keypoint_mirrors": stats.keypoint_mirrors,
        }
        if self._format == "coco":
            return keypoints if stats.keypoint_mirrors else {}
        classes = list(self._folder_by_class)
        folders = list(self._folder_by_class.values())
        header: dict[str, Any] = {"classes": classes, "category_ids": stats.object_ids, **keypoints}
        if self._yolo:
            return header | {"flip_idx": self._yolo.flip_idx}
        # `classes.txt` cannot hold a name with spaces around it.
        if stats.object_ids or classes != [folder.strip() for folder in folders]:
            return header | {"folders": folders}
        return {}

    def _path_patterns(self) -> list[str]:
        """Returns the patterns of the class folders, whose names could mislead the detection."""
        start = "images/" if self._has_class_masks else ""
        if self._has_split_folders:
            start += "{split}/"
        patterns = []
        if self._used_folders - {None}:
            patterns.append(start + "{label}/**")
        if None in self._used_folders:
            patterns.append(start + "*")
        return patterns

    def _write_class_names(self) -> str | None:
        """Writes `classes.txt` if the folders alone would give the classes other numbers.

        Returns the file's path, or None if the file is not needed.
        """
        used = sorted(folder for folder in self._used_folders if folder)
        folders = list(self._folder_by_class.values())
        has_numbers = any(folder.removeprefix("-").isdecimal() for folder in used)
        if not used or (used == folders and not has_numbers):
            return None
        path = storage.join(self._output, "classes.txt")
        storage.write(path, "".join(f"{folder}\n" for folder in folders).encode())
        return path


def in_threads(call: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Yields `call(item)` for each item in order, with only a few images in memory at a time."""
    with ThreadPoolExecutor(_IMAGES_AT_ONCE) as pool:
        for future in look_ahead(lambda item: pool.submit(call, item), items, _IMAGES_AT_ONCE):
            yield future.result()


def output_split(split: str) -> str:
    """Returns the split to write under. No output format has folds, so they count as training."""
    return split_named(split) or TRAIN
