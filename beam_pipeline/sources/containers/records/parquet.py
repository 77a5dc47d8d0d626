"""Parquet with pictures in a column, as Hugging Face's `datasets` and img2dataset write it."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from beam_pipeline.sources.containers.container import Damage, Opened, allowance_for
from beam_pipeline.sources.containers.records import Outline, RecordFormat, Row
from beam_pipeline.sources.layout.columns import cells
from beam_pipeline.sources.layout.columns.cells import Declared, UnreadImage

_BYTES_PER_PIECE, _BYTES_AT_ONCE, _MOST_ROWS_AT_ONCE = 256_000_000, 4_000_000, 1024


@contextlib.contextmanager
def _file(opened: Opened) -> Iterator[Any]:
    import pyarrow as pa  # Worker processes are spared it.
    from pyarrow import parquet

    source = opened.local_path or opened.stream.raw
    try:
        with parquet.ParquetFile(
            source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise Damage(f"it is cut short or damaged ({cause.rstrip('.')})") from None
    finally:
        pa.default_memory_pool().release_unused()


def _chunks(file: Any, number: int) -> list[Any]:
    group = file.metadata.row_group(number)
    return list(map(group.column, range(group.num_columns)))


def _outline(opened: Opened) -> Outline:
    with _file(opened) as file:
        sizes = [file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)]
        numbers = (start // _BYTES_PER_PIECE for start in itertools.accumulate(sizes, initial=0))
        groups = itertools.groupby(zip(numbers, range(len(sizes)), strict=False), lambda p: p[0])
        pieces = tuple(tuple(number for _, number in each) for _, each in groups)
        declared = Declared(image_columns=set(_picture_columns(file).values()))
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            described = json.loads(file.schema_arrow.metadata[b"huggingface"])
            declared.classes |= _class_names(described["info"]["features"], "")
        return Outline(declared, pieces, file.metadata.num_rows)


def _picture_columns(file: Any) -> dict[str, str]:
    """The key of each leaf that holds the bytes of one of Hugging Face's images."""
    leaves = {file.schema.column(n).path for n in range(len(file.schema))}
    stems = (each.removesuffix(".bytes") for each in leaves if each.endswith(".bytes"))
    return {f"{s}.bytes": s.replace(".list.element", "").replace(".", "/") for s in stems}


def _class_names(feature: Any, key: str) -> Iterator[tuple[str, dict[int, str]]]:
    if isinstance(feature, list):
        yield from _class_names(feature[0], key)
    elif feature.get("_type") == "ClassLabel":
        yield key, dict(enumerate(map(str, feature["names"])))
    elif "_type" not in feature:
        for name, inner in feature.items():
            yield from _class_names(inner, f"{key}/{name}".lstrip("/"))
    elif "feature" in feature:
        yield from _class_names(feature["feature"], key)


def _rows(opened: Opened, piece: tuple[int, ...], wants_pictures: bool) -> Iterator[Row]:
    with _file(opened) as file:
        counts = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        leaves = list(map(file.schema.column, range(len(file.schema))))
        binary = {c.path for c in leaves if (c.physical_type, str(c.logical_type)) == _BINARY}
        skipped, keys = set() if wants_pictures else binary, _picture_columns(file)
        wanted = [each.path for each in leaves if each.path not in skipped]
        for group in (group for group in piece if counts[group]):
            sizes = {
                c.path_in_schema: _checked_size(c) // counts[group] for c in _chunks(file, group)
            }
            unread = {keys.get(path, path): [UnreadImage(sizes[path])] for path in skipped}
            at_once = max(1, min(_MOST_ROWS_AT_ONCE, _BYTES_AT_ONCE // (1 + sum(sizes.values()))))
            batches = file.iter_batches(at_once, [group], wanted, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            first = sum(counts[:group])
            for number, row in enumerate(rows if wanted else [{}] * counts[group], first):
                yield Row(number, cells.flattened(row) | unread)


_BINARY = "BYTE_ARRAY", "None"


def _checked_size(chunk: Any) -> int:
    """Of one row group's column. A page is unpacked whole, so this is all that bounds a bomb."""
    size: int = chunk.total_uncompressed_size
    if size > allowance_for(chunk.total_compressed_size):
        cause = f"its column {chunk.path_in_schema} expands to {size:,} bytes, and may be a bomb"
        raise Damage(cause, "If you trust it, write it again without compression.")
    return size


FORMAT = RecordFormat(lambda head: head.startswith(b"PAR1"), _rows, _outline, is_sequential=False)
