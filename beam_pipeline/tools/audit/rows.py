"""Reads the manifest rows of written images into arrays, with no Python object for each row."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.curation import near
from beam_pipeline.curation.copies import split_ranks
from beam_pipeline.curation.near import PerceptualHashes
from beam_pipeline.dataset import manifest, manifest_files, published
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables

_NUMBER_COLUMNS = (
    "source_width",
    "source_height",
    "darkest",
    "lightest",
    "sharpness",
    "odd_boxes",
    "objects",
)
_COLUMNS = list(dict.fromkeys(["id", "status", "split", "sha256", *near.COLUMNS, *_NUMBER_COLUMNS]))
# The `split_rank` of the images of the `--against` data set. It is lower than any split's rank, so
# those images count as the originals.
AGAINST = -1
# This stands in for a null `sha256`.
_NO_HASH = "0" * 64
_UINT64_PER_SHA256 = 4


class AuditRows(NamedTuple):
    """The columns that an audit needs, with one row for each written image."""

    # The columns `id`, `split` and `labels`.
    names: pa.Table
    # The numeric columns and the `split_rank`, as floats with NaN for null.
    numbers: dict[str, np.ndarray]
    # The first 8 bytes of each `sha256`, or 0 if it is unknown.
    file_hashes: np.ndarray
    perceptual_hashes: PerceptualHashes
    # The folder and the stats of the audited data set, and then of the one it is compared with.
    data_sets: list[tuple[str, Stats]]

    @classmethod
    def read(cls, folders: Sequence[str]) -> Self:
        """Returns the rows of the data set to audit, followed by those of any to compare it with.

        Raises a `DataError` if a manifest does not have as many written rows as `stats.json` says.
        """
        data_sets = [(folder, published.read_stats(folder)) for folder in folders]
        total = sum(stats.counts.written for _, stats in data_sets)
        names = []
        numbers = {name: np.zeros(total, np.float32) for name in (*_NUMBER_COLUMNS, "split_rank")}
        file_hashes = np.zeros(total, np.uint64)

        def filling_arrays() -> Iterator[pa.Table]:
            """Yields each table of written rows, after copying it into the arrays above."""
            end = 0
            for set_index, (folder, stats) in enumerate(data_sets):
                for table in _written_rows(folder, stats):
                    span = slice(end, end + len(table))
                    end = span.stop
                    if end > total:
                        break
                    names.append(table.select(["id", "split", "labels"]))
                    for name in _NUMBER_COLUMNS:
                        numbers[name][span] = table[name].to_numpy()
                    is_audited = set_index == 0
                    ranks = split_ranks(table["split"]) if is_audited else AGAINST
                    numbers["split_rank"][span] = ranks
                    file_hashes[span] = _short_file_hashes(table)
                    yield table
            if end != total:
                raise published.damaged_shard(
                    " or ".join(folders), "its manifest does not fit stats.json"
                )

        perceptual_hashes = PerceptualHashes.of_tables(filling_arrays())
        return cls(
            names=pa.concat_tables(names),
            numbers=numbers,
            file_hashes=file_hashes,
            perceptual_hashes=perceptual_hashes,
            data_sets=data_sets,
        )

    @property
    def is_audited(self) -> np.ndarray:
        """Returns which rows belong to the audited data set, and not to one it is compared with."""
        return self.numbers["split_rank"] != AGAINST

    def values(self, column: str, rows: np.ndarray) -> list[Any]:
        """Returns the `id`, the `split` or the `labels` of the rows at these indices."""
        return self.names[column].take(rows).to_pylist()

    def record_numbers(self, ids: Collection[str], splits: Sequence[str]) -> dict[str, int]:
        """Returns the record number of each of these ids that has a row.

        The numbers count through `splits` in order, as those of a `StoredSet` do.
        """
        chunks = []
        for split in splits:
            chunks += self.names["id"].filter(compute.equal(self.names["split"], split)).chunks
        all_ids = pa.chunked_array(chunks, pa.string())
        is_wanted = compute.is_in(all_ids, pa.array(ids, pa.string()))
        numbers = np.flatnonzero(is_wanted.to_numpy()).tolist()
        return dict(zip(all_ids.filter(is_wanted).to_pylist(), numbers, strict=True))


def _short_file_hashes(table: pa.Table) -> np.ndarray:
    digests = bytes.fromhex("".join(tables.values(table["sha256"].fill_null(_NO_HASH))))
    return np.frombuffer(digests, np.uint64)[::_UINT64_PER_SHA256]


def _written_rows(folder: str, stats: Stats) -> Iterator[pa.Table]:
    """Yields the manifest rows of the written images, one table at a time.

    Raises a `DataError` for a feature set that has no manifest.
    """
    if stats.feature_map and not stats.manifest:
        raise DataError(
            f"{folder} holds features.\n"
            "Audit the data set that they were computed from, and pass this folder as --features."
        )
    with published.one_version(folder):
        for rows in manifest_files.read_manifest(
            folder, stats, _COLUMNS, complete=["phash", "sharpness"]
        ):
            yield rows.filter(manifest.is_written(rows))
