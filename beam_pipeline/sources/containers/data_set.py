"""A data set of ours as an input. Its manifest spares reading records that have only labels."""

import functools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import (
    keys,
    layout,
    manifest,
    manifest_files,
    published,
    spans,
)
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.samples import to_rows
from beam_pipeline.dataset.stats import Stats, sides_of
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Sample, tables
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.columns.objects import stored_objects
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.scan_result import SourceMetadata
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage import members
from beam_pipeline.storage.base import Entry
from beam_pipeline.storage.members import Locator

# Packings of a `Locator` of one of its frames: what of the record is meant.
PICTURE, CLASS_MASK = "picture", "class mask"
_ROWS_AT_ONCE = 2000
_READ = ["id", "split", "labels", "group", "source_id", "stored_annotations_digest", "records"]


def read_record(at: Locator) -> Record:
    return published.read_record(at.file, at.offset, at.length, at.version)


def is_stats(file: Blob) -> bool:
    """One in an archive is not: its shards are read as any other tool's."""
    is_named = posixpath.basename(file.uri) == layout.STATS and not members.is_member(file.version)
    return is_named and b'"format_version"' in storage.read(file.uri, 0, 2**10)


def plan(probe: InputProbe) -> ReadPlan | None:
    if probe.image_count or not (found := [f.uri for f in probe.files(".json") if is_stats(f)]):
        return None
    if found[1:]:
        raise DataError(
            f"{probe.root} holds {len(found)} data sets, such as {posixpath.dirname(found[0])}.\n"
            "Give each that you want as an --input."
        )
    folder = posixpath.dirname(found[0])
    if (stats := published.read_stats(folder)).feature_map:
        raise DataError(f"{folder} holds features, and no images.\nGive the set that they are of.")
    metadata = SourceMetadata.declaring(stats.classes)
    metadata.input_formats.add("shardwright")
    metadata.category_ids = {
        (c, str(n)) for c, n in zip(stats.classes, stats.object_ids, strict=False)
    }
    metadata.keypoint_names = {tuple(stats.keypoint_names)} - {()}
    metadata.keypoint_mirrors = tuple(stats.keypoint_mirrors)
    pieces = manifest_files.independent_pieces(stats)
    tasks: list[Task] = [_ReadRows(folder, stats, piece, probe.options) for piece in pieces]
    return ReadPlan(tasks, metadata, read_records=_nothing)


def _nothing(files: list[Blob]) -> Iterator[Result]:
    """Its `stats.json` says which files count."""
    return iter(())


@dataclass(frozen=True)
class _ReadRows(Task):
    folder: str
    stats: Stats
    piece: list[str]
    options: SourceOptions

    def run(self) -> Iterator[Result]:
        # An earlier format has no checksums, so nothing else would show what a transform did.
        was_transformed = self._kept_sizes and self.stats.options.get("transform_digest")
        complete = ["sharpness", "picture_checksums"] if was_transformed else ["sharpness"]
        with published.one_version(self.folder):
            pieces = manifest_files.read_manifest(
                self.folder, self.stats, manifest.SCHEMA.names, files=self.piece, complete=complete
            )
            for rows in pieces:
                written = rows.filter(manifest.is_written(rows))
                for start in range(0, len(written), _ROWS_AT_ONCE):
                    yield self._as_input(written.slice(start, _ROWS_AT_ONCE))

    def _as_input(self, published_rows: pa.Table) -> pa.Table:
        """Returns a new row for each. The old one rides along if its pictures can be kept."""
        stats, sizes = self.stats, self._kept_sizes
        is_annotated = tables.is_known(published_rows["stored_annotations_digest"]).any()
        each = storage.parallel_map if is_annotated and storage.is_remote(self.folder) else map
        rows = to_rows(list(each(self._sample, tables.dicts(published_rows.select(_READ)))))
        if not sizes:
            return rows
        places = published_rows["records"].combine_chunks().flatten()
        shards = tables.counts(places.field("shard").filter(tables.is_in(places.field(0), sizes)))
        versions = {name: self._shard(name).version for name in shards}
        stored = spans.with_spans(published_rows, self.folder, stats, versions, sizes)
        labelling = stats.layout, stats.classes, stats.label_offset, stats.multi_label
        of_the_set = {
            "fit": stats.options.get("fit") or "crop",
            "record_format": spans.record_format(stats.container, *labelling),
        }
        for name, text in of_the_set.items():
            stored = stored.append_column(name, pa.repeat(pa.scalar(text, pa.string()), len(rows)))
        return manifest.with_riding(rows, manifest.STORED, stored)

    @functools.cached_property
    def _kept_sizes(self) -> Sequence[str]:
        """Empty unless the options ask for the pictures just as they are."""
        wanted, stats, made = self.options.images, self.stats, self.stats.options
        is_exact = made.get("fit") in ("crop", "pad", "stretch")
        is_same = (
            not wanted.transform
            and stats.sizes.keys() >= set(wanted.size_names)
            and (wanted.fit == made.get("fit") or (is_exact and not wanted.fit))
            and (wanted.stored_format, wanted.channels) == (stats.image_format, stats.channels)
            and (wanted.quality == made.get("quality") or wanted.stored_format == "png")
        )
        return wanted.size_names if is_same else ()

    @functools.cached_property
    def _size_to_read(self) -> str:
        return max(self._kept_sizes or self.stats.sizes, key=sides_of)

    @functools.cached_property
    def _shard(self) -> Any:
        shards = {shard.path: shard for shard in self.stats.shards}

        @functools.cache
        def look_up(name: str) -> Entry:
            entry = storage.stat(path := storage.join(self.folder, name))
            if not entry or name not in shards or entry.size != shards[name].bytes:
                published.refuse_gzipped(path)
                raise published.damaged_shard(
                    path, "it has another size" if entry else "it is missing"
                )
            if not (self.options.is_preview or published.is_sound(self.folder, shards[name])):
                raise published.damaged_shard(path, "it does not match its checksum")
            return entry

        return look_up

    def _sample(self, row: dict[str, Any]) -> Sample:
        place = next(each for each in row["records"] if each["size"] == self._size_to_read)
        entry, path = self._shard(place["shard"]), storage.join(self.folder, place["shard"])
        at = Locator(path, entry.version, place["offset"], place["length"], PICTURE)
        uri = f"{self.folder}/{place['shard']}#{place['offset']}"
        labels = tuple(row["labels"]) if "labels" in self.options.include else ()
        sample = Sample(row["id"], uri, self._splits.get(row["split"]), labels, size=at.length)
        sample.version, sample.group = at.as_version(), row["group"]
        sample.source_id = int(row["source_id"]) if row["source_id"] else None
        if row["stored_annotations_digest"]:
            self._annotate(sample, at)
        return sample

    @functools.cached_property
    def _splits(self) -> dict[str | None, str | None]:
        """Training images are dealt anew if the flags ask for splits or folds that it lacks."""
        options, own = self.options, dict[str | None, str | None]({s: s for s in self.stats.splits})
        if options.folds and options.folds != self.stats.options.get("folds"):
            own |= {name: TRAIN for name in self.stats.splits if name.startswith("fold")}
        divided = annotation_files.splits_to_divide(set(own.values()), options)
        return {name: None if split in divided else split for name, split in own.items()}

    def _annotate(self, sample: Sample, at: Locator) -> None:
        options, values = self.options, read_record(at).features
        if options.wants_objects:
            sample.objects = stored_objects(values, options.include)
        if "captions" in options.include:
            sample.captions = tuple(text.decode() for text in values.get(keys.CAPTION, ()))
        cells = {
            key.removeprefix(keys.COLUMN_PREFIX): _cell(values[key][0])
            for key in values
            if key.startswith(keys.COLUMN_PREFIX)
        }
        kept = options.keep_columns or cells
        sample.columns = tuple(sorted(pair for pair in cells.items() if pair[0] in kept))
        sample.group = cells.get(options.group_by or "", sample.group)
        for mask in values.get(keys.CLASS_MASK, ()):
            version = at._replace(packing=CLASS_MASK).as_version()
            sample.class_mask = Blob(f"{sample.uri}/mask", len(mask), version)


def _cell(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else repr(value)
