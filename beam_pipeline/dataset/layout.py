"""Where each file of a data set goes, relative to its folder."""

import posixpath
import re
from dataclasses import dataclass

from beam_pipeline.sample.split_names import VALIDATION

STATS = "stats.json"
LABEL_MAP = "label_map.pbtxt"
REPORT = "report.html"
# How the title of every report ends.
REPORT_MARK = " Shardwright report</title>"
REJECTED = "rejected"
DUPLICATES = "duplicates"
IGNORED = "ignored"
LISTS = (REJECTED, DUPLICATES, IGNORED)
INDEX = "index"
MANIFEST = "manifest"
WORK = "_work"
UNPACKED = f"{WORK}/unpacked"
COMMITS = "_commits"

# The name of the size when images keep their own.
ORIGINAL = "original"


TFRECORD = "tfrecord"
# Of each container's shards.
SUFFIXES = {
    TFRECORD: ".tfrecord",
    "array_record": ".array_record",
    "webdataset": ".tar",
    "parquet": ".parquet",
}


def is_shard(path: str, container: str = TFRECORD) -> bool:
    """Whether a glob for shards would find it. A tar or a table of the user's is none."""
    is_numbered = re.search(r"-\d+-of-\d+\.\w+$", path) and path.endswith(SUFFIXES[container])
    return path.endswith((".tfrecord", ".tfrec")) or bool(is_numbered)


def is_manifest(path: str) -> bool:
    return path.startswith(f"{MANIFEST}/") and path.endswith(".parquet")


def holds_shards(folder_name: str) -> bool:
    """Whether some layout puts shards under a top-level folder of this name."""
    return re.fullmatch(r"(tfrecords-jpeg-)?\d+x\d+", folder_name) is not None


def index_path(shard_path: str) -> str:
    # The prefix keeps it out of a glob for `train*`.
    folder, name = posixpath.split(shard_path)
    return posixpath.join(INDEX, folder, f"index-{posixpath.splitext(name)[0]}.idx")


def list_path(folder: str, number: int) -> str:
    return f"{folder}/{folder}-{number:05d}.jsonl"


def manifest_path(group: str, number: int) -> str:
    """`group` is a split, or a word for rows that have no records."""
    return f"{MANIFEST}/{MANIFEST}-{group}-{number:05d}.parquet"


def is_manifest_of(path: str, group: str) -> bool:
    return path.startswith(f"{MANIFEST}/{MANIFEST}-{group}-")


@dataclass(frozen=True)
class ShardLayout:
    name: str
    sizes: tuple[str, ...]
    container: str = TFRECORD

    def folder(self, size: str) -> str:
        if self.name == "kaggle":
            return f"tfrecords-jpeg-{size}"
        return size if len(self.sizes) > 1 else ""

    def shard_path(self, size: str, split: str, number: int, shards: int, records: int) -> str:
        if self.name == "kaggle":
            folder = "val" if split == VALIDATION else split
            digits = max(2, len(str(shards - 1)))
            name = f"{folder}/{number:0{digits}d}-{size}-{records}.tfrec"
        else:
            name = f"{split}-{number:05d}-of-{shards:05d}{SUFFIXES[self.container]}"
        return posixpath.join(self.folder(size), name)
