"""Reads the stats and records of a published data set, and detects damage or replacement."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

from google.protobuf.message import DecodeError

from beam_pipeline import storage
from beam_pipeline.dataset import containers, example, framing, layout
from beam_pipeline.dataset.attached_list import AttachedColumn, AttachedList
from beam_pipeline.dataset.containers import damaged_shard
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import ChangedError, DataError, NotFoundError
from beam_pipeline.storage.base import Entry
from beam_pipeline.storage.crc import Crc32c

# How many names of a folder are listed in the search for an unfinished conversion.
_MAX_NAMES_TO_LIST = 1000


def read_stats(folder: str, files: Any = storage) -> Stats:
    """Returns a data set's parsed `stats.json`, with its attached columns.

    For a folder that only another library can open, pass `files`: an object with a `stat` and a
    `read` like those of `storage`. Raises DataError if the file is missing or damaged.
    """
    path = storage.join(folder, layout.STATS)
    if files.stat(path):
        stats = Stats.from_json(files.read(path), path)
        stats.attached = read_attached(folder, files)
        return stats
    if layout.WORK in storage.children(folder, limit=_MAX_NAMES_TO_LIST).folders:
        raise DataError(
            f"{folder} has no {layout.STATS}: its conversion has not finished.\n"
            "Wait for it, or run the same convert command again."
        )
    raise DataError(
        f"{folder} has no {layout.STATS}, so it is not a data set.\n"
        "Give the folder that was the --output of `shardwright convert`."
    )


def read_attached(folder: str, files: Any = storage) -> dict[str, AttachedColumn]:
    """Returns the columns that are attached in a folder, by name. `files` is as above."""
    path = storage.join(folder, layout.ATTACHED_LIST)
    with contextlib.suppress(NotFoundError):
        if files.stat(path):
            return AttachedList.from_json(files.read(path), path).columns
    return {}


def replaced_error(folder: str) -> DataError:
    """Returns the error for a data set that was replaced while it was being read."""
    return DataError(
        f"{folder} was replaced while it was being read, and two versions must not be mixed.\n"
        "Start again. To update a data set that is in use, give `shardwright update` an --output."
    )


@contextlib.contextmanager
def one_version(folder: str) -> Iterator[None]:
    """Raises DataError at the end of the block if the data set was replaced in the meantime.

    That error also takes the place of a read error that the replacement may have caused. Watching
    `stats.json` is enough, because it is the first file to be replaced.
    """
    path = storage.join(folder, layout.STATS)
    entry_before = storage.stat(path)

    def check_not_replaced() -> None:
        if not entry_before:
            return
        entry_after = storage.stat(path)
        if not (entry_after and entry_after.is_at(entry_before.version)):
            raise replaced_error(folder)

    try:
        yield
    except (DataError, NotFoundError, ChangedError):
        check_not_replaced()
        raise
    check_not_replaced()


def read_records(folder: str, shard: Shard) -> Iterator[dict[str, list[Any]]]:
    """Yields the parsed features of each record in a shard. Raises DataError at any damage."""
    path = storage.join(folder, shard.path)
    check_older_shard(folder, shard)
    with containers.open_records(path, shard.record_bytes) as stream:
        yield from parse_records(stream, path)


def read_record(path: str, offset: int, length: int, version: str = "") -> Record:
    """Returns the record at a location from the manifest. Raises DataError if it is damaged."""
    serialized = containers.read(path, offset, offset + length, version)
    try:
        payload = containers.of(path).framing.payload(serialized)
        return Record(example.parse(payload))
    except (framing.FramingError, DecodeError) as error:
        raise damaged_shard(path, f"the record at byte {offset:,} {error}") from None


def check_older_shard(folder: str, shard: Shard, files: Any = storage) -> None:
    """Checks a whole shard against `stats.json`, if its records have no checksums of their own.

    Call this before reading a shard's records. Only older WebDataset and ArrayRecord shards need
    the check. Cloud Storage knows each object's checksum; anywhere else, such a shard is read once.
    Raises DataError if the checksum is wrong.
    """
    path = storage.join(folder, shard.path)
    lacks_checksums = containers.of(path).lacks_checksums
    if not lacks_checksums:
        return
    head = files.read(path, 0, containers.HEAD_BYTES)
    if len(head) == containers.HEAD_BYTES and not lacks_checksums(head):
        return
    # The `files` that read through TensorFlow have no `checksum` function.
    checksum = storage.checksum(path) if files is storage else Crc32c(files.read(path)).hex()
    if checksum != shard.crc32c:
        raise damaged_shard(path, f"its checksum is {checksum}, not {shard.crc32c}")


def parse_records(stream: IO[bytes], path: str) -> Iterator[dict[str, list[Any]]]:
    """Yields the parsed features of each serialized record in a stream from the shard at `path`.

    Raises DataError at any damage.
    """
    try:
        yield from map(example.parse, containers.of(path).framing.payloads(stream))
    except (framing.FramingError, DecodeError) as error:
        raise damaged_shard(path, str(error)) from None


def refuse_gzipped(path: str) -> None:
    """Raises DataError if a shard is stored with `Content-Encoding: gzip`.

    Call this for a shard that has the wrong size, because that encoding may be the cause.
    """
    if storage.is_gzipped(path):
        raise DataError(
            f"{path} is stored with Content-Encoding: gzip, so its records cannot be read by "
            "their offsets.\nUpload the data set again without that encoding."
        )


def can_copy_records(folder: str, shard: Shard) -> bool:
    """Returns whether a shard's records can be copied without risk of copying unnoticed damage.

    That is always so for a container whose records have always had checksums, because damage shows
    as they are read. For any other, the whole shard's checksum must match `stats.json`.
    """
    path = storage.join(folder, shard.path)
    if not containers.of(path).lacks_checksums:
        return True
    return storage.checksum(path) == shard.crc32c


def files_present(folder: str) -> dict[str, Entry]:
    """Returns the files at a folder's top level and in every subfolder that a data set may use.

    The keys are paths relative to `folder`.
    """
    top_level = storage.children(folder)
    present = {entry.name: entry for entry in top_level.files}
    for name in top_level.folders:
        if layout.holds_shards(name) or name in (
            *layout.LISTS,
            layout.INDEX,
            layout.MANIFEST,
            layout.ATTACHED,
        ):
            for entry in storage.walk(storage.join(folder, name)):
                present[f"{name}/{entry.name}"] = entry
    return present
