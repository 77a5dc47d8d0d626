"""The COCO files of one split, gathered on disk so that their size does not matter."""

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

_IMAGES, _INSTANCES, _LABELS, _CAPTIONS = "images", "instances", "labels", "captions"


class CocoFiles:
    def __init__(self, stats: Stats) -> None:
        self._stats, self._places = stats, rows.class_numbers(stats.classes)
        self._ids = stats.object_ids or range(1, len(stats.classes) + 1)
        self._lists: dict[str, IO[bytes]] = {
            name: tempfile.TemporaryFile()  # noqa: SIM115
            for name in (_IMAGES, _INSTANCES, _LABELS, _CAPTIONS)
        }
        # COCO's own tools expect a box on every instance, so beside boxes, labels get a file.
        self._labels_go_to = _LABELS if keys.OBJECT_LABEL in stats.features else _INSTANCES
        self._counts: Counter[str] = Counter()

    def add(self, record: Record, file_name: str, number: int) -> None:
        """`number` is its id if it has no source id."""
        width, height = open_stored(record.image).size
        number = int(next(iter(record.texts(keys.SOURCE_ID)), number))
        self._add(_IMAGES, {"id": number, "file_name": file_name, "width": width, "height": height})
        labels = ({"category_id": self._category(name)} for name in record.labels(self._stats))
        objects = self._objects(record) if keys.OBJECT_LABEL in record.features else ()
        captions = ({"caption": text} for text in record.texts(keys.CAPTION))
        lists = (self._labels_go_to, labels), (_INSTANCES, objects), (_CAPTIONS, captions)
        for name, items in lists:
            for item in items:
                self._add(name, {"id": self._counts[name] + 1, "image_id": number, **item})

    def _category(self, name: str) -> int:
        return self._ids[self._places[name.encode(errors="backslashreplace").decode()]]

    def _objects(self, record: Record) -> Iterator[dict[str, Any]]:
        objects = rows.to_row(record.features, self._places, True)["objects"]
        for n, box in enumerate(objects["bbox"]):
            item = {
                "category_id": objects["category_id"][n],
                "bbox": box,
                "area": objects["area"][n],
            }
            item |= {"iscrowd": objects["is_crowd"][n]} | (
                {"difficult": 1} if objects["difficult"][n] else {}
            )
            if objects["mask"]:
                mask = np.asarray(open_stored(objects["mask"][n]))
                runs = coco_mask.encode(np.asfortranarray(mask))
                item["segmentation"] = {"size": runs["size"], "counts": runs["counts"].decode()}
            if objects["keypoints"]:
                points = objects["keypoints"][n]
                points[2::3] = map(int, points[2::3])
                item |= {"keypoints": points, "num_keypoints": sum(map(bool, points[2::3]))}
            yield item

    def _add(self, name: str, item: dict[str, Any]) -> None:
        self._lists[name].write(b",\n" * bool(self._counts[name]) + json.dumps(item).encode())
        self._counts[name] += 1

    def write(self, folder: str, split: str) -> None:
        stats = self._stats
        points = {"keypoints": stats.keypoint_names} if stats.keypoint_names else {}
        categories = [
            {"id": n, "name": c} | points for n, c in zip(self._ids, self._places, strict=True)
        ]
        has_captions = keys.CAPTION in stats.features
        is_needed = {
            _INSTANCES: bool(categories) or not has_captions,
            _LABELS: self._counts[_LABELS] > 0,
            _CAPTIONS: has_captions,
        }
        for kind in (kind for kind in is_needed if is_needed[kind]):
            with storage.writer(storage.join(folder, f"{kind}_{split}.json")) as file:
                declared = {"info": {}, "categories": [] if kind == _CAPTIONS else categories}
                file.write(json.dumps(declared)[:-1].encode())
                for key, name in (("images", _IMAGES), ("annotations", kind)):
                    file.write(f',\n"{key}": [\n'.encode())
                    self._lists[name].seek(0, io.SEEK_SET)
                    shutil.copyfileobj(self._lists[name], file)
                    file.write(b"]")
                file.write(b"}\n")
        for each in self._lists.values():
            each.close()
