"""What reading and selecting learn beside the samples themselves.

Each class is bounded in size, and merged in any order with the same result.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

_MOST_WARNINGS, _MOST_READINGS = 20, 8
# Keys that have an example, and a warning of their own.
NOT_ANNOTATED, NOT_LISTED = "image without annotation", "image in no list"
NO_IMAGE, UNUSED_MASK = "annotation without image", "unused mask"
IN_TWO_SPLITS = "image_in_two_splits"
LABELLED_TWICE, OUTSIDE_ROOT = "labelled twice", "outside the root"
DIVIDED_GROUP = "divided group"
LOOSE_IMAGE, REFUSED_MEMBER, REPEATED_NAME = (
    "picture beside containers",
    "unsafe member",
    "repeated name",
)
TASK_NOT_ANNOTATED = "task without annotation"
ENCODED_AS = "encoded as "
# What else a `Tally` counts.
IMAGE_KEPT, NO_SIDECAR = "image kept", "image without annotation file"
SHAPE_KEPT, SHAPE_LEFT_OUT = "shape kept", "shape left out"
UNREAD_FILE, UNREAD_LIST = "unread annotation file", "unread list"
SPLIT_WITHOUT_IMAGES = "annotated split without images"


@dataclass
class SourceMetadata:
    """What the input declares."""

    input_formats: set[str] = field(default_factory=set)
    # The place of each class, used or not.
    declared_classes: dict[str, int] = field(default_factory=dict)
    # The ids that it gives to each class.
    category_ids: set[tuple[str, str]] = field(default_factory=set)
    # The list of keypoints of each file.
    keypoint_names: set[tuple[str, ...]] = field(default_factory=set)
    # For each keypoint, the one that it becomes in a mirror.
    keypoint_mirrors: tuple[int, ...] = ()
    # How a few of its paths were read, for `plan` to show.
    readings: list[str] = field(default_factory=list)

    @classmethod
    def declaring(cls, classes: Iterable[str]) -> Self:
        return cls(declared_classes={name: n for n, name in enumerate(dict.fromkeys(classes))})

    def merge(self, other: Self) -> None:
        self.keypoint_mirrors = max(self.keypoint_mirrors, other.keypoint_mirrors)
        self.input_formats |= other.input_formats
        self.readings = sorted({*self.readings, *other.readings})[:_MOST_READINGS]
        for name, place in other.declared_classes.items():
            self.declared_classes[name] = min(place, self.declared_classes.get(name, place))
        self.category_ids |= other.category_ids
        self.keypoint_names |= other.keypoint_names


class IgnoredFile(NamedTuple):
    path: str
    reason: str


class Tally(NamedTuple):
    """Something that is counted for each input, so that `losses` can judge each on its own."""

    input: str
    what: str
    split: str | None = None


@dataclass
class Diagnostics:
    """What a user should hear."""

    # Files that nothing was taken from, by reason or by kind.
    ignored: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    repairs: Counter[str] = field(default_factory=Counter)
    # Images that are written as the input has them, though that may be a mistake.
    suspicious: Counter[str] = field(default_factory=Counter)
    # The first image for some of the keys above.
    examples: dict[str, str] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)
    # Those that `ignored` counts. `merge` leaves them behind, and they are listed on their own.
    ignored_files: list[IgnoredFile] = field(default_factory=list)
    tallies: Counter[Tally] = field(default_factory=Counter)
    # The first file for some of the tallies.
    tally_examples: dict[Tally, str] = field(default_factory=dict)

    def tally(
        self, input: str, what: str, split: str | None = None, *, count: int = 1, example: str = ""
    ) -> None:
        """Adds to one of an input's tallies."""
        key = Tally(input, what, split)
        self.tallies[key] += count
        if example:
            self.tally_examples[key] = min(example, self.tally_examples.get(key, example))

    def ignore(self, reason: str, path: str) -> None:
        self.count(self.ignored, reason, path)
        self.ignored_files.append(IgnoredFile(path, reason))

    @classmethod
    def ignoring(cls, reason: str, path: str) -> Self:
        (made := cls()).ignore(reason, path)
        return made

    def count(self, counts: Counter[str], key: str, example: str) -> None:
        """`counts` is one of its own."""
        counts[key] += 1
        self.examples[key] = min(example, self.examples.get(key, example))

    def merge(self, other: Self) -> None:
        self.suspicious.update(other.suspicious)
        self.ignored.update(other.ignored)
        self.dropped.update(other.dropped)
        self.repairs.update(other.repairs)
        for key, example in other.examples.items():
            self.examples[key] = min(example, self.examples.get(key, example))
        for tally, count in other.tallies.items():
            self.tally(*tally, count=count, example=other.tally_examples.get(tally, ""))
        self.warnings = set(sorted(self.warnings | other.warnings)[:_MOST_WARNINGS])


ScanNote = SourceMetadata | Diagnostics


@dataclass
class ScanResult:
    metadata: SourceMetadata = field(default_factory=SourceMetadata)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)

    def add(self, note: ScanNote) -> None:
        if isinstance(note, SourceMetadata):
            self.metadata.merge(note)
        else:
            self.diagnostics.merge(note)

    def merge(self, other: Self) -> None:
        self.add(other.metadata)
        self.add(other.diagnostics)
