"""Decides what an update can reuse from its base, and records the update in `stats.json`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from beam_pipeline import storage
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.curation import embeddings
from beam_pipeline.dataset import changes, commits, containers, keys, manifest_files, migration
from beam_pipeline.dataset.containers import RecordKinds
from beam_pipeline.dataset.manifest import WRITTEN
from beam_pipeline.dataset.stats import BaseVersion, Shard, Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.reuse import Reuse
from beam_pipeline.encoding.spec import EncodeSpec, library_versions
from beam_pipeline.sample import hashing
from beam_pipeline.selection.base import Base
from beam_pipeline.writing.identity import WantedDataset

# Changing one of these options changes the records, even where the encoded images stay the same.
_RECORD_OPTIONS = ("image_size", "layout", "label_offset", "mask_values", "container")
# Changing one of these may let a rejected file through.
_REJECT_OPTIONS = ("max_pixels", "max_file_bytes")
# Changing one of these affects only new images, because old images keep their splits.
_SPLIT_OPTIONS = ("splits", "folds", "group_by")


@dataclass(frozen=True)
class Update:
    """The base of a run, and what the run can reuse from it."""

    base: Base
    options: WriteOptions
    reuse: Reuse
    # The number of images that are exactly as the base has them.
    unchanged_images: int

    @classmethod
    def of(cls, base: Base, wanted: WantedDataset) -> Self:
        """Returns the update of `base`, which reuses what the wanted options and schema allow."""
        old = base.stats
        spec = wanted.spec
        counts = wanted.counts
        changed = _changed_options(wanted.options, old, spec)
        # Each of these three levels of reuse requires the one before it.
        reuses_images = (
            changed.isdisjoint(changes.IMAGE_OPTIONS)
            and old.image_format == spec.options.stored_format
            and old.sizes.keys() >= set(spec.options.size_names)
            and not wanted.is_misread
        )
        reuses_records = (
            reuses_images and changed.isdisjoint(_RECORD_OPTIONS) and _extends_schema(spec, old)
        )
        reuses_rejects = (
            reuses_records and changed.isdisjoint(_REJECT_OPTIONS) and _has_same_libraries(old)
        )
        recorded_last_id = old.base.last_source_id if old.base else 0
        reuse = Reuse(
            base_digest=hashing.digest(base.folder, base.versions),
            images=reuses_images,
            records=reuses_records,
            rejects=reuses_rejects,
            last_source_id=max(counts.last_source_id, recorded_last_id),
            own_source_ids=spec.schema.keep_source_ids and not counts.with_other_source_id,
        )
        return cls(base=base, options=wanted.options, reuse=reuse, unchanged_images=counts.same)

    @property
    def copied(self) -> int:
        """Returns roughly how many images have records that only need to be copied."""
        if self.reuse.records and self.base.stats.manifest:
            return self.unchanged_images
        return 0

    def shards_to_keep(self, kinds: RecordKinds | None) -> dict[str, Shard]:
        """Returns the base's shards that --append may keep as they are, by their full paths.

        There are none if the container changes, or what its shards declare about the data set.
        """
        old = self.base.stats
        declares = containers.named(old.container).declares
        if old.container != self.options.recorded["container"] or not kinds:
            return {}
        if declares(kinds) != declares(RecordKinds.of(old)) or not self.options.append:
            return {}
        return {storage.join(self.base.folder, shard.path): shard for shard in old.shards}

    def record_in(self, stats: Stats, totals: WriteStats, spec: EncodeSpec) -> None:
        """Adds the base's version, the summary of changes and the update's warnings to `stats`."""
        stats.base = BaseVersion(
            folder=self.base.folder,
            commit=commits.of_shards(self.base.folder, self.base.commit),
            appended=self.options.append,
            last_source_id=self.reuse.last_source_id,
            searched_embeddings=embeddings.version_to_search(
                self.base.stats, self.options.curation
            ),
        )
        counts = totals.section(WRITTEN)
        stats.changes = changes.summarize(counts, totals.written(), stats.classes, self.base.stats)
        stats.warnings += self.warnings(spec)

    def warnings(self, spec: EncodeSpec) -> Iterator[str]:
        """Yields warnings about renumbered classes, changed split options and lost shards."""
        old = self.base.stats
        schema = spec.schema
        names = changes.renumbered_classes(
            old, schema.classes, spec.options.label_offset, schema.object_ids
        )
        if names:
            yield (
                f"Classes that have other numbers than in the base: {len(names):,}, such as "
                f"{names[0]}. --class_names, --label_offset and --keep_category_ids come first. "
                "A model that was trained on the base does not fit."
            )
        flags = sorted(_changed_options(self.options, old, spec).intersection(_SPLIT_OPTIONS))
        if flags:
            yield (
                f"--{flags[0]} is not the base's, whose images keep their splits and folds where "
                "those still exist. To assign every image to a split again, use "
                "`convert --overwrite`."
            )
        lost = [shard.path for shard in old.shards if shard.path not in self.base.versions]
        if lost:
            yield (
                f"Shards of the base that are missing or damaged: {len(lost):,}, such as "
                f"{lost[0]}. Their images come from the sources."
            )


def _has_same_libraries(old: Stats) -> bool:
    """Returns whether the base was made with the installed decoders, so its rejects still fail."""
    installed = library_versions()
    if "TIFF" in old.sources.formats:
        return old.versions == installed
    return migration.library_versions(old, installed) == installed


def _changed_options(options: WriteOptions, old: Stats, spec: EncodeSpec) -> set[str]:
    """Returns the names of the options whose values differ from those of the base."""
    fit = spec.schema.fit if spec.options.image_size else None
    new_values = options.recorded | {"fit": fit}
    old_values: dict[str, Any] = options.defaults | old.options
    return {name for name, value in new_values.items() if old_values[name] != value}


def _extends_schema(spec: EncodeSpec, old: Stats) -> bool:
    """Returns whether every record of the base is also a valid record under the new schema."""
    schema = spec.schema
    had_masks = keys.OBJECT_MASK in old.features
    had_texts = keys.CAPTION in old.features and not migration.may_lack_text_members(old)
    # A column whose values are all missing is stored as text.
    columns = {name: kind.replace("missing", "text") for name, kind in schema.column_types.items()}
    old_columns = manifest_files.column_types_of(old.features)
    id_pairs = zip(schema.object_ids, old.object_ids, strict=False)
    return (
        list(schema.classes[: len(old.classes)]) == old.classes
        and all(new_id == old_id for new_id, old_id in id_pairs)
        and schema.multi_label == old.multi_label
        and schema.masks == had_masks
        and (old.container != "webdataset" or schema.captions == had_texts)
        and list(schema.keypoint_names) == old.keypoint_names
        and all(columns[name] == old_columns[name] for name in columns.keys() & old_columns.keys())
    )
