"""Reads a data set that Shardwright wrote as the input of a new conversion.

The rows come from its manifest. A record itself is read here only if it has more than labels.
"""

import functools
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import (
    columns,
    keys,
    layout,
    manifest,
    manifest_files,
    published,
    spans,
)
from beam_pipeline.dataset.conditions import Condition
from beam_pipeline.dataset.samples import to_rows
from beam_pipeline.dataset.stats import Stats, sides_of
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Sample, tables
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources.containers.record_parts import CLASS_MASK_PART, IMAGE_PART, read_record
from beam_pipeline.sources.layout.columns.objects import stored_objects
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.scan_result import SourceMetadata
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage import members
from beam_pipeline.storage.base import Entry
from beam_pipeline.storage.members import Locator

_ROWS_AT_ONCE = 2000
# The manifest's columns from which a sample is made.
_SAMPLE_COLUMNS = [
    "id",
    "split",
    "labels",
    "group",
    "source_id",
    "stored_annotations_digest",
    "records",
]
# Our stats.json states its format version within this many bytes.
_STATS_HEAD_BYTES = 2**10


def is_stats(file: Blob) -> bool:
    """Tells whether a file is the stats.json of a data set that Shardwright wrote.

    A data set inside an archive does not count. Its shards are read like any other tool's.
    """
    if posixpath.basename(file.uri) != layout.STATS or members.is_member(file.version):
        return False
    return b'"format_version"' in storage.read(file.uri, 0, _STATS_HEAD_BYTES)


def _find_folders(probe: InputProbe) -> list[str]:
    """Returns the folders of the data sets that an input consists of."""
    if probe.image_count:
        return []
    return [posixpath.dirname(file.uri) for file in probe.files(".json") if is_stats(file)]


def check_where_applies(probe: InputProbe) -> None:
    """Raises DataError if --where is given for an --input that is not read as a data set.

    An input of --add may be anything. If it is no data set, all of its images are read.
    """
    options = probe.options
    if not options.where or options.input in options.add:
        return
    is_left_to_reader = options.reader and not options.is_merged
    if is_left_to_reader or not _find_folders(probe):
        raise DataError(
            f"--where selects images by a manifest, and {options.input} is not read as a data set "
            "that Shardwright wrote.\nConvert it without --where first. Readers and commands take "
            "the same condition, with no second copy."
        )


def plan(probe: InputProbe) -> ReadPlan | None:
    """Returns the plan for an input that is one of our data sets, and None for any other input.

    Raises DataError if the input holds several data sets, or features in place of images.
    """
    folders = _find_folders(probe)
    if not folders:
        return None
    folder = folders[0]
    if len(folders) > 1:
        raise DataError(
            f"{probe.root} holds {len(folders)} data sets, such as {folder}.\n"
            "Give each data set that you want as a separate --input."
        )
    stats = published.read_stats(folder)
    if stats.feature_map:
        raise DataError(
            f"{folder} holds features, not images.\n"
            "Give the data set that the features were computed from."
        )
    metadata = _metadata_of(stats)
    metadata.data_sets.add(folder)
    options = probe.options
    condition = Condition.of(options.where, folder, stats) if options.where else None
    present_splits = set(stats.splits)
    if condition and options.splits:
        # A split that the condition empties can be made anew.
        present_splits = _matching_splits(folder, stats, condition)
    splits = _new_splits(stats, present_splits, probe)
    tasks: list[Task] = [
        _ReadRows(folder, stats, piece, options, new_splits=splits, condition=condition)
        for piece in manifest_files.independent_pieces(stats)
    ]
    return ReadPlan(tasks, metadata, read_records=_ignore_listed_files)


def address_of(folder: str, record: dict[str, Any]) -> str:
    """Returns the `source` of an image that is read from a record, given the record's location."""
    return f"{folder}/{record['shard']}#{record['offset']}"


def _matching_splits(folder: str, stats: Stats, condition: Condition) -> set[str]:
    """Returns the splits that have an image for which the condition is true."""
    names = list(dict.fromkeys(["status", "split", *condition.columns]))
    splits: set[str] = set()
    for rows in columns.read_columns(folder, stats, names):
        written = rows.filter(manifest.is_written(rows))
        splits.update(tables.counts(written["split"].filter(condition.mask(written))))
    return splits


def _new_splits(stats: Stats, present: set[str], probe: InputProbe) -> dict[str | None, str | None]:
    """Maps each `present` split to the split that its images keep, or to None.

    Training images get None, and so are assigned again, if the flags ask for splits that the data
    set lacks. Its folds count as training images if the flags ask for other folds.
    """
    folds = probe.options.folds
    folds_change = folds and folds != stats.options.get("folds")
    splits: dict[str | None, str | None] = {}
    for name in present:
        splits[name] = TRAIN if folds_change and name.startswith("fold") else name
    divided = probe.splits_to_divide(set(splits.values()))
    return {name: None if split in divided else split for name, split in splits.items()}


def _metadata_of(stats: Stats) -> SourceMetadata:
    """Returns the classes, category ids and keypoints of a data set as an input's metadata."""
    metadata = SourceMetadata.declaring(stats.classes)
    metadata.input_formats.add("shardwright")
    numbered_classes = zip(stats.classes, stats.object_ids, strict=False)
    metadata.category_ids = {(name, str(number)) for name, number in numbered_classes}
    if stats.keypoint_names:
        metadata.keypoint_names = {tuple(stats.keypoint_names)}
    metadata.keypoint_mirrors = tuple(stats.keypoint_mirrors)
    return metadata


def _ignore_listed_files(files: list[Blob]) -> Iterator[Result]:
    """Yields nothing, because stats.json and not the listing says which files count."""
    return iter(())


@dataclass(frozen=True)
class _ReadRows(Task):
    """A task that turns a piece of a data set's manifest into input rows."""

    folder: str
    stats: Stats
    # The names of the manifest files to read.
    piece: list[str]
    options: SourceOptions
    # The result of `_new_splits`.
    new_splits: dict[str | None, str | None]
    # The condition of --where.
    condition: Condition | None

    def run(self) -> Iterator[Result]:
        """Yields tables of input rows, with a row for each written image that --where selects."""
        # An earlier format has no checksums, so nothing else would show what a transform did.
        was_transformed = self._kept_sizes and self.stats.options.get("transform_digest")
        complete = ["sharpness"]
        if was_transformed:
            complete.append("picture_checksums")
        if self.condition:
            complete += columns.only_in_records(self.stats, self.condition.columns)
        with published.one_version(self.folder):
            pieces = manifest_files.read_manifest(
                self.folder, self.stats, files=self.piece, complete=complete
            )
            to_test = self.condition.columns if self.condition else []
            names = list(dict.fromkeys([*to_test, *self._attached_names]))
            selector = columns.Selector(self.folder, self.stats, names)
            for rows in pieces:
                written = rows.filter(manifest.is_written(rows))
                values = selector.select(written)
                for name in self._attached_names:
                    texts = values[name].cast(pa.string())
                    written = written.append_column(keys.COLUMN_PREFIX + name, texts)
                if self.condition:
                    written = written.filter(self.condition.mask(values))
                for start in range(0, len(written), _ROWS_AT_ONCE):
                    yield self._as_input(written.slice(start, _ROWS_AT_ONCE))

    @functools.cached_property
    def _attached_names(self) -> list[str]:
        """Returns the attached columns that the flags name, for the records or for groups."""
        wanted = dict.fromkeys([*self.options.keep_columns, self.options.group_by or ""])
        names = [name for name in wanted if name in self.stats.attached]
        for name in names:
            if self.stats.attached[name].shape:
                raise DataError(
                    f"The column {name!r} of {self.folder} holds arrays, which records cannot.\n"
                    "Leave it out of the flags. It stays attached in the new data set."
                )
        return names

    def _as_input(self, published_rows: pa.Table) -> pa.Table:
        """Returns a new input row for each published row.

        If the stored images can be kept, the published row is joined in the `stored.` columns.
        """
        is_annotated = tables.is_known(published_rows["stored_annotations_digest"]).any()
        reads_from_bucket = is_annotated and storage.is_remote(self.folder)
        map_rows = storage.parallel_map if reads_from_bucket else map
        names = _SAMPLE_COLUMNS + manifest.user_columns(published_rows)
        samples = map_rows(self._sample, tables.dicts(published_rows.select(names)))
        rows = to_rows(list(samples))
        if not self._kept_sizes:
            return rows
        stored = self._stored_rows(published_rows.select(manifest.SCHEMA.names))
        return manifest.with_joined_rows(rows, manifest.STORED, stored)

    def _stored_rows(self, published_rows: pa.Table) -> pa.Table:
        """Returns the rows with their records' byte ranges, and with how those were encoded."""
        stats = self.stats
        records = published_rows["records"].combine_chunks().flatten()
        has_kept_size = tables.is_in(records.field("size"), self._kept_sizes)
        shard_names = tables.counts(records.field("shard").filter(has_kept_size))
        versions = {name: self._checked_shard(name).version for name in shard_names}
        stored = spans.with_spans(published_rows, self.folder, stats, versions, self._kept_sizes)
        constant_columns = {
            "fit": stats.options.get("fit") or "crop",
            "record_format": spans.record_format(
                stats.container, stats.layout, stats.classes, stats.label_offset, stats.multi_label
            ),
        }
        for name, text in constant_columns.items():
            column = pa.repeat(pa.scalar(text, pa.string()), len(published_rows))
            stored = stored.append_column(name, column)
        return stored

    @functools.cached_property
    def _kept_sizes(self) -> Sequence[str]:
        """Returns the wanted sizes if the stored images are just what is wanted, or else ()."""
        wanted = self.options.images
        stats = self.stats
        stored_fit = stats.options.get("fit")
        has_exact_size = stored_fit in ("crop", "pad", "stretch")
        is_same = (
            not wanted.transform
            and stats.sizes.keys() >= set(wanted.size_names)
            and (wanted.fit == stored_fit or (has_exact_size and not wanted.fit))
            and (wanted.stored_format, wanted.channels) == (stats.image_format, stats.channels)
            and (wanted.quality == stats.options.get("quality") or wanted.stored_format == "png")
        )
        return wanted.size_names if is_same else ()

    @functools.cached_property
    def _size_to_read(self) -> str:
        return max(self._kept_sizes or self.stats.sizes, key=sides_of)

    @functools.cached_property
    def _checked_shard(self) -> Callable[[str], Entry]:
        """Returns a function that looks up a shard by its name, and checks each shard once."""
        shards = {shard.path: shard for shard in self.stats.shards}

        @functools.cache
        def look_up(name: str) -> Entry:
            """Returns a shard's storage entry, and raises an error if it is missing or changed.

            A preview checks only the size, and not the checksum.
            """
            path = storage.join(self.folder, name)
            entry = storage.stat(path)
            if not entry or name not in shards or entry.size != shards[name].bytes:
                published.refuse_gzipped(path)
                cause = "it has another size" if entry else "it is missing"
                raise published.damaged_shard(path, cause)
            if not (
                self.options.is_preview or published.can_copy_records(self.folder, shards[name])
            ):
                raise published.damaged_shard(path, "it does not match its checksum")
            return entry

        return look_up

    def _sample(self, row: dict[str, Any]) -> Sample:
        """Returns the sample for a manifest row. Its version points to the image in a shard."""
        record = next(record for record in row["records"] if record["size"] == self._size_to_read)
        entry = self._checked_shard(record["shard"])
        path = storage.join(self.folder, record["shard"])
        locator = Locator(path, entry.version, record["offset"], record["length"], IMAGE_PART)
        uri = address_of(self.folder, record)
        split = self.new_splits.get(row["split"])
        labels = tuple(row["labels"]) if "labels" in self.options.include else ()
        sample = Sample(row["id"], uri, split, labels, size=locator.length)
        sample.version = locator.as_version()
        sample.group = row["group"]
        sample.source_id = int(row["source_id"]) if row["source_id"] else None
        if row["stored_annotations_digest"]:
            self._annotate(sample, locator, row)
        for name in self._attached_names:
            text = row[keys.COLUMN_PREFIX + name]
            if name == self.options.group_by:
                sample.group = text
            if text and name in self.options.keep_columns:
                sample.columns = tuple(sorted([*sample.columns, (name, text)]))
        return sample

    def _annotate(self, sample: Sample, locator: Locator, row: dict[str, Any]) -> None:
        """Reads a sample's record, and fills in its objects, captions, columns and class mask."""
        options = self.options
        values = read_record(locator).features
        if options.wants_objects:
            sample.objects = stored_objects(values, options.include)
        if "captions" in options.include:
            sample.captions = tuple(text.decode() for text in values.get(keys.CAPTION, ()))
        cells = {
            key.removeprefix(keys.COLUMN_PREFIX): _cell_text(values[key][0], row.get(key))
            for key in values
            if key.startswith(keys.COLUMN_PREFIX)
        }
        kept = cells if options.keeps_every_column else options.keep_columns
        sample.columns = tuple(sorted((name, cells[name]) for name in cells if name in kept))
        sample.group = cells.get(options.group_by or "", sample.group)
        for mask in values.get(keys.CLASS_MASK, ()):
            version = locator._replace(packing=CLASS_MASK_PART).as_version()
            sample.class_mask = Blob(f"{sample.uri}/mask", len(mask), version)


def _cell_text(value: Any, in_manifest: str | None) -> str:
    """Returns a record's value as text. For a float, the manifest has the digits that it lost."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float) and in_manifest:
        return repr(float(in_manifest))
    return repr(value)
