"""A run with a base: what it may reuse, whether it has anything to do, and what it records."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from beam_pipeline import storage
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.curation.quality import DROPS_AFTER_READING
from beam_pipeline.dataset import changes, containers, keys
from beam_pipeline.dataset.commits import Commit
from beam_pipeline.dataset.containers import RecordKinds
from beam_pipeline.dataset.manifest import WRITTEN
from beam_pipeline.dataset.stats import BaseVersion, Shard, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.reuse import Reuse
from beam_pipeline.encoding.spec import EncodeSpec, library_versions
from beam_pipeline.selection.base import Base
from beam_pipeline.selection.units import AgainstBase
from beam_pipeline.writing.identity import (
    RASTER_LIBRARIES,
    WantedDataset,
    other_option,
    predates_rasters,
)

_OF_RECORDS = ("image_size", "layout", "label_offset", "mask_values", "container")
_OF_REJECTS = ("max_pixels", "max_file_bytes")
_OF_SPLITS = ("splits", "folds", "group_by")
_COLUMN_DTYPES = {"int": "int64", "float": "float"}


@dataclass(frozen=True)
class Update:
    base: Base
    options: WriteOptions
    reuse: Reuse
    # How many images are just as the base has them.
    same: int

    @classmethod
    def of(cls, base: Base, wanted: WantedDataset, last_source_id: int) -> Self:
        """`last_source_id` is the largest in the base's rows."""
        old, options, spec = base.stats, wanted.options, wanted.spec
        counts = AgainstBase(
            *map(sum, zip(*(u.against_base for u, _ in wanted.units), strict=True))
        )
        other = _other_options(options, old, spec)
        pictures = other.isdisjoint(changes.PICTURE_OPTIONS) and (
            old.image_format == spec.options.stored_format
            and old.sizes.keys() >= set(spec.options.size_names)
            and not wanted.is_misread
        )
        records = pictures and other.isdisjoint(_OF_RECORDS) and _extends(spec, old)
        reuse = Reuse(
            base.folder,
            base.versions,
            tuple(old.sizes),
            pictures,
            records,
            records and other.isdisjoint(_OF_REJECTS) and _has_same_libraries(old),
            max(last_source_id, old.base.last_source_id if old.base else 0),
            spec.schema.keep_source_ids and not counts.with_other_source_id,
        )
        return cls(base, options, reuse, counts.same)

    @property
    def copied(self) -> int:
        """About as many images need no work on their records."""
        return self.same if self.reuse.records and self.base.stats.manifest else 0

    def shards_to_keep(self, kinds: RecordKinds | None) -> dict[str, Shard]:
        """By their addresses."""
        old = self.base.stats
        declares = containers.named(old.container).declares
        is_alike = old.container == self.options.recorded["container"]
        fit = is_alike and kinds and declares(kinds) == declares(RecordKinds.of(old))
        shards = old.shards if self.options.append and fit else ()
        return {storage.join(self.base.folder, shard.path): shard for shard in shards}

    def difference(self, wanted: WantedDataset, last: Commit, stats: Stats | None) -> str | None:
        """As `WantedDataset.difference`."""
        if stats and stats.is_appended and not self.options.append:
            return "made with --append"
        if self.options.is_in_place:
            return None if self._changes_nothing(wanted) else wanted.difference(last, stats)
        made_from = stats and stats.base and (stats.base.folder, stats.base.commit)
        if stats and made_from != (self.base.folder, self.base.commit):
            return f"that is no update of {self.base.folder} as it is now"
        return wanted.difference(last, stats)

    def _changes_nothing(self, wanted: WantedDataset) -> bool:
        old, schema = self.base.stats, wanted.spec.schema
        images, capped = sum(unit.images for unit, _ in wanted.units), Counter(old.drops)
        for reason in DROPS_AFTER_READING:
            del capped[reason]
        return (
            self.same == images == old.counts.found - capped.total()
            and wanted.dropped == capped
            and (self.reuse.rejects if old.rejects else self.reuse.records)
            and list(schema.classes) == old.classes
            and not other_option(self.options, old, schema.fit)
        )

    def record_in(self, stats: Stats, totals: WriteStats, spec: EncodeSpec) -> None:
        stats.base = BaseVersion(
            folder=self.base.folder,
            commit=self.base.commit,
            appended=self.options.append,
            last_source_id=self.reuse.last_source_id,
        )
        counts = totals.section(WRITTEN)
        stats.changes = changes.summed(counts, totals.written(), stats.classes, self.base.stats)
        stats.warnings += self.warnings(spec)

    def warnings(self, spec: EncodeSpec) -> Iterator[str]:
        old, schema = self.base.stats, spec.schema
        numbers = schema.classes, spec.options.label_offset, schema.object_ids
        if names := changes.renumbered(old, *numbers):
            yield (
                f"Classes that have other numbers than in the base: {len(names):,}, such as "
                f"{names[0]}. --class_names, --label_offset and --keep_category_ids come first. "
                "A model that was trained on the base does not fit."
            )
        if flags := sorted(_other_options(self.options, old, spec).intersection(_OF_SPLITS)):
            yield (
                f"--{flags[0]} is not the base's, whose images keep their splits and folds where "
                "those still exist. To deal all of them anew, use `convert --overwrite`."
            )
        if lost := [shard.path for shard in old.shards if shard.path not in self.base.versions]:
            yield (
                f"Shards of the base that are missing or damaged: {len(lost):,}, such as "
                f"{lost[0]}. Their images come from the sources."
            )


def _has_same_libraries(old: Stats) -> bool:
    """Returns whether the base's rejects would be rejected again."""
    now = library_versions()
    if "TIFF" not in old.sources.formats:
        now = {n: v for n, v in now.items() if n in old.versions or n not in RASTER_LIBRARIES}
    return old.versions == now


def _other_options(options: WriteOptions, old: Stats, spec: EncodeSpec) -> set[str]:
    fit = {"fit": spec.schema.fit if spec.options.image_size else None}
    recorded: dict[str, Any] = options.defaults | old.options
    return {name for name, value in (options.recorded | fit).items() if recorded[name] != value}


def _has_all_text_members(old: Stats) -> bool:
    """Returns whether each record of a WebDataset has a .txt. An earlier release left some out."""
    return keys.CAPTION in old.features and not predates_rasters(old)


def _extends(spec: EncodeSpec, old: Stats) -> bool:
    """Whether a record of the old schema is also one of the new."""
    schema, features = spec.schema, old.features
    columns = {keys.COLUMN_PREFIX + name: kind for name, kind in schema.column_types.items()}
    return (
        list(schema.classes[: len(old.classes)]) == old.classes
        and all(a == b for a, b in zip(schema.object_ids, old.object_ids, strict=False))
        and (schema.multi_label, schema.masks) == (old.multi_label, keys.OBJECT_MASK in features)
        and (old.container != "webdataset" or schema.captions == _has_all_text_members(old))
        and list(schema.keypoint_names) == old.keypoint_names
        and all(
            _COLUMN_DTYPES.get(columns[key], "bytes") == features[key].dtype
            for key in columns.keys() & features.keys()
        )
    )
