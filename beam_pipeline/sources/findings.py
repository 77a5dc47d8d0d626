"""What reading and selecting learn beside the samples themselves."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

_MOST_WARNINGS = 20
# Keys that have an example, and a warning of their own.
NOT_ANNOTATED = "image without annotation"
IN_TWO_SPLITS = "image_in_two_splits"


@dataclass
class Notes:
    """Bounded in size, and merged in any order with the same result."""

    input_formats: set[str] = field(default_factory=set)
    # Files that are no images, by kind.
    ignored: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    repairs: Counter[str] = field(default_factory=Counter)
    # The place of each class that the input declares, used or not.
    declared_classes: dict[str, int] = field(default_factory=dict)
    # The ids that the input gives to each class.
    category_ids: set[tuple[str, str]] = field(default_factory=set)
    # Each list of keypoints that a file declares.
    keypoint_names: set[tuple[str, ...]] = field(default_factory=set)
    # The first image for some of the keys of `ignored` and `repairs`.
    examples: dict[str, str] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)

    def merge(self, other: Self) -> None:
        self.input_formats |= other.input_formats
        self.ignored.update(other.ignored)
        self.dropped.update(other.dropped)
        self.repairs.update(other.repairs)
        for name, place in other.declared_classes.items():
            self.declared_classes[name] = min(place, self.declared_classes.get(name, place))
        self.category_ids |= other.category_ids
        self.keypoint_names |= other.keypoint_names
        for key, example in other.examples.items():
            self.examples[key] = min(example, self.examples.get(key, example))
        self.warnings = set(sorted(self.warnings | other.warnings)[:_MOST_WARNINGS])
