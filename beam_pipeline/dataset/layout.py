"""Names the files of a data set. All paths are relative to the data set's folder."""

import hashlib
import posixpath
import re
from dataclasses import dataclass

from beam_pipeline.dataset.output_layouts import LAYOUTS

STATS = "stats.json"
LABEL_MAP = "label_map.pbtxt"
REPORT = "report.html"
# The title of every report ends in this text, which tells a report from a user's own page.
REPORT_MARK = " Shardwright report</title>"
REJECTED = "rejected"
DUPLICATES = "duplicates"
IGNORED = "ignored"
# The folders of JSON Lines files that list input files.
LISTS = (REJECTED, DUPLICATES, IGNORED)
INDEX = "index"
MANIFEST = "manifest"
# The list of the attached columns, and the folder with their values.
ATTACHED_LIST = "attached.json"
ATTACHED = "attached"
WORK = "_work"
UNPACKED = f"{WORK}/unpacked"
COMMITS = "_commits"

# The name of the size at which images are stored when they are not resized.
ORIGINAL = "original"

TFRECORD = "tfrecord"
# The file suffix of each container's shards.
SUFFIXES = {
    TFRECORD: ".tfrecord",
    "array_record": ".array_record",
    "webdataset": ".tar",
    "parquet": ".parquet",
}


def is_shard(path: str, container: str = TFRECORD) -> bool:
    """Returns whether a file has a name that a glob for shards would match.

    Any TFRecord file does. A file of another container must also be numbered like a shard, so that
    a user's own tar or Parquet file does not count.
    """
    if path.endswith((".tfrecord", ".tfrec")):
        return True
    is_numbered = re.search(r"-\d+-of-\d+\.\w+$", path) is not None
    return is_numbered and path.endswith(SUFFIXES[container])


def is_manifest(path: str) -> bool:
    """Returns whether a path is a Parquet file in the manifest's folder."""
    return path.startswith(f"{MANIFEST}/") and path.endswith(".parquet")


def holds_shards(folder_name: str) -> bool:
    """Returns whether any layout puts shards under a top-level folder of this name."""
    return re.fullmatch(r"(tfrecords-jpeg-)?\d+x\d+", folder_name) is not None


def index_path(shard_path: str) -> str:
    """Returns the path of the file that lists the offsets of a shard's records."""
    folder, name = posixpath.split(shard_path)
    stem, _ = posixpath.splitext(name)
    # The prefix "index-" keeps the file out of a glob for `train*`.
    return posixpath.join(INDEX, folder, f"index-{stem}.idx")


def list_path(folder: str, number: int) -> str:
    """Returns the path of a numbered file in one of the `LISTS` folders."""
    return f"{folder}/{folder}-{number:05d}.jsonl"


def manifest_path(group: str, number: int) -> str:
    """Returns the path of a numbered file of the manifest.

    `group` is the name of a split, or a word that stands for rows without records.
    """
    return f"{MANIFEST}/{MANIFEST}-{group}-{number:05d}.parquet"


def is_manifest_of(path: str, group: str) -> bool:
    """Returns whether a path is one that `manifest_path` gives for this group."""
    return path.startswith(f"{MANIFEST}/{MANIFEST}-{group}-")


def is_attached(path: str) -> bool:
    """Returns whether a path is the list of the attached columns, or a file of their values."""
    return path == ATTACHED_LIST or path.startswith(f"{ATTACHED}/")


def value_path(column: str, commit: int, digest: str) -> str:
    """Returns the path of a file of an attached column, given a digest of its contents.

    The commit's number keeps a name from coming back after its file was deleted.
    """
    folder = re.sub(r"[^A-Za-z0-9_-]", "_", column)[:64]
    if folder != column:
        folder += "-" + hashlib.sha256(column.encode()).hexdigest()[:8]
    return f"{ATTACHED}/{folder}/{commit}-{digest[:16]}.parquet"


@dataclass(frozen=True)
class ShardLayout:
    """The scheme by which a data set's shards are named and put into folders."""

    # The value of --layout.
    name: str
    # The names of all stored sizes, such as "224x224".
    sizes: tuple[str, ...]
    container: str = TFRECORD

    def folder(self, size: str) -> str:
        """Returns the folder for the shards of one size, or "" if they lie at the top level."""
        size_folder = LAYOUTS[self.name].size_folder
        if size_folder:
            return size_folder.format(size=size)
        return size if len(self.sizes) > 1 else ""

    def shard_path(self, size: str, split: str, number: int, shards: int, records: int) -> str:
        """Returns the path of shard `number` out of the `shards` of one split and size.

        `records` is the shard's record count, which only the Kaggle layout puts in the name.
        """
        table = LAYOUTS[self.name]
        digits = max(table.shard_digits, len(str(shards - 1)))
        name = table.shard_path.format(
            split=table.split_names.get(split, split),
            number=str(number).zfill(digits),
            shards=shards,
            size=size,
            records=records,
            suffix=SUFFIXES[self.container],
        )
        return posixpath.join(self.folder(size), name)
