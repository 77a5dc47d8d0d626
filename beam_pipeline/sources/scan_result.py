"""What the pipeline learns about an input besides its images: metadata, counts and warnings.

Every class here stays small however large the input is. Merging gives the same result in any order.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

_MAX_WARNINGS = 20
_MAX_READINGS = 8

# Keys for the counters of `Diagnostics`. Each is stored with an example, and has its own warning.
NOT_ANNOTATED = "image without annotation"
NOT_LISTED = "image in no list"
NO_IMAGE = "annotation without image"
UNUSED_MASK = "unused mask"
IN_TWO_SPLITS = "image_in_two_splits"
OUTSIDE_PATTERN = "outside the path pattern"
LABELLED_TWICE = "labelled twice"
DIVIDED_GROUP = "divided group"
LOOSE_IMAGE = "picture beside containers"
REFUSED_MEMBER = "unsafe member"
REPEATED_NAME = "repeated name"
TASK_NOT_ANNOTATED = "task without annotation"
# The name of an encoding follows this prefix.
ENCODED_AS = "encoded as "

# Values for `Tally.what`. Some of the keys above are tallied too.
IMAGE_KEPT = "image kept"
NO_SIDECAR = "image without annotation file"
SHAPE_KEPT = "shape kept"
SHAPE_LEFT_OUT = "shape left out"
UNREAD_LIST = "unread list"
IN_NO_TABLE = "image in no table"
# The path of a --table follows these prefixes.
IN_TABLE = "image in the table "
STRAY_ROW = "row without image in the table "
SPLIT_WITHOUT_IMAGES = "annotated split without images"


@dataclass
class SourceMetadata:
    """What an input declares about itself, such as its classes and keypoints."""

    input_formats: set[str] = field(default_factory=set)
    # The position of each declared class in the input's order, even if no image has the class.
    declared_classes: dict[str, int] = field(default_factory=dict)
    # Pairs of a class name and an id that the input gives to the class.
    category_ids: set[tuple[str, str]] = field(default_factory=set)
    # The list of keypoint names from each annotation file.
    keypoint_names: set[tuple[str, ...]] = field(default_factory=set)
    # For each keypoint, the index of the keypoint that it becomes when the image is mirrored.
    keypoint_mirrors: tuple[int, ...] = ()
    # Whether --splits divides images that the input calls its training images.
    divides_training: bool = False
    # Sentences that show how a few of the input's paths were understood. `plan` prints them.
    readings: list[str] = field(default_factory=list)
    # For each input, the flags that would state its detected layout. `plan` prints them.
    layouts: dict[str, str] = field(default_factory=dict)
    # The inputs whose attached columns are carried over: our data sets, and what `extract` wrote.
    data_sets: set[str] = field(default_factory=set)

    @classmethod
    def declaring(cls, classes: Iterable[str]) -> Self:
        """Returns metadata that declares these classes in this order, without repeats."""
        distinct = dict.fromkeys(classes)
        return cls(declared_classes={name: index for index, name in enumerate(distinct)})

    def merge(self, other: Self) -> None:
        """Adds the other metadata. A class that both declare keeps the lower position."""
        self.keypoint_mirrors = max(self.keypoint_mirrors, other.keypoint_mirrors)
        self.input_formats |= other.input_formats
        self.divides_training |= other.divides_training
        self.layouts |= other.layouts
        self.data_sets |= other.data_sets
        self.readings = sorted({*self.readings, *other.readings})[:_MAX_READINGS]
        for name, position in other.declared_classes.items():
            self.declared_classes[name] = min(position, self.declared_classes.get(name, position))
        self.category_ids |= other.category_ids
        self.keypoint_names |= other.keypoint_names


class IgnoredFile(NamedTuple):
    """A file of the input that nothing was taken from, with the reason."""

    path: str
    reason: str


class Tally(NamedTuple):
    """The key of a count that is kept for each input, so that `losses` can check each input."""

    input: str
    what: str
    split: str | None = None


@dataclass
class Diagnostics:
    """The counts and warnings about an input that are reported to the user."""

    # Files that nothing was taken from, by reason or by kind of file.
    ignored: Counter[str] = field(default_factory=Counter)
    # Images that the options leave out, by reason.
    dropped: Counter[str] = field(default_factory=Counter)
    # Corrections that were made to the input's annotations, by kind.
    repairs: Counter[str] = field(default_factory=Counter)
    # Images that are written as the input has them, though that may be a mistake.
    suspicious: Counter[str] = field(default_factory=Counter)
    # For some keys of the counters above, the example that sorts first.
    examples: dict[str, str] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)
    # The files that `ignored` counts. `merge` does not copy them, because there may be millions.
    # The pipeline writes them to a list of their own.
    ignored_files: list[IgnoredFile] = field(default_factory=list)
    tallies: Counter[Tally] = field(default_factory=Counter)
    # For some tallies, the example file that sorts first.
    tally_examples: dict[Tally, str] = field(default_factory=dict)

    def tally(
        self, input: str, what: str, split: str | None = None, *, count: int = 1, example: str = ""
    ) -> None:
        """Adds `count` to one of an input's tallies, and keeps the example that sorts first."""
        key = Tally(input, what, split)
        self.tallies[key] += count
        if example:
            self.tally_examples[key] = min(example, self.tally_examples.get(key, example))

    def ignore(self, reason: str, path: str) -> None:
        """Counts and lists a file that nothing is taken from."""
        self.count(self.ignored, reason, path)
        self.ignored_files.append(IgnoredFile(path, reason))

    @classmethod
    def ignoring(cls, reason: str, path: str) -> Self:
        """Returns new diagnostics that hold only this ignored file."""
        diagnostics = cls()
        diagnostics.ignore(reason, path)
        return diagnostics

    def count(self, counts: Counter[str], key: str, example: str) -> None:
        """Adds one to `counts[key]`, and keeps the example that sorts first.

        `counts` must be one of this object's counters, such as `self.repairs`.
        """
        counts[key] += 1
        self.examples[key] = min(example, self.examples.get(key, example))

    def merge(self, other: Self) -> None:
        """Adds the other's counts, examples and warnings, but not its `ignored_files`."""
        self.suspicious.update(other.suspicious)
        self.ignored.update(other.ignored)
        self.dropped.update(other.dropped)
        self.repairs.update(other.repairs)
        for key, example in other.examples.items():
            self.examples[key] = min(example, self.examples.get(key, example))
        for tally, count in other.tallies.items():
            self.tally(*tally, count=count, example=other.tally_examples.get(tally, ""))
        self.warnings = set(sorted(self.warnings | other.warnings)[:_MAX_WARNINGS])


# A piece of a `ScanResult`. Tasks yield these among their rows.
ScanNote = SourceMetadata | Diagnostics


@dataclass
class ScanResult:
    """The merged metadata and diagnostics of all tasks that read the inputs."""

    metadata: SourceMetadata = field(default_factory=SourceMetadata)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)

    def add(self, note: ScanNote) -> None:
        """Merges one task's metadata or diagnostics into this result."""
        if isinstance(note, SourceMetadata):
            self.metadata.merge(note)
        else:
            self.diagnostics.merge(note)

    def merge(self, other: Self) -> None:
        """Merges the metadata and the diagnostics of another result into this one."""
        self.add(other.metadata)
        self.add(other.diagnostics)
