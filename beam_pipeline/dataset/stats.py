"""`stats.json`: the one file that readers trust. Its size does not grow with the images."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    computed_field,
    model_validator,
)

from beam_pipeline.errors import RESTORE, DataError, check_version

# `migration` brings the earlier ones up to this.
FORMAT_VERSION = 3
LARGEST_LABEL_OFFSET = 10_000
# Each is a module of `dataset.containers`.
ContainerName = Literal["tfrecord", "array_record", "webdataset", "parquet"]


def _inside_folder(path: str) -> str:
    if "\0" in path or "://" in path or {"", ".."} & set(path.split("/")):
        raise ValueError(f"{path!r} is not a path inside the data set's folder")
    return path


RelativePath = Annotated[str, AfterValidator(_inside_folder)]


class _Section(BaseModel):
    model_config = ConfigDict(defer_build=True)

    def __getitem__(self, key: str) -> Any:
        """`stats["counts"]["written"]` reads as the file does."""
        return self.model_dump(mode="json", include={key})[key]


class Counts(_Section):
    found: NonNegativeInt
    written: NonNegativeInt
    rejected: NonNegativeInt = 0
    dropped: NonNegativeInt = 0
    ignored: NonNegativeInt = 0


class Split(_Section):
    count: NonNegativeInt
    class_counts: dict[str, NonNegativeInt] = {}
    unlabelled: NonNegativeInt = 0
    object_counts: dict[str, NonNegativeInt] = {}
    # The masks of objects, the class masks and the captions. Older data sets did not count them.
    masks: NonNegativeInt | None = None
    class_masks: NonNegativeInt | None = None
    captions: NonNegativeInt | None = None
    # For each value in the class masks of the first size, less the padding.
    mask_pixels: dict[str, NonNegativeInt] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def objects(self) -> int:
        return sum(self.object_counts.values())


class Shard(_Section):
    path: RelativePath
    split: str
    size: str
    count: NonNegativeInt
    bytes: NonNegativeInt
    crc32c: str
    index: RelativePath | None = None
    # The bytes of its frames, unless the file is just those.
    frames: NonNegativeInt | None = None

    @property
    def record_bytes(self) -> int:
        return self.bytes if self.frames is None else self.frames


class ImageSize(_Section):
    """One stored size. The sides are null where they differ from image to image."""

    width: int | None = None
    height: int | None = None
    channel_mean: list[float] = []
    channel_std: list[float] = []


class Feature(_Section):
    dtype: Literal["bytes", "float", "int64"]
    is_list: bool
    records: NonNegativeInt


class FeatureMap(_Section):
    """What `image/features` holds in a feature set."""

    backbone: str
    shape: list[int]
    dtype: str


class Spread(_Section):
    min: int = 0
    mean: float = 0
    max: int = 0


class Sources(_Section):
    formats: dict[str, int] = {}
    modes: dict[str, int] = {}
    width: Spread = Spread()
    height: Spread = Spread()
    shorter_side: dict[str, int] = {}
    upscaled: int = 0
    copied: int = 0


class Copy(_Section):
    id: str
    split: str
    labels: list[str] = []
    written: bool = True


class DuplicateGroup(_Section):
    sha256: str
    count: int
    cross_split: bool
    label_conflict: bool
    copies: list[Copy]


class Duplicates(_Section):
    groups: int = 0
    extra_copies: int = 0
    cross_split: int = 0
    label_conflicts: int = 0
    examples: list[DuplicateGroup] = []


class BaseVersion(_Section):
    """The data set that this one is an update of."""

    folder: str
    commit: int
    # Whether shards were kept as they were, with new images after them.
    appended: bool = False
    # The largest that any earlier version gave out. None is given twice.
    last_source_id: int = 0


class Changes(_Section):
    added: NonNegativeInt = 0
    removed: NonNegativeInt = 0
    changed: NonNegativeInt = 0
    relabelled: NonNegativeInt = 0
    moved: NonNegativeInt = 0
    unchanged: NonNegativeInt = 0
    renamed: NonNegativeInt = 0
    new_classes: list[str] = []


def sides_of(size: str) -> list[int]:
    """Returns the numbers in the name of a size, by which sizes are compared."""
    return [int(side) for side in size.split("x") if side.isdecimal()]


def class_weights(counts: Mapping[str, int]) -> dict[str, float]:
    """They give each class the same total in training, and an image 1 on average."""
    share = sum(counts.values()) / max(1, sum(map(bool, counts.values())))
    return {name: round(share / count, 6) if count else 0.0 for name, count in counts.items()}


class Stats(_Section):
    format_version: int = FORMAT_VERSION
    container: ContainerName = "tfrecord"
    layout: Literal["standard", "kaggle"] = "standard"
    input_format: str = ""
    image_format: str = "jpeg"
    channels: int = 3
    classes: list[str]
    label_offset: Annotated[int, Field(ge=0, le=LARGEST_LABEL_OFFSET)] = 0
    multi_label: bool = False
    # The value of `image/object/class/label` for each class; empty without boxes.
    object_ids: list[int] = []
    keypoint_names: list[str] = []
    # For each keypoint, the one that it becomes in a mirror; empty unless the input said.
    keypoint_mirrors: list[int] = []
    counts: Counts
    splits: dict[str, Split]
    sizes: dict[str, ImageSize] = {}
    features: dict[str, Feature] = {}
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
    warnings: list[str] = []
    options: dict[str, Any] = {}
    # For each path among the options that was given as a relative one, the way to it from here.
    relative_paths: dict[str, str] = {}
    # The stops that --accept overruled. An update does not ask about them again.
    accepted: list[str] = []
    versions: dict[str, str] = {}
    base: BaseVersion | None = None
    changes: Changes | None = None
    # How many rows of the manifest are of images that have left the input.
    remembered: NonNegativeInt = 0
    # The new name of each class that --rename_classes renamed. An update that undoes the renaming
    # gives the class its number back.
    renamed_classes: dict[str, str] = {}
    # A digest of the ids in the --exclude file.
    exclude_digest: str = ""
    # The files of the manifest.
    manifest: list[RelativePath] = []
    shards: list[Shard]

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if not self.shards:
            raise ValueError("it lists no shard")
        if len(self.object_ids) not in (0, len(self.classes)):
            raise ValueError("it has not one object id for each class")
        for shard in self.shards:
            if shard.split not in self.splits or shard.size not in self.sizes:
                raise ValueError(f"{shard.path} has a split or a size that is not declared")
        return self

    @property
    def is_appended(self) -> bool:
        return bool(self.base and self.base.appended)

    @property
    def largest_size(self) -> str:
        return max(self.sizes, key=sides_of)

    def shards_of(self, split: str, size: str) -> list[Shard]:
        return [shard for shard in self.shards if (shard.split, shard.size) == (split, size)]

    def miscounts(self) -> list[str]:
        """Each way in which the counts disagree with one another."""
        counts, problems = self.counts, []
        if counts.found != counts.written + counts.rejected + counts.dropped:
            problems.append(f"found is not written + rejected + dropped ({counts})")
        if (total := sum(split.count for split in self.splits.values())) != counts.written:
            problems.append(f"the splits hold {total} images, but {counts.written} were written")
        for name, split in self.splits.items():
            for size in self.sizes:
                if (held := sum(s.count for s in self.shards_of(name, size))) != split.count:
                    problems.append(
                        f"{name} has {split.count} images, but its {size} shards hold {held}"
                    )
        return problems

    def to_json(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=1).encode() + b"\n"

    @classmethod
    def from_json(cls, data: bytes, path: str) -> "Stats":
        try:
            fields = json.loads(data)
            version = fields.get("format_version") if isinstance(fields, dict) else None
            check_version(path, version if isinstance(version, int) else 0, FORMAT_VERSION)
            if version not in range(1, FORMAT_VERSION + 1):
                raise ValueError("it has no valid format_version")
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".lstrip(": ")
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise DataError(f"{path} is damaged, or not Shardwright's ({cause}).\n{RESTORE}")
