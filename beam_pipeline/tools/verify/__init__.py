"""Checks that the files of a data set agree with its commit, and with what its records hold."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from beam_pipeline.dataset import layout
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.threads import look_ahead
from beam_pipeline.tools.verify import files, shards
from beam_pipeline.tools.verify.contents import Contents
from beam_pipeline.tools.verify.rows import ManifestCheck, ShardRows


def find_problems(folder: str, stats: Stats, decode: bool = False) -> list[str]:
    """Each begins with the name of a file."""
    problems = [f"{layout.STATS}: {problem}" for problem in stats.miscounts()]
    manifest, held, are_whole = ManifestCheck(folder, stats), Contents(), True
    for result in _check_shards(folder, stats, manifest, decode):
        problems += result.problems
        are_whole &= result.contents is not None
        held.merge(result.contents or Contents())
    problems += held.misnamed(stats)
    if are_whole:
        problems += held.miscounted(stats)
    problems += [*manifest.problems(), *files.find_problems(folder, stats)]
    return list(dict.fromkeys(problems))


def _check_shards(
    folder: str, stats: Stats, manifest: ManifestCheck, decode: bool
) -> Iterator[shards.ShardResult]:
    """The manifest is read no further ahead than the shards are."""
    threads = min(16, 2 * (os.cpu_count() or 1))
    with ThreadPoolExecutor(threads) as pool:

        def start(pair: tuple[Shard, ShardRows | None]) -> Future[shards.ShardResult]:
            return pool.submit(shards.check, folder, pair[0], stats, pair[1], decode)

        yield from (each.result() for each in look_ahead(start, manifest.by_shard(), threads))
