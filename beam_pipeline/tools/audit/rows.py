"""The written rows of a data set as arrays, with no Python object for each."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.curation.duplicates import split_rank
from beam_pipeline.curation.near import PerceptualHashes
from beam_pipeline.dataset import manifest, manifest_files, published
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables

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
    perceptual_hashes: PerceptualHashes

    @classmethod
    def read(cls, folders: Sequence[str]) -> Self:
        """The first is the one to audit, and the others are compared against."""
        each = [(folder, published.read_stats(folder)) for folder in folders]
        total, start, names = sum(stats.counts.written for _, stats in each), 0, []
        numbers = {name: np.zeros(total, np.float32) for name in (*_NUMBERS, "split_rank")}
        files = np.zeros(total, np.uint64)
        perceptual_hashes = PerceptualHashes(
            *(np.zeros((total, *x.shape[1:]), x.dtype) for x in PerceptualHashes.parse([], []))
        )
        for place, (folder, stats) in enumerate(each):
            for table in _tables(folder, stats):
                own = slice(start, start := start + len(table))
                if start > total:
                    break
                names.append(table.select(["id", "split", "labels"]))
                for name in _NUMBERS:
                    numbers[name][own] = table[name].to_numpy()
                splits = tables.values(table["split"])
                numbers["split_rank"][own] = AGAINST if place else list(map(split_rank, splits))
                texts = functools.partial(_texts, table)
                files[own] = np.frombuffer(
                    bytes.fromhex("".join(texts("sha256", _NO_HASH))), np.uint64
                )[::4]
                perceptual_hashes.hashes[own], perceptual_hashes.colours[own] = (
                    PerceptualHashes.parse(texts("phash", _NO_HASH), texts("colours", _NO_COLOURS))
                )
        if start != total:
            raise published.damaged_shard(
                " or ".join(folders), "its manifest does not fit stats.json"
            )
        return cls(pa.concat_tables(names), numbers, files, perceptual_hashes)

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
    return tables.values(compute.fill_null(table[column], blank))


def _tables(folder: str, stats: Stats) -> Iterator[pa.Table]:
    if stats.feature_map and not stats.manifest:
        raise DataError(
            f"{folder} holds features.\nAudit the set that they are of, with --features."
        )
    with published.one_version(folder):
        for rows in manifest_files.read_manifest(
            folder, stats, _READ, complete=["phash", "sharpness"]
        ):
            yield rows.filter(manifest.is_written(rows))
