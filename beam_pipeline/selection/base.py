"""The earlier version that a run updates, and its rows."""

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
    if (stats := published.read_stats(folder)).feature_map:
        raise DataError(
            f"{folder} holds features, and no images to update.\n"
            "Update the data set that it was made from, and run `shardwright features` again."
        )
    return stats


def _check_manifest(folder: str, commit: int) -> None:
    """A wrong row would pass into every later version."""
    crcs = {file.name: file.crc32c for file in commits.read(folder, commit).files}

    def is_intact(name: str) -> bool:
        return storage.checksum(storage.join(folder, name)) == crcs[name]

    # A killed run may have claimed the folder and not yet cleared it.
    names = list(filter(layout.is_manifest, crcs)) if is_intact(layout.STATS) else []
    for name, intact in zip(names, storage.parallel_map(is_intact, names), strict=True):
        if not intact:
            raise DataError(
                f"{storage.join(folder, name)} is damaged.\nRestore it. Or delete it, and the same "
                "command makes it again from the shards and the sources."
            )


@dataclass(frozen=True)
class Base:
    folder: str
    stats: Stats
    commit: int
    # Of `stats.json`, and of each shard that is there at its full length.
    versions: dict[str, str]

    @classmethod
    def open(cls, folder: str) -> Self:
        with published.one_version(folder):
            commit, stats = commits.last_number(folder), read_base_stats(folder)
            present = published.files_present(folder)
            if not present.keys() >= set(stats.manifest):
                stats.manifest = []
            if commit and stats.manifest:
                _check_manifest(folder, commit)
        there = [s for s in stats.shards if s.path in present and present[s.path].size == s.bytes]
        sound = storage.parallel_map(functools.partial(published.is_sound, folder), there)
        whole = [shard.path for shard in itertools.compress(there, sound)]
        versions = {name: present[name].version for name in (layout.STATS, *whole)}
        return cls(folder, stats, commit, versions)

    def rows(self, piece: list[str], sizes: Sequence[str]) -> Iterator[pa.Table]:
        """Yields one of `independent_pieces`, with the `spans` of these sizes and `position`."""
        stats, complete = self.stats, ["sharpness"]
        # The input gives the other kept columns again, but a transform does not run again.
        if stats.options.get("transform_digest"):
            complete += migration.user_columns(stats)
        for rows in manifest_files.read_manifest(
            self.folder, stats, files=piece, complete=complete
        ):
            self._check_unchanged()
            rows = rows.append_column("position", self._positions(rows))
            yield spans.with_spans(rows, self.folder, stats, self.versions, sizes)

    def _positions(self, rows: pa.Table) -> pa.Array:
        """Returns how far into its split each record lies, from 0 to 1. A lost one gets null."""
        starts, totals, first_size = {}, Counter[str](), next(iter(self.stats.sizes))
        for shard in self.stats.shards:
            if shard.size == first_size:
                starts[shard.path] = totals[shard.split], shard.split
                totals[shard.split] += shard.record_bytes
        has_records = manifest.list_lengths(rows["records"]) > 0
        places = compute.list_element(rows["records"].filter(has_records).combine_chunks(), 0)
        codes, shards = tables.codes(places.field("shard"))
        start, total = np.full((2, len(shards)), np.nan)
        for code, path in enumerate(shards):
            if path in starts and path in self.versions:
                start[code], total[code] = starts[path][0], totals[starts[path][1]]
        found = np.full(len(rows), np.nan)
        found[has_records] = (start[codes] + tables.numbers(places.field("offset"))) / total[codes]
        return pa.array(found, mask=np.isnan(found))

    def _check_unchanged(self) -> None:
        now = storage.stat(storage.join(self.folder, layout.STATS))
        if not (now and now.is_at(self.versions[layout.STATS])):
            raise published.replaced(self.folder)
