"""Defines `stats.json`, the one file that readers rely on to describe a data set.

Its size does not grow with the number of images. The field names of these models are its keys, so
they must not change.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    computed_field,
    field_serializer,
    model_validator,
)

from beam_pipeline.dataset import keys, output_layouts
from beam_pipeline.dataset.attached_list import AttachedColumn
from beam_pipeline.dataset.sections import RelativePath, Section
from beam_pipeline.errors import RESTORE, DataError, check_version

# The format that is written. `migration` handles data sets of earlier formats.
FORMAT_VERSION = 3
LARGEST_LABEL_OFFSET = 10_000
# Each name is also that of a module in `dataset.containers`.
ContainerName = Literal["tfrecord", "array_record", "webdataset", "parquet"]


class Counts(Section):
    """The number of input files with each outcome."""

    found: NonNegativeInt
    written: NonNegativeInt
    rejected: NonNegativeInt = 0
    dropped: NonNegativeInt = 0
    ignored: NonNegativeInt = 0


class Split(Section):
    """The numbers of images, labels and annotations in one split."""

    count: NonNegativeInt
    class_counts: dict[str, NonNegativeInt] = {}
    unlabelled: NonNegativeInt = 0
    object_counts: dict[str, NonNegativeInt] = {}
    # The numbers of object masks, class masks and captions. They are None in older data sets, which
    # did not count them.
    masks: NonNegativeInt | None = None
    class_masks: NonNegativeInt | None = None
    captions: NonNegativeInt | None = None
    # The pixel count for each value in the class masks, at the first size and without padding.
    mask_pixels: dict[str, NonNegativeInt] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def objects(self) -> int:
        """Returns the number of boxes in the split, over all classes."""
        return sum(self.object_counts.values())


class Shard(Section):
    """One shard file, with its record count, length and checksum."""

    path: RelativePath
    split: str
    size: str
    count: NonNegativeInt
    bytes: NonNegativeInt
    crc32c: str
    # The path of the index file, if the shard has one.
    index: RelativePath | None = None
    # The total length of the serialized records. It is None if the file consists of just those.
    frames: NonNegativeInt | None = None

    @property
    def record_bytes(self) -> int:
        """Returns the total length of the shard's serialized records."""
        return self.bytes if self.frames is None else self.frames


class ImageSize(Section):
    """One size at which images are stored, with the statistics of the pixels at that size."""

    # The sides are None if they differ from image to image.
    width: int | None = None
    height: int | None = None
    channel_mean: list[float] = []
    channel_std: list[float] = []


class Feature(Section):
    """The type of one record key, and how many records have that key."""

    dtype: Literal["bytes", "float", "int64"]
    is_list: bool
    # The number of records that have this key.
    records: NonNegativeInt


def stored_features(features: Mapping[str, Feature], layout: str) -> dict[str, Feature]:
    """Describes each key that a layout stores, given the descriptions of the standard keys."""
    table = output_layouts.LAYOUTS[layout]
    stored = table.with_stored_keys(features)
    for key, derived in table.derived.items():
        source = features.get(derived.source)
        if not source:
            continue
        records = source.records
        if derived.default is not None and not source.is_list:
            records = features[keys.FILENAME].records
        stored[key] = Feature(dtype=derived.dtype, is_list=source.is_list, records=records)
    return dict(sorted(stored.items()))


class FeatureMap(Section):
    """A description of the arrays that a feature set stores under `image/features`."""

    backbone: str
    shape: list[int]
    dtype: str


class Spread(Section):
    """The minimum, mean and maximum of a measure over all written images."""

    min: int = 0
    mean: float = 0
    max: int = 0


class Sources(Section):
    """Statistics of the source files, as they were before resizing."""

    formats: dict[str, int] = {}
    modes: dict[str, int] = {}
    width: Spread = Spread()
    height: Spread = Spread()
    shorter_side: dict[str, int] = {}
    upscaled: int = 0
    copied: int = 0


class Copy(Section):
    """One file in a group of identical files."""

    id: str
    split: str
    labels: list[str] = []
    written: bool = True


class DuplicateGroup(Section):
    """A group of input files that have the same content."""

    sha256: str
    count: int
    cross_split: bool
    label_conflict: bool
    copies: list[Copy]


class Duplicates(Section):
    """Totals over all groups of identical files, with some groups as examples."""

    groups: int = 0
    extra_copies: int = 0
    cross_split: int = 0
    label_conflicts: int = 0
    examples: list[DuplicateGroup] = []


class Clusters(Section):
    """Totals over the clusters, which are the images that groups and copies tie together."""

    # The clusters of several images that lie in one split, their images, and those of the largest.
    count: NonNegativeInt = 0
    images: NonNegativeInt = 0
    largest: NonNegativeInt = 0
    # The images that changed their split, either to join their copies or to restore the shares.
    moved: NonNegativeInt = 0
    # The clusters that lie in several splits, because the input or the base has put them there.
    divided: NonNegativeInt = 0


class BaseVersion(Section):
    """The earlier data set from which an update was made."""

    folder: str
    commit: int
    # Whether the base's shards were kept as they were, with the new images in further shards.
    appended: bool = False
    # The largest source id that any earlier version assigned. No source id is assigned twice.
    last_source_id: int = 0
    # The version of the `embedding` column in which --duplicates has looked for copies, if any.
    searched_embeddings: str = ""


class Changes(Section):
    """The number of images with each kind of change since the base, and the new classes."""

    added: NonNegativeInt = 0
    removed: NonNegativeInt = 0
    changed: NonNegativeInt = 0
    relabelled: NonNegativeInt = 0
    moved: NonNegativeInt = 0
    unchanged: NonNegativeInt = 0
    renamed: NonNegativeInt = 0
    new_classes: list[str] = []


def sides_of(size: str) -> list[int]:
    """Returns the numbers in a size's name, such as `[16, 8]` for "16x8", to compare sizes by."""
    return [int(side) for side in size.split("x") if side.isdecimal()]


def class_weights(counts: Mapping[str, int]) -> dict[str, float]:
    """Returns a training weight for each class, from the number of images in each.

    Every class gets the same total weight, and the mean weight of an image is 1. A class without
    images gets the weight 0.
    """
    nonzero_counts = [count for count in counts.values() if count]
    mean_count = sum(nonzero_counts) / max(1, len(nonzero_counts))
    return {name: round(mean_count / count, 6) if count else 0.0 for name, count in counts.items()}


class Stats(Section):
    """The contents of `stats.json`, which docs/output.md describes."""

    format_version: int = FORMAT_VERSION
    # A hash of the records. It is None in older data sets, so use `version.of_records`.
    version: str | None = None
    container: ContainerName = "tfrecord"
    layout: output_layouts.LayoutName = "standard"
    # The name and version under which TFDS finds the data set's folder, such as "pets:1.0.0".
    tfds_name: str | None = None
    input_format: str = ""
    image_format: str = "jpeg"
    channels: int = 3
    classes: list[str]
    label_offset: Annotated[int, Field(ge=0, le=LARGEST_LABEL_OFFSET)] = 0
    multi_label: bool = False
    # The user's column that holds each image's numeric target, if the data set is for regression.
    # Such a data set has no classes. The column is null for an image that has no target.
    target_column: str | None = None
    # The value of `image/object/class/label` for each class; empty without boxes.
    object_ids: list[int] = []
    keypoint_names: list[str] = []
    # For each keypoint, the index of its mirrored keypoint. It is empty unless the input gave them.
    keypoint_mirrors: list[int] = []
    counts: Counts
    splits: dict[str, Split]
    sizes: dict[str, ImageSize] = {}
    # Here the keys are the standard ones. In `stats.json`, they are those that the records have.
    features: Annotated[dict[str, Feature], AfterValidator(output_layouts.to_standard)] = {}
    feature_map: FeatureMap | None = None
    class_weights: dict[str, float] = {}
    max_objects: int = 0
    max_captions: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    sources: Sources = Sources()
    rejects: dict[str, int] = {}
    repairs: dict[str, int] = {}
    drops: dict[str, int] = {}
    ignored: dict[str, int] = {}
    duplicates: Duplicates = Duplicates()
    # None if the run assigned no splits or folds, and in older data sets.
    clusters: Clusters | None = None
    warnings: list[str] = []
    options: dict[str, Any] = {}
    # For each option that was given as a relative path, that path as seen from this folder.
    relative_paths: dict[str, str] = {}
    # The stops that --accept overruled. An update does not ask about them again.
    accepted: list[str] = []
    versions: dict[str, str] = {}
    base: BaseVersion | None = None
    changes: Changes | None = None
    # The number of manifest rows for images that have left the input.
    remembered: NonNegativeInt = 0
    # The new name of each class that --rename_classes renamed. An update that undoes the renaming
    # gives the class its number back.
    renamed_classes: dict[str, str] = {}
    # A digest of the ids in the --exclude file.
    exclude_digest: str = ""
    # The files of the manifest.
    manifest: list[RelativePath] = []
    shards: list[Shard]
    # The attached columns. They come from a file of their own, so that `stats.json` stays as it is
    # for as long as the shards do.
    attached: dict[str, AttachedColumn] = Field(default={}, exclude=True)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Raises ValueError if there is no shard, or if the fields do not fit together.

        Any object ids must match the classes in number, and each shard's split and size must be
        declared.
        """
        if not self.shards:
            raise ValueError("it lists no shard")
        if len(self.object_ids) not in (0, len(self.classes)):
            raise ValueError("it does not have exactly one object id for each class")
        for shard in self.shards:
            if shard.split not in self.splits or shard.size not in self.sizes:
                raise ValueError(f"{shard.path} has a split or a size that is not declared")
        return self

    @field_serializer("features")
    def _with_stored_keys(self, features: dict[str, Feature]) -> dict[str, Feature]:
        return stored_features(features, self.layout)

    @property
    def is_appended(self) -> bool:
        """Returns whether the data set is an update that kept its base's shards as they were."""
        return bool(self.base and self.base.appended)

    @property
    def target_key(self) -> str | None:
        """Returns the record key of the float32 target, or None if the data set has no target."""
        if not self.target_column:
            return None
        return keys.COLUMN_PREFIX + self.target_column

    @property
    def largest_size(self) -> str:
        """Returns the name of the largest stored size, comparing the first side first."""
        return max(self.sizes, key=sides_of)

    @property
    def shards_digest(self) -> str:
        """Returns a short hash of the shards' checksums."""
        checksums = " ".join(shard.crc32c for shard in self.shards)
        return hashlib.sha256(checksums.encode(errors="replace")).hexdigest()[:12]

    def missing_count(self, column: AttachedColumn) -> int:
        """Returns the number of images for which an attached column has no readable value."""
        if column.shards != self.shards_digest:
            return self.counts.written
        return self.counts.written - column.count

    def shards_of(self, split: str, size: str) -> list[Shard]:
        """Returns the shards of one split at one size, in order."""
        return [shard for shard in self.shards if (shard.split, shard.size) == (split, size)]

    def miscounts(self) -> list[str]:
        """Returns a list of messages about counts that contradict one another, or [] if none do."""
        counts = self.counts
        problems = []
        if counts.found != counts.written + counts.rejected + counts.dropped:
            problems.append(f"found is not written + rejected + dropped ({counts})")
        in_splits = sum(split.count for split in self.splits.values())
        if in_splits != counts.written:
            problems.append(
                f"the splits hold {in_splits} images, but {counts.written} were written"
            )
        for name, split in self.splits.items():
            for size in self.sizes:
                in_shards = sum(shard.count for shard in self.shards_of(name, size))
                if in_shards != split.count:
                    problems.append(
                        f"{name} has {split.count} images, but its {size} shards hold {in_shards}"
                    )
        return problems

    def to_json(self) -> bytes:
        """Returns the contents of `stats.json`."""
        return json.dumps(self.model_dump(mode="json"), indent=1).encode() + b"\n"

    @classmethod
    def from_json(cls, data: bytes, path: str) -> "Stats":
        """Returns the `Stats` in the bytes of a `stats.json`. `path` serves only error messages.

        Raises DataError if the contents are damaged. A format version that is newer than this
        release can read is refused too.
        """
        try:
            fields = json.loads(data)
            version = fields.get("format_version") if isinstance(fields, dict) else None
            check_version(path, version if isinstance(version, int) else 0, FORMAT_VERSION)
            if version not in range(1, FORMAT_VERSION + 1):
                raise ValueError("it has no valid format_version")
            return cls.model_validate(fields)
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"]))
            cause = f"{field_path}: {first_error['msg']}".lstrip(": ")
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise DataError(f"{path} is damaged, or not Shardwright's ({cause}).\n{RESTORE}")
