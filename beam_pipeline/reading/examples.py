"""Checks the options that say how records become examples, and decides their defaults.

The numpy reader and the TensorFlow reader both follow the resulting recipes.
"""

import logging
import math
import numbers
from typing import Any

from beam_pipeline.config.augmentations import Augmentations, parse_augment
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import UsageError
from beam_pipeline.reading import fields
from beam_pipeline.reading.augmentations import check_fields
from beam_pipeline.reading.fields import OBJECT_FIELDS, SPATIAL_FIELDS
from beam_pipeline.reading.objects import BoxFormat, parse_box_format
from beam_pipeline.reading.recipe import Recipe
from beam_pipeline.reading.sides import mirror_indices
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.reading.stored import StoredSet, fixed_size

_log = logging.getLogger(__name__)


def default_fit(stats: Stats) -> str:
    """Returns how to resize a data set's images to another aspect ratio, if the user does not say.

    If the conversion padded or stretched, so does the reader. Otherwise it crops, unless that could
    cut off an annotated object, in which case it pads.
    """
    conversion_fit = stats.options.get("fit")
    if conversion_fit in ("pad", "stretch"):
        return conversion_fit
    if SPATIAL_FIELDS & set(fields.available(stats)):
        return "pad"
    return "crop"


def _mirrored_keypoints(stats: Stats) -> list[int] | None:
    """Returns, for each keypoint, the index of the keypoint that it becomes in a mirrored image.

    If there are several keypoints and no known pairs, this logs a warning and returns None.
    """
    if stats.keypoint_mirrors:
        return stats.keypoint_mirrors
    names = stats.keypoint_names
    mirrors = mirror_indices(names)
    has_no_pairs = mirrors == sorted(mirrors)
    if len(names) > 1 and has_no_pairs:
        _log.warning(
            "The images are not flipped, because the keypoints' left and right pairs are unknown. "
            "To flip them, name the pairs left_... and right_..., or give a YOLO set its flip_idx."
        )
        return None
    return mirrors


class Preparation:
    """The options that say how records become examples. Invalid options raise a `UsageError`.

    Attributes:
        source: The records to read. If only a window of each image is kept, they may be of a
            larger stored size than the given source's, so a `Feed` must take these.
        names: The fields that come from each record. The source has those of the manifest.
        unpadded: Those of the fields that hold only each image's own objects.
        recipes: A recipe for each data set of the source.
    """

    source: RecordSource
    names: tuple[str, ...]
    unpadded: tuple[str, ...]
    augmentations: Augmentations
    crop_fraction: float
    recipes: list[Recipe]

    def __init__(
        self,
        source: RecordSource,
        names: tuple[str, ...],
        channels: int | None,
        fit: str | None,
        augment: Any = (),
        crop_fraction: float = 1.0,
        *,
        box_format: str | None = None,
        pad_objects: bool = True,
    ) -> None:
        if channels not in (None, 1, 3, 4):
            raise UsageError(f"channels must be 1, 3 or 4, not {channels}.")
        if fit not in (None, "crop", "pad", "stretch"):
            raise UsageError(f"fit must be crop, pad or stretch, not {fit}.")
        if not isinstance(crop_fraction, numbers.Real) or not 0 < crop_fraction <= 1:
            raise UsageError(f"crop_fraction must be above 0 and at most 1, not {crop_fraction!r}.")
        record_fields = source.record_fields()
        self.names = tuple(name for name in names if name in record_fields)
        self.source = source.with_columns([name for name in names if name not in record_fields])
        self.augmentations = parse_augment(augment)
        self.crop_fraction = float(crop_fraction)
        check_fields(self.augmentations, self.names, self.source.columns)
        self.unpadded = ()
        if not pad_objects:
            self.unpadded = tuple(name for name in self.names if name in OBJECT_FIELDS)
        self._box_format: BoxFormat = parse_box_format(box_format)
        has_coordinates = "boxes" in self.names or "keypoints" in self.names
        if self._box_format.in_pixels and has_coordinates and not self._decodes_images:
            raise UsageError(
                f"{source.name} holds features and no images, so its boxes have no size in "
                f"pixels.\nPass box_format='rel_{box_format}'."
            )

        chosen = self.augmentations
        has_window = chosen.crop or chosen.resized_crop or crop_fraction != 1
        if has_window or chosen.mixes:
            self.check_one_shape()
        if self._decodes_images:
            self.source = self.source.for_windows(self._window_share)
        self.recipes = [self._recipe(stored, channels, fit) for stored in self.source.sets]

    @property
    def _decodes_images(self) -> bool:
        """Returns whether images are decoded, either for themselves or to move annotations."""
        if "image" in self.names:
            return True
        has_images = not self.source.sets[0].stats.feature_map
        return has_images and bool(SPATIAL_FIELDS & set(self.names))

    @property
    def _window_share(self) -> float:
        """Returns the share of each side for which the stored size should have enough pixels."""
        resized_crop = self.augmentations.resized_crop
        if resized_crop:
            mean_area = sum(resized_crop.scale) / 2
            return max(0.01, math.sqrt(mean_area))
        # The stored size decides the order of the records, so for "crop" it must never change.
        if self.augmentations.crop:
            return 1
        return self.crop_fraction

    def check_one_shape(self) -> None:
        """Raises a `UsageError` if the decoded images would differ in size."""
        if self._decodes_images and not self.source.size:
            raise UsageError(
                f"The images in {self.source.name} differ in size, so they cannot be batched or "
                "cropped.\nPass image_size, as in image_size=224."
            )

    def _recipe(self, stored: StoredSet, channels: int | None, fit: str | None) -> Recipe:
        stats = stored.stats
        chosen = self.augmentations
        mirrors = None
        if "keypoints" in self.names and (chosen.flip or chosen.flip_vertical):
            mirrors = _mirrored_keypoints(stats)
            if mirrors is None:
                # A flip would put keypoints on the wrong side.
                chosen = chosen.without("flip", "flip_vertical")
        return Recipe(
            stats=stats,
            vocabulary=self.source.vocabulary,
            parsed_names=self._fields_to_parse(),
            stored=fixed_size(stats, stored.size),
            size=self.source.size,
            channels=channels or self.source.sets[0].stats.channels,
            fit=fit or default_fit(stats),
            crop_fraction=self.crop_fraction,
            augmentations=chosen,
            keypoint_mirrors=mirrors or list(range(len(stats.keypoint_names))),
            box_format=self._box_format,
        )

    def _fields_to_parse(self) -> tuple[str, ...]:
        """Returns the requested fields, and any others that decoding needs."""
        names = list(self.names)
        if self._decodes_images:
            names.append("image")
            if "box_labels" in names:
                # When a crop loses a box, the box's label is dropped too.
                names.append("boxes")
        if self.unpadded:
            # The boxes tell the objects from the padding.
            names.append("boxes")
        return tuple(dict.fromkeys(names))
