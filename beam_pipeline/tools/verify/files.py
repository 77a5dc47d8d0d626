"""Checks which files a data set has, and the contents of all files but the shards."""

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
    """Yields a message for each file that is stray, missing, or unlike the stats or the commit."""
    shards = {shard.path for shard in stats.shards}
    listed = shards | set(stats.manifest) | _value_checksums(stats).keys()
    for name in sorted(files_present(folder).keys() - listed):
        if layout.is_shard(name, stats.container):
            yield f"{name}: a stray shard, which a glob would read too"
        elif layout.is_manifest(name) and not is_hidden(name):
            yield f"{name}: a stray file of a manifest, which a glob would read too"
        elif layout.is_attached(name) and name.endswith(".parquet") and not is_hidden(name):
            yield f"{name}: a stray file of an attached column, which a glob would read too"
    for name, expected in side_files.side_files(stats).items():
        data = _read_if_present(folder, name)
        if data is None:
            yield f"{name}: missing"
        elif data != expected:
            yield f"{name}: it does not match {layout.STATS}"
    try:
        commit = commits.last(folder)
    except OutputError:
        yield f"{layout.COMMITS}/{commits.last_number(folder)}.json: damaged"
        return
    if commit:
        yield from _compare_with_commit(folder, stats, commit)


def _compare_with_commit(folder: str, stats: Stats, commit: Commit) -> Iterator[str]:
    """Yields a message for each file of the commit that is missing or has another checksum."""
    # Each shard has already been checked against its checksum in the stats, so it is not read here.
    shard_checksums = {shard.path: shard.crc32c for shard in stats.shards}
    # The same goes for the files of attached columns.
    value_checksums = _value_checksums(stats)
    for file in commit.files:
        if file.name in value_checksums:
            checksum = value_checksums[file.name]
        elif layout.is_shard(file.name, stats.container):
            checksum = shard_checksums.get(file.name, file.crc32c)
        else:
            data = _read_if_present(folder, file.name)
            if data is None:
                yield f"{file.name}: missing"
                continue
            checksum = Crc32c(data).hex()
        if checksum != file.crc32c:
            yield f"{file.name}: it is not the file that commit {commit.number} published"


def _value_checksums(stats: Stats) -> dict[str, str]:
    return {file.path: file.crc32c for column in stats.attached.values() for file in column.files}


def _read_if_present(folder: str, name: str) -> bytes | None:
    try:
        return storage.read(storage.join(folder, name))
    except NotFoundError:
        return None
