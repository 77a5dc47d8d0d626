"""Opens the base, which is the earlier data set that a run updates, and reads its rows."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.dataset import (
    commits,
    layout,
    manifest,
    manifest_files,
    migration,
    published,
    spans,
)
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables


def read_base_stats(folder: str) -> Stats:
    """Returns the stats in a base's `stats.json`. Raises DataError for a feature set."""
    stats = published.read_stats(folder)
    if stats.feature_map:
        raise DataError(
            f"{folder} holds features, and no images to update.\n"
            "Update the data set that it was made from, and run `shardwright features` again."
        )
    return stats


def _check_manifest(folder: str, commit: int) -> None:
    """Raises DataError if a manifest file does not match its checksum in the commit.

    Without this check, a wrong row would pass into every later version.
    """
    crcs = {file.name: file.crc32c for file in commits.read(folder, commit).files}

    def is_intact(name: str) -> bool:
        return storage.checksum(storage.join(folder, name)) == crcs[name]

    # The commit may not describe these files: a killed run may have claimed the folder, and not
    # yet cleared it.
    if not is_intact(layout.STATS):
        return
    names = list(filter(layout.is_manifest, crcs))
    for name, intact in zip(names, storage.parallel_map(is_intact, names), strict=True):
        if not intact:
            raise DataError(
                f"{storage.join(folder, name)} is damaged.\nRestore it. Or delete it, and the same "
                "command makes it again from the shards and the sources."
            )


@dataclass(frozen=True)
class Base:
    """One version of the data set that a run updates."""

    folder: str
    stats: Stats
    # The number of the folder's last commit, or 0 if it has none.
    commit: int
    # The storage versions of `stats.json` and of each usable shard, by file name.
    versions: dict[str, str]

    @classmethod
    def open(cls, folder: str) -> Self:
        """Returns the data set in `folder` as a base, with its stats and its usable shards.

        It also checks the manifest. A manifest that lacks a file is ignored, and the rows are then
        derived from the records.
        """
        with published.one_version(folder):
            commit = commits.last_number(folder)
            stats = read_base_stats(folder)
            files = published.files_present(folder)
            if not files.keys() >= set(stats.manifest):
                stats.manifest = []
            if commit and stats.manifest:
                _check_manifest(folder, commit)
        full_shards = [
            shard
            for shard in stats.shards
            if shard.path in files and files[shard.path].size == shard.bytes
        ]
        is_sound = storage.parallel_map(
            functools.partial(published.can_copy_records, folder), full_shards
        )
        usable_paths = [shard.path for shard in itertools.compress(full_shards, is_sound)]
        versions = {name: files[name].version for name in (layout.STATS, *usable_paths)}
        return cls(folder=folder, stats=stats, commit=commit, versions=versions)

    def rows(self, piece: list[str], sizes: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the manifest rows of one of `manifest_files.independent_pieces`.

        The rows gain two columns: the `spans` of their records at the given sizes, and their
        `position` in their split. Raises an error if the base is replaced meanwhile.
        """
        columns_to_complete = ["sharpness"]
        # The input gives the other kept columns again, but a transform does not run again.
        if self.stats.options.get("transform_digest"):
            columns_to_complete += migration.user_columns(self.stats)
        for rows in manifest_files.read_manifest(
            self.folder, self.stats, files=piece, complete=columns_to_complete
        ):
            self._check_unchanged()
            rows = rows.append_column("position", self._positions(rows))
            yield spans.with_spans(rows, self.folder, self.stats, self.versions, sizes)

    def _positions(self, rows: pa.Table) -> pa.Array:
        """Returns how far into its split each row's record lies, from 0 to 1.

        A row without a record, or whose shard is not usable, gets null.
        """
        first_size = next(iter(self.stats.sizes))
        start_in_split = {}
        split_of_shard = {}
        split_bytes: Counter[str] = Counter()
        for shard in self.stats.shards:
            if shard.size == first_size:
                start_in_split[shard.path] = split_bytes[shard.split]
                split_of_shard[shard.path] = shard.split
                split_bytes[shard.split] += shard.record_bytes

        has_records = manifest.list_lengths(rows["records"]) > 0
        locations = compute.list_element(rows["records"].filter(has_records).combine_chunks(), 0)
        shard_codes, shard_paths = tables.codes(locations.field("shard"))
        starts = np.full(len(shard_paths), np.nan)
        totals = np.full(len(shard_paths), np.nan)
        for code, path in enumerate(shard_paths):
            if path in start_in_split and path in self.versions:
                starts[code] = start_in_split[path]
                totals[code] = split_bytes[split_of_shard[path]]

        offsets_in_split = starts[shard_codes] + tables.numbers(locations.field("offset"))
        positions = np.full(len(rows), np.nan)
        positions[has_records] = offsets_in_split / totals[shard_codes]
        return pa.array(positions, mask=np.isnan(positions))

    def _check_unchanged(self) -> None:
        entry = storage.stat(storage.join(self.folder, layout.STATS))
        if not (entry and entry.is_at(self.versions[layout.STATS])):
            raise published.replaced_error(self.folder)
