"""Defines the views of the options: named tuples with only the options that one stage needs.

`Config.view` fills each field from the `Config` attribute of the same name, where the field is
documented.
"""

from typing import Any, NamedTuple

from beam_pipeline import storage
from beam_pipeline.config.transform import UserCode
from beam_pipeline.sample.geometry import Size


class ImageOptions(NamedTuple):
    """The options that describe the stored images, for stages that do not encode them."""

    image_size: tuple[Size, ...]
    size_names: tuple[str, ...]
    fit: str | None
    stored_format: str
    quality: int
    channels: int
    transform: UserCode | None


class CurationOptions(NamedTuple):
    """The options that drop duplicates and flawed images, or that keep copies in one split."""

    duplicates: str
    min_side: int | None
    drop: tuple[str, ...]
    assigns_splits: bool
    seed: int
    accept: tuple[str, ...]

    @property
    def acts_on_copies(self) -> bool:
        """Returns whether copies can change which records are written, or where."""
        return self.assigns_splits or self.duplicates != "report"


class FetchOptions(NamedTuple):
    """The options for reading the bytes of source images."""

    max_file_bytes: int
    unpacked: str


class SourceOptions(NamedTuple):
    """The options for listing an input, parsing its annotations and joining them to images."""

    input: str
    output: str
    data_sets: tuple[str, ...]
    input_format: str
    path_pattern: tuple[str, ...]
    table: tuple[str, ...]
    line_format: str | None
    reader: UserCode | None
    image_root: str | None
    allow_outside_root: bool
    include: tuple[str, ...]
    wants_objects: bool
    class_masks: str | None
    class_names: tuple[str, ...] | str
    keep_classes: tuple[str, ...] | str
    drop_classes: tuple[str, ...] | str
    image_column: str | None
    label_column: tuple[str, ...]
    label_separator: str | None
    caption_column: tuple[str, ...]
    split_column: str | None
    box_columns: tuple[str, ...]
    box_format: str | None
    box_units: str | None
    keep_columns: tuple[str, ...]
    keeps_every_column: bool
    target_column: str | None
    where: str | None
    add: tuple[str, ...]
    splits: dict[str, float]
    group_by: str | None
    max_objects: int
    max_pixels: int
    encoding: str | None
    label_pattern: str | None
    folds: int | None
    max_file_bytes: int
    images: ImageOptions
    # The folder for the work files that are unpacked from containers.
    unpacked: str
    # Whether only a few images of each container are unpacked, which is enough for `plan`.
    is_preview: bool
    # Whether this input is one of several.
    is_merged: bool
    accept: tuple[str, ...]

    def flag_naming(self, field: str, column: str | None) -> str:
        """Returns the flag with which the user put a column into a field, for a message."""
        if field == "keep_columns" and column == self.target_column:
            return "target_column"
        return field


class SelectionOptions(NamedTuple):
    """The options that fix the classes, assign the splits and choose which images are kept."""

    input: str
    include: tuple[str, ...]
    class_names: tuple[str, ...] | str
    keep_category_ids: bool
    keep_columns: tuple[str, ...]
    target_column: str | None
    where: str | None
    fit: str | None
    layout: str
    splits: dict[str, float]
    folds: int | None
    group_by: str | None
    max_per_class: int | None
    limit: int | None
    seed: int
    encoding: str | None
    rename_classes: dict[str, str] | str
    keep_classes: tuple[str, ...] | str
    drop_classes: tuple[str, ...] | str
    exclude: str | None
    base: str | None
    class_masks: str | None
    accept: tuple[str, ...]


class EncodeOptions(NamedTuple):
    """The options for decoding, resizing and encoding images into records.

    A part from an earlier run is reused only if all of these options are the same.
    """

    image_size: tuple[Size, ...]
    size_names: tuple[str, ...]
    interpolation: str
    stored_format: str
    quality: int
    channels: int
    background: tuple[int, int, int]
    color: str
    value_range: tuple[float, float] | str | None
    bands: tuple[int, ...]
    mask_values: dict[str, int]
    label_offset: int
    layout: str
    max_pixels: int
    max_file_bytes: int
    container: str
    transform: UserCode | None

    @property
    def fixed_range(self) -> tuple[float, float] | None:
        """Returns `value_range`, or None while it is still "auto" and no range has been chosen."""
        return None if isinstance(self.value_range, str) else self.value_range

    @property
    def has_alpha(self) -> bool:
        """Returns whether a fourth channel is transparency, and not a band like the others."""
        return len(self.bands) != 4


class WriteOptions(NamedTuple):
    """The options for validating a run's result, cutting it into shards and publishing it."""

    input: str
    input_format: str
    include: tuple[str, ...]
    output: str
    overwrite: bool
    base: str | None
    append: bool
    num_shards: int | None
    shard_size: int
    hosts: int
    index: bool  # type: ignore[assignment]
    requested_splits: list[str]
    max_rejected: str
    strict: bool
    accept: tuple[str, ...]
    relative_paths: dict[str, str]
    unpacked: str
    curation: CurationOptions
    # Every option that shapes the data set, as `stats.json` records it.
    recorded: dict[str, Any]
    # The default of each recorded option.
    defaults: dict[str, Any]

    @property
    def is_in_place(self) -> bool:
        """Returns whether the run updates its base in place, and not into another folder."""
        if not self.base:
            return False
        return storage.real_path(self.base) == storage.real_path(self.output)
