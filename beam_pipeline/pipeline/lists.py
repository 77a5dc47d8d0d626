"""The step functions that need to see files from many work units together.

They write the lists of rejected, ignored and duplicate files that lie next to the shards, and count
what --overwrite changes. All of this shares one shuffle: values are yielded under the tag `to_list`
with the key `(kind, bucket)`, and `make_list` receives them.
"""

import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from beam_pipeline.curation import duplicates
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.pipeline import counters
from beam_pipeline.pipeline.encode import MOVED, Conversion
from beam_pipeline.pipeline.steps import Outputs
from beam_pipeline.sources import listing
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.scan_result import IgnoredFile
from beam_pipeline.writing import replaced

_FILES_PER_LIST = 200_000


def partition_ignored(files: list[IgnoredFile], conversion: Conversion, total: int) -> Outputs:
    """Yields ignored files under `to_list`, by a hash of their paths relative to the input.

    `total` is the number of ignored files in the whole run, which decides the number of lists.
    """
    if conversion.transaction.state != "to_do":
        return
    root = conversion.wanted.options.input
    list_count = 1 + total // _FILES_PER_LIST
    files_by_list = defaultdict(list)
    for path, reason in files:
        name = listing.image_id(path[paths.id_start(path, root) :])
        list_number = zlib.crc32(name.encode(errors="surrogatepass")) % list_count
        files_by_list[list_number].append(IgnoredFile(name, reason))
    for list_number, listed_files in files_by_list.items():
        yield "to_list", (layout.IGNORED, list_number), listed_files


def read_replaced(conversion: Conversion) -> Outputs:
    """Yields the rows of the data set that --overwrite replaces, if any, under `to_list`.

    It also adds the number of renumbered classes to a counter.
    """
    old = conversion.replaced
    if not old:
        return
    renumbered = replaced.count_renumbered(old, conversion.context.spec)
    counters.add(counters.CLASSES_RENUMBERED, renumbered)
    for bucket, rows in replaced.partition_old_rows(conversion.transaction.output, old):
        yield "to_list", (MOVED, bucket), rows


def make_list(key: tuple[str, Any], values: Iterable[Any], conversion: Conversion) -> Outputs:
    """Processes one bucket of `to_list` values, according to the kind in its key.

    Its outputs are:
        staged: The `StagedFile` of a list of rejected, ignored or duplicate files.
        duplicates: Each group of identical files, for the sum `DuplicateStats`.
    """
    kind, bucket = key
    if kind == MOVED:
        counters.add(counters.IMAGES_MOVED, replaced.count_moved(values))
    elif kind == layout.DUPLICATES:
        yield from _list_copies(bucket, values, conversion)
    else:
        files = sorted(itertools.chain.from_iterable(values))
        lines = [_json_line(file._asdict()) for file in files]
        yield "staged", _stage_list(kind, bucket, lines, conversion)


def _list_copies(number: int, bucket: Iterable[pa.Table], conversion: Conversion) -> Outputs:
    """Finds the groups of identical files in one bucket, and stages their list.

    It yields each group's description under `duplicates`, and the list's file under `staged`. A
    bucket without copies yields nothing.
    """
    lines = []
    for description in duplicates.find_groups(bucket):
        lines.append(_json_line(description.model_dump()))
        yield "duplicates", description
    if lines:
        yield "staged", _stage_list(layout.DUPLICATES, number, lines, conversion)


def _json_line(item: dict[str, Any]) -> bytes:
    return json.dumps(item, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _stage_list(folder: str, number: int, lines: list[bytes], conversion: Conversion) -> StagedFile:
    return conversion.transaction.stage(layout.list_path(folder, number), b"".join(lines))
