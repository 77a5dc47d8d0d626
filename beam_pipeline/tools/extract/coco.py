"""Writes the COCO annotation files of one split."""

import io
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from pycocotools import mask as coco_mask

from beam_pipeline import storage
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.containers import rows
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.image.encode import open_stored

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

    def add(self, record: Record, file_name: str, default_id: int) -> None:
        """Adds an image and its annotations. Its COCO id is its source id, or else `default_id`."""
        width, height = open_stored(record.image).size
        source_ids = record.texts(keys.SOURCE_ID)
        image_id = int(source_ids[0]) if source_ids else default_id
        image = {"id": image_id, "file_name": file_name, "width": width, "height": height}
        self._append(_IMAGES, image)
        labels = ({"category_id": self._category_id(name)} for name in record.labels(self._stats))
        objects = self._objects(record) if keys.OBJECT_LABEL in record.features else ()
        captions = ({"caption": text} for text in record.texts(keys.CAPTION))
        lists = [(self._label_list, labels), (_INSTANCES, objects), (_CAPTIONS, captions)]
        for list_name, annotations in lists:
            for annotation in annotations:
                annotation_id = self._list_lengths[list_name] + 1
                self._append(list_name, {"id": annotation_id, "image_id": image_id, **annotation})

    def _category_id(self, class_name: str) -> int:
        escaped_name = class_name.encode(errors="backslashreplace").decode()
        return self._category_ids[self._index_by_class[escaped_name]]

    def _objects(self, record: Record) -> Iterator[dict[str, Any]]:
        """Yields a COCO annotation, without its ids, for each object of a record."""
        objects = rows.to_row(record.features, self._index_by_class, True)["objects"]
        for index, box in enumerate(objects["bbox"]):
            annotation = {
                "category_id": objects["category_id"][index],
                "bbox": box,
                "area": objects["area"][index],
                "iscrowd": objects["is_crowd"][index],
            }
            if objects["difficult"][index]:
                annotation["difficult"] = 1
            if objects["mask"]:
                mask = np.asarray(open_stored(objects["mask"][index]))
                rle = coco_mask.encode(np.asfortranarray(mask))
                annotation["segmentation"] = {"size": rle["size"], "counts": rle["counts"].decode()}
            if objects["keypoints"]:
                # Each keypoint is three numbers: x, y and an integer visibility.
                points = objects["keypoints"][index]
                visibilities = list(map(int, points[2::3]))
                points[2::3] = visibilities
                annotation["keypoints"] = points
                annotation["num_keypoints"] = sum(map(bool, visibilities))
            yield annotation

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
