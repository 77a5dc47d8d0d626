"""A run with a base: what it may reuse, and what it records."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from beam_pipeline import storage
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import changes, containers, keys, manifest_files, migration
from beam_pipeline.dataset.containers import RecordKinds
from beam_pipeline.dataset.manifest import WRITTEN
from beam_pipeline.dataset.stats import BaseVersion, Shard, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.reuse import Reuse
from beam_pipeline.encoding.spec import EncodeSpec, library_versions
from beam_pipeline.sample import hashing
from beam_pipeline.selection.base import Base
from beam_pipeline.writing.identity import WantedDataset

_OF_RECORDS = ("image_size", "layout", "label_offset", "mask_values", "container")
_OF_REJECTS = ("max_pixels", "max_file_bytes")
_OF_SPLITS = ("splits", "folds", "group_by")


@dataclass(frozen=True)
class Update:
    base: Base
    options: WriteOptions
    reuse: Reuse
    # How many images are just as the base has them.
    same: int

    @classmethod
    def of(cls, base: Base, wanted: WantedDataset) -> Self:
        old, options, spec, counts = base.stats, wanted.options, wanted.spec, wanted.counts
        other = _other_options(options, old, spec)
        pictures = other.isdisjoint(changes.IMAGE_OPTIONS) and (
            old.image_format == spec.options.stored_format
            and old.sizes.keys() >= set(spec.options.size_names)
            and not wanted.is_misread
        )
        records = pictures and other.isdisjoint(_OF_RECORDS) and _extends(spec, old)
        reuse = Reuse(
            base_digest=hashing.digest(base.folder, base.versions),
            images=pictures,
            records=records,
            rejects=records and other.isdisjoint(_OF_REJECTS) and _has_same_libraries(old),
            last_source_id=max(counts.last_source_id, old.base.last_source_id if old.base else 0),
            own_source_ids=spec.schema.keep_source_ids and not counts.with_other_source_id,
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
    before = old.versions if "TIFF" in old.sources.formats else migration.library_versions(old, now)
    return before == now


def _other_options(options: WriteOptions, old: Stats, spec: EncodeSpec) -> set[str]:
    fit = {"fit": spec.schema.fit if spec.options.image_size else None}
    recorded: dict[str, Any] = options.defaults | old.options
    return {name for name, value in (options.recorded | fit).items() if recorded[name] != value}


def _extends(spec: EncodeSpec, old: Stats) -> bool:
    """Whether a record of the old schema is also one of the new."""
    schema, features = spec.schema, old.features
    has_texts = keys.CAPTION in features and not migration.may_lack_text_members(old)
    columns = {name: kind.replace("missing", "text") for name, kind in schema.column_types.items()}
    old_columns = manifest_files.column_types_of(features)
    return (
        list(schema.classes[: len(old.classes)]) == old.classes
        and all(a == b for a, b in zip(schema.object_ids, old.object_ids, strict=False))
        and (schema.multi_label, schema.masks) == (old.multi_label, keys.OBJECT_MASK in features)
        and (old.container != "webdataset" or schema.captions == has_texts)
        and list(schema.keypoint_names) == old.keypoint_names
        and all(columns[name] == old_columns[name] for name in columns.keys() & old_columns.keys())
    )
