"""A data set of ours as an input. Its manifest spares reading records that have only labels."""

import functools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from google.protobuf.message import DecodeError

from beam_pipeline import storage
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import containers, example, framing, keys, layout, published
from beam_pipeline.dataset.manifest import ManifestRow, picture_checksums
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, Sample, fast_json
from beam_pipeline.sample.batches import Batch
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources.findings import SourceMetadata
from beam_pipeline.sources.layout import annotation_files
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.record_fields.objects import stored_objects
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.storage import members
from beam_pipeline.storage.base import Entry
from beam_pipeline.storage.members import Locator

# The column that rides along with samples whose pictures are kept.
CARRIED = "carried"
# Packings of a `Locator` of one of its frames: what of the record is meant.
PICTURE, CLASS_MASK = "picture", "class mask"
_ROWS_AT_ONCE = 2000


class Carried(NamedTuple):
    """What lets a picture go into a new record as it is."""

    row: ManifestRow
    # The shard, its version, the offset and the length, for each size that is asked for.
    places: list[Any]
    fit: str
    # The layout, whether there may be several labels, and the numbers of this image's.
    labelling: list[Any]

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        row, *rest = fast_json.loads(packed)
        return cls(ManifestRow._make(row), *rest)


def read_record(at: Locator) -> Record:
    frame = containers.read(at.file, at.offset, at.offset + at.length, at.version)
    try:
        return Record(example.parse(containers.of(at.file).framing.payload(frame)))
    except (framing.FramingError, DecodeError) as error:
        raise published.damaged_shard(
            at.file, f"the record at byte {at.offset:,} {error}"
        ) from None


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
    pieces = [[name] for name in stats.manifest] or [[]]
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
        from beam_pipeline.dataset import manifest_files  # Worker processes are spared pyarrow.

        stats = self.stats.model_copy(update={"manifest": self.piece})
        with published.one_version(self.folder):
            for whole in manifest_files.read_manifest(self.folder, stats):
                for table in whole.filter(manifest_files.is_written(whole)).to_batches(
                    _ROWS_AT_ONCE
                ):
                    columns = (manifest_files.as_list(table[name]) for name in ManifestRow._fields)
                    rows = list(map(ManifestRow._make, zip(*columns, strict=True)))
                    yield self._batch(rows, table[manifest_files.RECORDS].to_pylist())

    def _batch(self, rows: list[ManifestRow], records: list[list[dict[str, Any]]]) -> Batch:
        sizes = self._kept_sizes
        places = [{each["size"]: each for each in its} for its in records]
        read = self._largest(sizes or list(self.stats.sizes))
        is_annotated = any(row.stored_annotations_digest for row in rows)
        each = storage.overlapped if is_annotated and storage.is_remote(self.folder) else map
        pairs = zip(rows, (its[read] for its in places), strict=True)
        samples = Batch.of(list(each(lambda pair: self._sample(*pair), pairs)))
        if not sizes:
            return samples
        fit = self.stats.options.get("fit") or "crop"
        rows = [row.for_sizes(sizes, list(self.stats.sizes)) for row in rows]
        if self.stats.options.get("transform_digest"):
            rows = list(map(self._with_checksums, rows, places))
        carried = [
            fast_json.dumps(
                (row, [self._locator(its[size])[:4] for size in sizes], fit, self._labelling(row))
            )
            for row, its in zip(rows, places, strict=True)
        ]
        return samples.with_columns(**{CARRIED: carried})

    def _with_checksums(self, row: ManifestRow, places: dict[str, Any]) -> ManifestRow:
        """An earlier release kept no checksums, so nothing else shows what its transform did."""
        if row.picture_checksums:
            return row
        sizes = self._kept_sizes
        pictures = [read_record(self._locator(places[size])).image for size in sizes]
        return row._replace(picture_checksums=picture_checksums(sizes, pictures))

    def _labelling(self, row: ManifestRow) -> list[Any]:
        numbers = [self._label_numbers.get(name) for name in row.labels]
        return [self.stats.layout, self.stats.multi_label, numbers]

    @functools.cached_property
    def _label_numbers(self) -> dict[str, int]:
        return {name: n for n, name in enumerate(self.stats.classes, self.stats.label_offset)}

    @functools.cached_property
    def _kept_sizes(self) -> Sequence[str]:
        """Empty unless the options ask for the pictures just as they are."""
        wanted, stats, made = self.options.pictures, self.stats, self.stats.options
        is_exact = made.get("fit") in ("crop", "pad", "stretch")
        is_same = (
            not wanted.transform
            and stats.sizes.keys() >= set(wanted.size_names)
            and (wanted.fit == made.get("fit") or (is_exact and not wanted.fit))
            and (wanted.stored_format, wanted.channels) == (stats.image_format, stats.channels)
            and (wanted.quality == made.get("quality") or wanted.stored_format == "png")
        )
        return wanted.size_names if is_same else ()

    def _largest(self, sizes: Sequence[str]) -> str:
        return max(
            sizes, key=lambda size: [int(side) for side in size.split("x") if side.isdecimal()]
        )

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
            if not (self.options.is_glance or published.is_sound(self.folder, shards[name])):
                raise published.damaged_shard(path, "it does not match its checksum")
            return entry

        return look_up

    def _locator(self, place: dict[str, Any]) -> Locator:
        entry, path = self._shard(place["shard"]), storage.join(self.folder, place["shard"])
        return Locator(path, entry.version, place["offset"], place["length"], PICTURE)

    def _sample(self, row: ManifestRow, place: dict[str, Any]) -> Sample:
        options, at = self.options, self._locator(place)
        uri = f"{self.folder}/{place['shard']}#{place['offset']}"
        labels = tuple(row.labels) if "labels" in options.include else ()
        sample = Sample(row.id, uri, self._splits.get(row.split), labels, size=at.length)
        sample.version, sample.group = at.as_version(), row.group
        sample.source_id = int(row.source_id) if row.source_id else None
        if row.stored_annotations_digest:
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
