"""Defines `Schema`, which holds what all records of a data set share."""

import functools
from dataclasses import dataclass, field

from beam_pipeline.sample.class_edits import ClassEdits


@dataclass(frozen=True)
class Schema:
    """The classes, the fit and the kinds of annotation that all records of a data set share."""

    # The class names, in label order.
    classes: tuple[str, ...]
    # Whether an image may have several labels.
    multi_label: bool
    # The value of --fit, with its default resolved.
    fit: str
    # Whether records keep the input's own image numbers, which requires those to be unique.
    keep_source_ids: bool
    # The value of `image/object/class/label` for each class. It is empty if there are no boxes.
    object_ids: tuple[int, ...] = ()
    # Whether objects have masks.
    masks: bool = False
    keypoint_names: tuple[str, ...] = ()
    # The type of each kept table column, as `sample.column_types` names it.
    column_types: dict[str, str] = field(default_factory=dict)
    # For each keypoint, the index of the keypoint that it becomes in a mirrored image.
    keypoint_mirrors: tuple[int, ...] = ()
    class_edits: ClassEdits | None = None
    # Whether images have captions.
    captions: bool = False
    # The new name of each class that was renamed, for `stats.json`.
    renamed_classes: dict[str, str] = field(default_factory=dict)

    @property
    def keypoints(self) -> int:
        """Returns the number of keypoints that each object has."""
        return len(self.keypoint_names)

    @functools.cached_property
    def class_index(self) -> dict[str, int]:
        """Returns each class's index in `classes`, by its name."""
        return {name: index for index, name in enumerate(self.classes)}
