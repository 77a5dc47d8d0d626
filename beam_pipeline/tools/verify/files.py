"""Checks which files there are, and all but the shards byte for byte."""

from collections.abc import Iterator

from beam_pipeline import storage
from beam_pipeline.dataset import commits, layout, side_files
from beam_pipeline.dataset.commits import Commit
from beam_pipeline.dataset.published import files_present
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import NotFoundError, OutputError
from beam_pipeline.storage.base import is_hidden
from beam_pipeline.storage.crc import Crc32c


def find_problems(folder: str, stats: Stats) -> Iterator[str]:
    shards = {shard.path for shard in stats.shards}
    for name in sorted(files_present(folder).keys() - shards - set(stats.manifest)):
        if layout.is_shard(name, stats.container):
            yield f"{name}: a stray shard, which a glob would read too"
        elif layout.is_manifest(name) and not is_hidden(name):
            yield f"{name}: a stray file of a manifest, which a glob would read too"
    for name, expected in side_files.side_files(stats).items():
        if (data := _read(folder, name)) != expected:
            yield f"{name}: {'missing' if data is None else f'it does not match {layout.STATS}'}"
    try:
        commit = commits.last(folder)
    except OutputError:
        yield f"{layout.COMMITS}/{commits.last_number(folder)}.json: damaged"
    else:
        yield from _against_commit(folder, stats, commit) if commit else ()


def _against_commit(folder: str, stats: Stats, commit: Commit) -> Iterator[str]:
    # Each shard has been checked against this, and need not be read again.
    stated = {shard.path: shard.crc32c for shard in stats.shards}
    for file in commit.files:
        if layout.is_shard(file.name, stats.container):
            crc = stated.get(file.name, file.crc32c)
        elif (data := _read(folder, file.name)) is None:
            yield f"{file.name}: missing"
            continue
        else:
            crc = Crc32c(data).hex()
        if crc != file.crc32c:
            yield f"{file.name}: it is not the file that commit {commit.number} published"


def _read(folder: str, name: str) -> bytes | None:
    try:
        return storage.read(storage.join(folder, name))
    except NotFoundError:
        return None
