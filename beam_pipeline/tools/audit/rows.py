"""The written rows of a data set as arrays, with no Python object for each."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.curation.duplicates import split_rank
from beam_pipeline.curation.near import Prints
from beam_pipeline.dataset import derived_rows, keys, manifest_files, published
from beam_pipeline.dataset.looks import count_odd_boxes, is_blurry, needs_second_look
from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.image import looks
from beam_pipeline.encoding.image.encode import decode_stored
from beam_pipeline.errors import DataError
from beam_pipeline.reading.stored import stored_size
from beam_pipeline.sample.geometry import LONGEST_SIDE, Size
from beam_pipeline.sources.containers.data_set import PICTURE, read_record
from beam_pipeline.storage.members import Locator

_NUMBERS = (
    "source_width",
    "source_height",
    "darkest",
    "lightest",
    "sharpness",
    "odd_boxes",
    "objects",
)
_READ = ("id", "status", "split", "labels", "sha256", "phash", "colours", *_NUMBERS)
# The `split_rank` of another data set's images, which come before all of this one's.
AGAINST = -1
_NO_HASH, _NO_COLOURS = "0" * 64, "A" * 256


class AuditRows(NamedTuple):
    # `id`, `split` and `labels`.
    names: pa.Table
    # Floats with NaN for null, and the `split_rank`.
    numbers: dict[str, np.ndarray]
    # The start of each `sha256`, or 0.
    files: np.ndarray
    prints: Prints

    @classmethod
    def read(cls, folders: Sequence[str]) -> Self:
        """The first is the one to audit, and the others are compared against."""
        each = [(folder, published.read_stats(folder)) for folder in folders]
        total, start, names = sum(stats.counts.written for _, stats in each), 0, []
        numbers = {name: np.zeros(total, np.float32) for name in (*_NUMBERS, "split_rank")}
        files = np.zeros(total, np.uint64)
        prints = Prints(*(np.zeros((total, *x.shape[1:]), x.dtype) for x in Prints.parse([], [])))
        for place, (folder, stats) in enumerate(each):
            for table in _tables(folder, stats):
                own = slice(start, start := start + len(table))
                if start > total:
                    break
                names.append(table.select(["id", "split", "labels"]))
                for name in _NUMBERS:
                    numbers[name][own] = table[name].to_numpy()
                splits = manifest_files.as_list(table["split"])
                numbers["split_rank"][own] = AGAINST if place else list(map(split_rank, splits))
                texts = functools.partial(_texts, table)
                files[own] = np.frombuffer(
                    bytes.fromhex("".join(texts("sha256", _NO_HASH))), np.uint64
                )[::4]
                prints.hashes[own], prints.colours[own] = Prints.parse(
                    texts("phash", _NO_HASH), texts("colours", _NO_COLOURS)
                )
        if start != total:
            raise published.damaged_shard(
                " or ".join(folders), "its manifest does not fit stats.json"
            )
        return cls(pa.concat_tables(names), numbers, files, prints)

    def values(self, column: str, rows: np.ndarray) -> list[Any]:
        return self.names[column].take(rows).to_pylist()

    def record_numbers(self, ids: Collection[str], splits: Sequence[str]) -> dict[str, int]:
        """Of those that are there: each one's place among the records of these splits in turn."""
        own = (self.names["id"].filter(compute.equal(self.names["split"], s)) for s in splits)
        in_turn = pa.chunked_array([chunk for each in own for chunk in each.chunks], pa.string())
        is_wanted = compute.is_in(in_turn, pa.array(ids, pa.string()))
        places = np.flatnonzero(is_wanted.to_numpy()).tolist()
        return dict(zip(in_turn.filter(is_wanted).to_pylist(), places, strict=True))


def _texts(table: pa.Table, column: str, blank: str) -> list[str]:
    return manifest_files.as_list(compute.fill_null(table[column], blank))


def _tables(folder: str, stats: Stats) -> Iterator[pa.Table]:
    if stats.feature_map and not stats.manifest:
        raise DataError(
            f"{folder} holds features.\nAudit the set that they are of, with --features."
        )
    with published.one_version(folder):
        tables: Iterator[pa.Table]
        if stats.manifest:
            tables = (_of_manifest(folder, stats, name) for name in stats.manifest)
        else:
            tables = _of_records(folder, stats)
        yield from (table.filter(manifest_files.is_written(table)) for table in tables)


def _of_manifest(folder: str, stats: Stats, name: str) -> pa.Table:
    """Reads a file of the manifest. An older one's blurry images are measured again."""
    path = storage.join(folder, name)
    table = manifest_files.read_file(path, _READ)
    sharpness = table["sharpness"].to_numpy().copy()
    blurry = np.flatnonzero(is_blurry(sharpness) & manifest_files.is_written(table))
    if stats.feature_map or not len(blurry):
        return table
    details = manifest_files.read_file(path, ["summands", manifest_files.RECORDS]).take(blurry)
    size = stored_size(stats, Size(LONGEST_SIDE, LONGEST_SIDE))

    def measure(pair: tuple[int, dict[str, Any]]) -> float:
        number, row = pair
        if not needs_second_look(sharpness[number], row["summands"]):
            return sharpness[number]
        place = next(each for each in row[manifest_files.RECORDS] if each["size"] == size)
        return looks.second_look(sharpness[number], _content(_read_record(folder, place), stats))

    pairs = zip(blurry.tolist(), details.to_pylist(), strict=True)
    sharpness[blurry] = list(storage.overlapped(measure, pairs))
    return table.drop_columns("sharpness").append_column("sharpness", pa.array(sharpness))


def _read_record(folder: str, place: dict[str, Any]) -> Record:
    path = storage.join(folder, place["shard"])
    return read_record(Locator(path, "", place["offset"], place["length"], PICTURE))


def _of_records(folder: str, stats: Stats) -> Iterator[pa.Table]:
    size = stored_size(stats, Size(LONGEST_SIDE, LONGEST_SIDE))
    for shard in (shard for shard in stats.shards if shard.size == size):
        records = map(Record, published.read_records(folder, shard))
        row_of = functools.partial(_measured, stats=stats, split=shard.split)
        yield manifest_files.of_rows(list(storage.overlapped(row_of, records)))


def _content(record: Record, stats: Stats) -> np.ndarray:
    """Returns the stored image without its padding."""
    try:
        pixels = decode_stored(record.image, stats.image_format, stats.channels)
    except (OSError, ValueError):
        raise DataError(
            f"The picture of {record.id} does not decode.\nRun `shardwright verify`."
        ) from None
    left, top = (max(0, round(each)) for each in record.values(keys.SOURCE_OFFSET) or (0, 0))
    height, width, _ = pixels.shape
    return np.ascontiguousarray(pixels[top : height - top, left : width - left])


def _measured(record: Record, stats: Stats, split: str) -> ManifestRow:
    row, content = derived_rows.row_of(record, stats, split), _content(record, stats)
    height, width, _ = content.shape
    return row._replace(
        source_width=row.source_width or width,
        source_height=row.source_height or height,
        odd_boxes=count_odd_boxes(record.features, {}),
        **looks.measure([looks.Sketch.of(content)])[0]._asdict(),
    )
