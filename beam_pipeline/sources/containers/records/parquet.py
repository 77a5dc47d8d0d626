"""Reads Parquet with images in a column, as Hugging Face's `datasets` and img2dataset write it."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from beam_pipeline.sources.containers.container import Damage, Opened, allowance_for
from beam_pipeline.sources.containers.records import Outline, RecordFormat, Row
from beam_pipeline.sources.layout.columns import cells
from beam_pipeline.sources.layout.columns.cells import Declared, UnreadImage

# The row groups of a file are divided into pieces of about this size, with a task for each.
_BYTES_PER_PIECE = 256_000_000
# These bound the batch of rows that is in memory at one time.
_BYTES_AT_ONCE = 4_000_000
_MOST_ROWS_AT_ONCE = 1024


@contextlib.contextmanager
def _open_parquet(opened: Opened) -> Iterator[Any]:
    """Yields a `ParquetFile`, and turns Arrow's errors in the `with` block into Damage."""
    # These imports are here so that worker processes, which read no Parquet, do not pay for them.
    import pyarrow as pa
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


def _outline(opened: Opened) -> Outline:
    """Returns what a Parquet file's metadata says, without reading any row.

    That is the image columns and class names that it declares, the pieces that can be read in
    parallel, and the number of rows.
    """
    with _open_parquet(opened) as file:
        pieces = _pieces(file)
        declared = Declared(image_columns=set(_image_columns(file).values()))
        # Hugging Face describes the columns in the schema's metadata. Other files lack that.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            description = json.loads(file.schema_arrow.metadata[b"huggingface"])
            declared.classes |= _class_names(description["info"]["features"], "")
        return Outline(declared, pieces, file.metadata.num_rows)


def _pieces(file: Any) -> tuple[tuple[int, ...], ...]:
    """Returns the numbers of the row groups in each piece of the file."""
    groups_by_piece: dict[int, list[int]] = {}
    offset = 0
    for group in range(file.num_row_groups):
        groups_by_piece.setdefault(offset // _BYTES_PER_PIECE, []).append(group)
        offset += file.metadata.row_group(group).total_byte_size
    return tuple(map(tuple, groups_by_piece.values()))


def _leaf_columns(file: Any) -> list[Any]:
    return [file.schema.column(index) for index in range(len(file.schema))]


def _image_columns(file: Any) -> dict[str, str]:
    """Maps the Parquet path of each Hugging Face image's bytes to the image's key in a row."""
    keys = {}
    for column in _leaf_columns(file):
        if column.path.endswith(".bytes"):
            parent = column.path.removesuffix(".bytes")
            keys[column.path] = parent.replace(".list.element", "").replace(".", "/")
    return keys


def _class_names(feature: Any, key: str) -> Iterator[tuple[str, dict[int, str]]]:
    """Yields the key and the class names of each `ClassLabel` in a Hugging Face feature."""
    if isinstance(feature, list):
        yield from _class_names(feature[0], key)
    elif feature.get("_type") == "ClassLabel":
        yield key, dict(enumerate(map(str, feature["names"])))
    elif "_type" not in feature:
        for name, inner in feature.items():
            yield from _class_names(inner, f"{key}/{name}".lstrip("/"))
    elif "feature" in feature:
        yield from _class_names(feature["feature"], key)


def _rows(opened: Opened, piece: tuple[int, ...], wants_images: bool) -> Iterator[Row]:
    """Yields a piece's rows. Without `wants_images`, each binary column holds an `UnreadImage`."""
    with _open_parquet(opened) as file:
        row_counts = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        columns = _leaf_columns(file)
        skipped = set()
        if not wants_images:
            skipped = {column.path for column in columns if _is_binary(column)}
        wanted = [column.path for column in columns if column.path not in skipped]
        image_keys = _image_columns(file)
        for group in piece:
            if not row_counts[group]:
                continue
            sizes = _bytes_per_row(file.metadata.row_group(group))
            unread = {image_keys.get(path, path): [UnreadImage(sizes[path])] for path in skipped}
            rows_that_fit = _BYTES_AT_ONCE // (1 + sum(sizes.values()))
            batch_size = max(1, min(_MOST_ROWS_AT_ONCE, rows_that_fit))
            batches = file.iter_batches(batch_size, [group], wanted, use_threads=False)
            rows: Iterable[dict[str, Any]]
            if wanted:
                rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            else:
                rows = [{}] * row_counts[group]
            first_number = sum(row_counts[:group])
            for number, row in enumerate(rows, first_number):
                yield Row(number, cells.flattened(row) | unread)


def _is_binary(column: Any) -> bool:
    """Tells whether a column holds raw bytes, and not text."""
    return column.physical_type == "BYTE_ARRAY" and str(column.logical_type) == "None"


def _bytes_per_row(row_group: Any) -> dict[str, int]:
    """Returns the mean uncompressed size of a row's value, by the path of each column."""
    chunks = map(row_group.column, range(row_group.num_columns))
    return {chunk.path_in_schema: _checked_size(chunk) // row_group.num_rows for chunk in chunks}


def _checked_size(chunk: Any) -> int:
    """Returns the uncompressed size of one column of a row group, or raises Damage for a bomb.

    Arrow decompresses a page whole, so this check is the only limit on how far a page expands.
    """
    size: int = chunk.total_uncompressed_size
    if size > allowance_for(chunk.total_compressed_size):
        cause = f"its column {chunk.path_in_schema} expands to {size:,} bytes, and may be a bomb"
        raise Damage(cause, "If you trust it, write it again without compression.")
    return size


FORMAT = RecordFormat(
    recognises=lambda head: head.startswith(b"PAR1"),
    rows=_rows,
    outline=_outline,
    is_sequential=False,
)
