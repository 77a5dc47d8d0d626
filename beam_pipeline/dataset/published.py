"""Opens a published data set."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

from google.protobuf.message import DecodeError

from beam_pipeline import storage
from beam_pipeline.dataset import containers, example, framing, layout
from beam_pipeline.dataset.containers import damaged_shard
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import ChangedError, DataError, NotFoundError
from beam_pipeline.storage.base import Entry
from beam_pipeline.storage.crc import Crc32c


def read_stats(folder: str, files: Any = storage) -> Stats:
    """`files` has a `stat` and a `read`, for a folder that only another library can open."""
    path = storage.join(folder, layout.STATS)
    if files.stat(path):
        return Stats.from_json(files.read(path), path)
    if layout.WORK in storage.children(folder, limit=1000).folders:
        raise DataError(
            f"{folder} has no {layout.STATS}: its conversion has not finished.\n"
            "Wait for it, or run the same convert command again."
        )
    raise DataError(
        f"{folder} has no {layout.STATS}, so it is not a data set.\n"
        "Give the folder that was the --output of `shardwright convert`."
    )


def replaced(folder: str) -> DataError:
    return DataError(
        f"{folder} was replaced while it was being read, and two versions must not be mixed.\n"
        "Start again. To update a data set that is in use, give `shardwright update` an --output."
    )


@contextlib.contextmanager
def one_version(folder: str) -> Iterator[None]:
    """All that the block read was of one version. `stats.json` is the first file to be replaced."""
    path = storage.join(folder, layout.STATS)
    before = storage.stat(path)

    def check() -> None:
        if before and not ((now := storage.stat(path)) and now.is_at(before.version)):
            raise replaced(folder)

    try:
        yield
    except (DataError, NotFoundError, ChangedError):
        check()
        raise
    check()


def read_records(folder: str, shard: Shard) -> Iterator[dict[str, list[Any]]]:
    path = storage.join(folder, shard.path)
    check_older_shard(folder, shard)
    with containers.open_records(path, shard.record_bytes) as stream:
        yield from parse_records(stream, path)


def read_record(path: str, offset: int, length: int, version: str = "") -> Record:
    """Returns the record at a place that the manifest gives."""
    frame = containers.read(path, offset, offset + length, version)
    try:
        return Record(example.parse(containers.of(path).framing.payload(frame)))
    except (framing.FramingError, DecodeError) as error:
        raise damaged_shard(path, f"the record at byte {offset:,} {error}") from None


def check_older_shard(folder: str, shard: Shard, files: Any = storage) -> None:
    """Checks a whole shard against `stats.json`, if its records have no checksums of their own.

    Call this before reading a shard's frames. Only older WebDataset and ArrayRecord shards need
    it. Cloud Storage knows each object's checksum; anywhere else, such a shard is read once.
    """
    path = storage.join(folder, shard.path)
    lacks_checksums = containers.of(path).lacks_checksums
    if not lacks_checksums:
        return
    head = files.read(path, 0, containers.HEAD_BYTES)
    if len(head) == containers.HEAD_BYTES and not lacks_checksums(head):
        return
    # TensorFlow's files have no `checksum`.
    found = storage.checksum(path) if files is storage else Crc32c(files.read(path)).hex()
    if found != shard.crc32c:
        raise damaged_shard(path, f"its checksum is {found}, not {shard.crc32c}")


def parse_records(stream: IO[bytes], path: str) -> Iterator[dict[str, list[Any]]]:
    """Of a stream of that shard's frames."""
    try:
        yield from map(example.parse, containers.of(path).framing.payloads(stream))
    except (framing.FramingError, DecodeError) as error:
        raise damaged_shard(path, str(error)) from None


def refuse_gzipped(path: str) -> None:
    """For a shard of the wrong size, of which that may be the cause."""
    if storage.is_gzipped(path):
        raise DataError(
            f"{path} is stored with Content-Encoding: gzip, so its records are not in their "
            "places.\nUpload the data set again without that encoding."
        )


def is_sound(folder: str, shard: Shard) -> bool:
    """Whether its records may be copied. Most show their own damage, as they are read."""
    path = storage.join(folder, shard.path)
    return not containers.of(path).lacks_checksums or storage.checksum(path) == shard.crc32c


def files_present(folder: str) -> dict[str, Entry]:
    """The files in those places where some data set has files."""
    top = storage.children(folder)
    present = {entry.name: entry for entry in top.files}
    for name in top.folders:
        if layout.holds_shards(name) or name in (*layout.LISTS, layout.INDEX, layout.MANIFEST):
            inside = storage.walk(storage.join(folder, name))
            present |= {f"{name}/{entry.name}": entry for entry in inside}
    return present
