"""Writes the label lines and the `data.yaml` that Ultralytics trains on."""

import logging
from collections.abc import Collection

import numpy as np
import yaml

from beam_pipeline import storage
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.containers.rows import class_numbers
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import UsageError
from beam_pipeline.reading.sides import mirror_indices
from beam_pipeline.sample import Box, masks
from beam_pipeline.sample.frames import Frame
from beam_pipeline.sample.geometry import Size
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION
from beam_pipeline.sources.formats import extracted
from beam_pipeline.tools.extract import outlines
from beam_pipeline.tools.extract.images import all_keypoints, draw_whole

_log = logging.getLogger(__name__)

# Ultralytics' name for each split, which is also the name of its folders.
SPLIT_FOLDERS = {TRAIN: "train", VALIDATION: "val", TEST: "test"}
# Ultralytics passes over images in these formats without a word.
UNREAD_FORMATS = {"GIF", "PPM"}
# A box with a shorter side, as a share of the image, would be written with no area.
_SHORTEST_SIDE = 2e-6


class YoloLabels:
    """A maker of the label lines and the YAML file for one data set.

    `shapes` is the value of `--shapes`. The constructor raises a `UsageError` if the data set in
    `folder` has no such shapes.
    """

    def __init__(self, folder: str, stats: Stats, shapes: str | None) -> None:
        key_by_shapes = {
            "keypoints": keys.KEYPOINT_X,
            "polygons": keys.OBJECT_MASK,
            "boxes": keys.OBJECT_LABEL,
        }
        held = [name for name, key in key_by_shapes.items() if key in stats.features]
        if not held:
            raise UsageError(
                f"{folder} has no boxes, which --format yolo needs.\n"
                "Ultralytics trains a classifier on --format folders."
            )
        if shapes and shapes not in held:
            raise UsageError(f"{folder} has no {shapes}.\nChoose --shapes from {', '.join(held)}.")
        self._shapes = shapes or held[0]
        self._stats = stats
        self._index_by_class = class_numbers(stats.classes)
        # For each keypoint in a line, the one that it becomes when the image is mirrored.
        self.flip_idx: list[int] = []
        if self._shapes == "keypoints":
            self.flip_idx = stats.keypoint_mirrors or mirror_indices(stats.keypoint_names)

    def line(self, instance: Box, size: Size) -> str | None:
        """Returns an object's line, or None for a crowd or a box that covers none of the image.

        A crowd would be learnt as one large object, so Ultralytics' own converter omits it too.
        """
        frame = Frame(size)
        left, top, right, bottom = (min(max(side, 0), 1) for side in frame.box(instance))
        if instance.crowd or min(right - left, bottom - top) < _SHORTEST_SIDE:
            return None
        if self._shapes == "polygons":
            rectangle = [left, top, right, top, right, bottom, left, bottom]
            words = _as_words(_polygon(instance, frame) or rectangle)
        else:
            words = _as_words([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
        if self._shapes == "keypoints":
            for x, y, visibility in all_keypoints(instance, self._stats):
                point = frame.point(x, y, instance.relative)
                if visibility and min(point) >= 0 and max(point) <= 1:
                    words += [*_as_words(point), str(visibility)]
                else:
                    words += ["0", "0", "0"]
        return " ".join([str(self._index_by_class[instance.label]), *words])

    def write_yaml(self, folder: str, splits: Collection[str]) -> None:
        """Writes `data.yaml` for the splits that were extracted.

        It has no `path`, so Ultralytics looks beside the file, and the folder can be moved.
        """
        # Ultralytics requires these two keys, even if it only validates.
        settings: dict[str, object] = {"train": None, "val": None}
        for split, name in SPLIT_FOLDERS.items():
            if split in splits:
                settings[name] = f"images/{name}"
        if settings["train"] and not settings["val"]:
            settings["val"] = settings["train"]
            _log.warning(
                "Ultralytics needs validation images, and there are none. So `val` in data.yaml "
                "names the training images, and its scores will be too good."
            )
        settings["names"] = dict(enumerate(self._index_by_class))
        if self._stats.channels == 1:
            settings["channels"] = 1
        if self.flip_idx:
            settings["kpt_shape"] = [len(self.flip_idx), 3]
            settings["flip_idx"] = self.flip_idx
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        storage.write(storage.join(folder, extracted.YOLO_YAML), text.encode())


def _as_words(numbers: Collection[float]) -> list[str]:
    return [f"{number:.6f}" for number in numbers]


def _polygon(instance: Box, frame: Frame) -> list[float]:
    """Returns one polygon around an object's mask in fractions of the image, or [] for no mask."""
    if not instance.mask:
        return []
    shape = masks.parse_mask(instance.mask)
    if isinstance(shape, list):
        scale = frame.size if instance.relative else 1
        parts = [np.reshape(polygon, (-1, 2)) * scale for polygon in shape]
    else:
        parts = outlines.trace(draw_whole(instance.mask, frame.size))
    if not parts:
        return []
    return np.clip(outlines.join(parts) / frame.size, 0, 1).ravel().tolist()
