"""Checks that a data set's files agree with its commit, its manifest and its records."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from beam_pipeline.dataset import layout
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.threads import look_ahead
from beam_pipeline.tools.verify import attached, files, shards
from beam_pipeline.tools.verify.contents import Contents
from beam_pipeline.tools.verify.rows import ManifestCheck, ShardRows

_MOST_THREADS = 16


def find_problems(folder: str, stats: Stats, decode: bool = False) -> list[str]:
    """Reads a whole data set, and returns a message for each problem that it has.

    Each message begins with the name of a file. With `decode`, every image is decoded too.
    """
    problems = [f"{layout.STATS}: {problem}" for problem in stats.miscounts()]
    manifest = ManifestCheck(folder, stats)
    contents = Contents()
    all_shards_intact = True
    for result in _check_shards(folder, stats, manifest, decode):
        problems += result.problems
        if result.contents is None:
            all_shards_intact = False
        else:
            contents.merge(result.contents)
    problems += contents.name_problems(stats)
    # Without a damaged shard's records, the counts cannot be right.
    if all_shards_intact:
        problems += contents.count_problems(stats)
    problems += manifest.problems()
    problems += attached.find_problems(folder, stats)
    problems += files.find_problems(folder, stats)
    return list(dict.fromkeys(problems))


def _check_shards(
    folder: str, stats: Stats, manifest: ManifestCheck, decode: bool
) -> Iterator[shards.ShardResult]:
    """Checks the shards on threads, and yields the result of each in order.

    The manifest is read only as far ahead as the threads need.
    """
    threads = min(_MOST_THREADS, 2 * (os.cpu_count() or 1))
    with ThreadPoolExecutor(threads) as pool:

        def start(shard_and_rows: tuple[Shard, ShardRows | None]) -> Future[shards.ShardResult]:
            shard, rows = shard_and_rows
            return pool.submit(shards.check, folder, shard, stats, rows, decode)

        for future in look_ahead(start, manifest.by_shard(), threads):
            yield future.result()
