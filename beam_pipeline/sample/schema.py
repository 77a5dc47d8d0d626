"""What every record of a data set shares."""

import functools
from dataclasses import dataclass, field

from beam_pipeline.sample.class_edits import ClassEdits


@dataclass(frozen=True)
class Schema:
    classes: tuple[str, ...]
    multi_label: bool
    fit: str
    keep_source_ids: bool
    # The value of `image/object/class/label` for each class; empty without boxes.
    object_ids: tuple[int, ...] = ()
    masks: bool = False
    keypoint_names: tuple[str, ...] = ()
    column_types: dict[str, str] = field(default_factory=dict)
    keypoint_mirrors: tuple[int, ...] = ()
    class_edits: ClassEdits | None = None
    captions: bool = False
    # This is for `stats.json`.
    renamed_classes: dict[str, str] = field(default_factory=dict)

    @property
    def keypoints(self) -> int:
        return len(self.keypoint_names)

    @functools.cached_property
    def class_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes)}
