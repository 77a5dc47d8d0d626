"""What only shows when many files are seen together: the lists beside the shards, and copies."""

import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from beam_pipeline.curation import duplicates
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.parts import Part
from beam_pipeline.pipeline import counters
from beam_pipeline.pipeline.encode import HASHES, MOVED, Conversion
from beam_pipeline.pipeline.steps import Outputs
from beam_pipeline.selection.units import UnitKey
from beam_pipeline.sources import listing
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.scan_result import IgnoredFile
from beam_pipeline.writing import replaced

_FILES_PER_LIST = 200_000


def partition_ignored(files: list[IgnoredFile], conversion: Conversion, total: int) -> Outputs:
    if conversion.transaction.state != "to_do":
        return
    root, lists = conversion.wanted.options.input, defaultdict(list)
    for path, reason in files:
        name = listing.image_id(path[paths.id_start(path, root) :])
        number = zlib.crc32(name.encode(errors="surrogatepass")) % (1 + total // _FILES_PER_LIST)
        lists[number].append(IgnoredFile(name, reason))
    yield from (("to_list", (layout.IGNORED, number), own) for number, own in lists.items())


def read_replaced(conversion: Conversion) -> Outputs:
    if old := conversion.replaced:
        counters.add(
            counters.CLASSES_RENUMBERED, replaced.count_renumbered(old, conversion.context.spec)
        )
        shares = replaced.old_rows(conversion.transaction.output, old)
        yield from (("to_list", (MOVED, bucket), rows) for bucket, rows in shares)


def make_list(key: tuple[str, Any], values: Iterable[Any], conversion: Conversion) -> Outputs:
    """Yields `staged` lists, the sum of `duplicates`, and the `skips` of each unit."""
    (kind, number), mode = key, conversion.wanted.options.curation.duplicates
    if kind == MOVED:
        counters.add(counters.IMAGES_MOVED, replaced.count_moved(values))
    elif kind == HASHES:
        for group in duplicates.find_near_groups(number, values):
            yield from _skips(group, mode, is_near=True)
    elif kind == layout.DUPLICATES:
        yield from _list_copies(number, values, conversion)
    else:
        items = sorted(itertools.chain.from_iterable(values))
        yield "staged", _stage(kind, number, [_line(item._asdict()) for item in items], conversion)


def _list_copies(number: int, bucket: Iterable[pa.Table], conversion: Conversion) -> Outputs:
    mode, lines = conversion.wanted.options.curation.duplicates, []
    for group in duplicates.find_groups(bucket):
        described = duplicates.describe(group, mode)
        lines.append(_line(described.model_dump()))
        yield "duplicates", described
        yield from _skips(group, mode, is_near=False)
    if lines:
        yield "staged", _stage(layout.DUPLICATES, number, lines, conversion)


def _skips(group: duplicates.Group, mode: str, is_near: bool) -> Iterator[tuple[Any, ...]]:
    return (
        ("skips", unit, (row, why)) for unit, row, why in duplicates.drops(group, mode, is_near)
    )


def _line(item: dict[str, Any]) -> bytes:
    return json.dumps(item, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _stage(folder: str, number: int, lines: list[bytes], conversion: Conversion) -> StagedFile:
    return conversion.transaction.stage(layout.list_path(folder, number), b"".join(lines))


def skip_copies(key: UnitKey, values: Iterable[tuple[Any, Any]], conversion: Conversion) -> Outputs:
    """Given a unit's part with its totals, and its skips, yields what is left of the first two."""
    skips = []
    for value in values:
        if isinstance(value[0], Part):
            part, totals = value
        else:
            skips.append(value)
    if skips:
        # Of several reasons, the same one counts on every runner.
        with conversion.transaction.watching_for_conflict():
            part, rows = part.without(dict(sorted(skips, reverse=True)))
        totals = WriteStats.of(key[0], rows)
    yield from (("parts", key[0], part), ("totals", totals))
