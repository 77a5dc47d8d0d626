"""Writes the COCO annotation files of one split."""

import io
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from beam_pipeline import storage
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.containers import rows
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import Box, masks
from beam_pipeline.sample.geometry import Size
from beam_pipeline.tools.extract.images import (
    ExtractedImage,
    all_keypoints,
    draw_whole,
    run_lengths,
    segmentation_of,
)

# The lists that are collected. Each list of annotations becomes a file with that name.
_IMAGES = "images"
_INSTANCES = "instances"
_LABELS = "labels"
_CAPTIONS = "captions"


class CocoFiles:
    """A collector of one split's images and annotations, which writes them as COCO files.

    The JSON lists are collected in temporary files, so their size does not matter.
    """

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._index_by_class = rows.class_numbers(stats.classes)
        self._category_ids = stats.object_ids or range(1, len(stats.classes) + 1)
        self._list_files: dict[str, IO[bytes]] = {
            name: tempfile.TemporaryFile()  # noqa: SIM115
            for name in (_IMAGES, _INSTANCES, _LABELS, _CAPTIONS)
        }
        self._list_lengths: Counter[str] = Counter()
        # COCO's own tools expect a box on every instance. So if there are boxes, the image labels
        # go into a file of their own.
        self._label_list = _LABELS if keys.OBJECT_LABEL in stats.features else _INSTANCES

    def add(self, image: ExtractedImage, file_name: str, default_id: int) -> None:
        """Adds an image and its annotations. Its COCO id is its source id, or else `default_id`."""
        image_id = default_id if image.source_id is None else image.source_id
        width, height = image.size
        entry = {"id": image_id, "file_name": file_name, "width": width, "height": height}
        self._append(_IMAGES, entry)
        labels = ({"category_id": self._category_id(name)} for name in image.labels)
        objects = (self._annotation(instance, image.size) for instance in image.objects)
        captions = ({"caption": text} for text in image.captions)
        lists: list[tuple[str, Iterable[dict[str, Any]]]] = [
            (self._label_list, labels),
            (_INSTANCES, objects),
            (_CAPTIONS, captions),
        ]
        for list_name, annotations in lists:
            for annotation in annotations:
                annotation_id = self._list_lengths[list_name] + 1
                self._append(list_name, {"id": annotation_id, "image_id": image_id, **annotation})

    def _category_id(self, class_name: str) -> int:
        return self._category_ids[self._index_by_class[class_name]]

    def _annotation(self, instance: Box, size: Size) -> dict[str, Any]:
        """Returns the COCO annotation of an object, without its ids."""
        scale = size if instance.relative else (1, 1)
        x0, y0, x1, y1 = _scaled(instance.box, scale)
        left, right = sorted((x0, x1))
        top, bottom = sorted((y0, y1))
        width = _length(left, right)
        height = _length(top, bottom)
        annotation = {
            "category_id": self._category_id(instance.label),
            "bbox": [left, top, width, height],
            "area": width * height if instance.area is None else instance.area,
            "iscrowd": int(instance.crowd),
        }
        if instance.difficult:
            annotation["difficult"] = 1
        if instance.mask:
            segmentation = segmentation_of(instance)
            if isinstance(segmentation, list):
                segmentation = [_scaled(polygon, scale) for polygon in segmentation]
            annotation["segmentation"] = segmentation
            if instance.area is None:
                annotation["area"] = _area_of(segmentation, size)
        elif keys.OBJECT_MASK in self._stats.features:
            # COCO's own tools expect a mask on every instance.
            annotation["segmentation"] = run_lengths([size.width * size.height], size)
        if instance.area is None:
            annotation["computed_area"] = 1
        if self._stats.keypoint_names:
            keypoints: list[float] = []
            for x, y, visibility in all_keypoints(instance, self._stats):
                keypoints += [*_scaled((x, y), scale), visibility]
            annotation["keypoints"] = keypoints
            annotation["num_keypoints"] = sum(map(bool, keypoints[2::3]))
        return annotation

    def _append(self, list_name: str, item: dict[str, Any]) -> None:
        """Appends an item as JSON to the file that holds one of the lists."""
        separator = b",\n" if self._list_lengths[list_name] else b""
        self._list_files[list_name].write(separator + json.dumps(item).encode())
        self._list_lengths[list_name] += 1

    def write(self, folder: str, split: str) -> None:
        """Writes each file that is needed, such as `instances_train.json`, and closes the lists."""
        categories = self._categories()
        has_captions = keys.CAPTION in self._stats.features
        if categories or not has_captions:
            self._write_file(folder, split, _INSTANCES, categories)
        if self._list_lengths[_LABELS]:
            self._write_file(folder, split, _LABELS, categories)
        if has_captions:
            self._write_file(folder, split, _CAPTIONS, categories=[])
        for list_file in self._list_files.values():
            list_file.close()

    def _categories(self) -> list[dict[str, Any]]:
        """Returns COCO's `categories` list, with each class's id, name and any keypoint names."""
        categories = []
        for category_id, name in zip(self._category_ids, self._index_by_class, strict=True):
            category = {"id": category_id, "name": name}
            if self._stats.keypoint_names:
                category["keypoints"] = self._stats.keypoint_names
            categories.append(category)
        return categories

    def _write_file(
        self, folder: str, split: str, annotation_list: str, categories: list[dict[str, Any]]
    ) -> None:
        """Writes `<annotation_list>_<split>.json` with the categories, images and annotations."""
        with storage.writer(storage.join(folder, f"{annotation_list}_{split}.json")) as file:
            header = json.dumps({"info": {}, "categories": categories})
            # The object stays open, so that the two long lists can be copied into it.
            file.write(header.removesuffix("}").encode())
            for key, list_name in (("images", _IMAGES), ("annotations", annotation_list)):
                file.write(f',\n"{key}": [\n'.encode())
                self._list_files[list_name].seek(0, io.SEEK_SET)
                shutil.copyfileobj(self._list_files[list_name], file)
                file.write(b"]")
            file.write(b"}\n")


def _scaled(points: Sequence[float], scale: Sequence[int]) -> list[float]:
    """Returns x, y, x, y and so on, multiplied by a width and a height."""
    return [value * scale[index % 2] for index, value in enumerate(points)]


def _length(start: float, end: float) -> float:
    """Returns a box's side, without the stray digits of a subtraction if that loses nothing."""
    rounded = round(end - start, 6)
    return rounded if start + rounded == end else end - start


def _area_of(segmentation: list[list[float]] | dict[str, Any], size: Size) -> float:
    """Returns the number of pixels in a mask."""
    if isinstance(segmentation, dict):
        return sum(masks.decode_runs(segmentation["counts"])[1::2])
    return int(np.count_nonzero(draw_whole(masks.from_polygons(segmentation), size)))
