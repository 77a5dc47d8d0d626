"""Checks the attached columns against their list and against the manifest."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import attached, image_keys, layout
from beam_pipeline.dataset.attached import KEY, FileReader
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample import tables


def find_problems(folder: str, stats: Stats) -> Iterator[str]:
    """Yields a message for each file of values that is damaged, or has a value that is stale.

    An image without a value is no problem, because a column may cover a part of the data set.
    """
    for name, column in stats.attached.items():
        if column.shards != stats.shards_digest:
            yield f"{layout.ATTACHED_LIST}: {name!r} belongs to another version of the data set"
        indexes = []
        for file in column.files:
            reader = FileReader(folder, name, column, file)
            problem = _file_problem(reader)
            if problem:
                yield f"{file.path}: {problem}"
            else:
                indexes.append(reader.index())
        if indexes:
            yield from _row_problems(folder, stats, name, pa.concat_tables(indexes))


def _file_problem(reader: FileReader) -> str | None:
    entry = storage.stat(reader.path)
    if not entry:
        return "missing"
    if entry.size != reader.file.bytes or storage.checksum(reader.path) != reader.file.crc32c:
        return f"it does not match its checksum in {layout.ATTACHED_LIST}"
    try:
        values = reader.values()
        hash_sum = attached.hash_sum(reader.index()["id"], values)
    except DataError:
        return f"it does not have the rows and the shape that {layout.ATTACHED_LIST} states"
    if values.dtype.name != reader.column.numpy_dtype or hash_sum != reader.file.hash_sum:
        return f"it does not have the values that {layout.ATTACHED_LIST} states"
    return None


def _row_problems(folder: str, stats: Stats, name: str, rows: pa.Table) -> Iterator[str]:
    try:
        images = pa.concat_tables(image_keys.read_rows(folder, stats, stats.attached[name].source))
    except DataError:
        # The check of the manifest reports its damage.
        return
    matched = tables.take(images, tables.find(rows["id"], images["id"]))
    is_known = tables.is_known(matched["id"])
    problems = {
        "for no written image": ~is_known,
        "made for other contents": is_known & ~tables.are_equal(matched[KEY], rows[KEY]),
        "for an image that has another": tables.find(rows["id"], rows["id"]) < np.arange(len(rows)),
    }
    for problem, has_problem in problems.items():
        if has_problem.any():
            example = rows["id"][int(has_problem.argmax())].as_py()
            yield (
                f"{layout.ATTACHED_LIST}: {name!r} has values {problem} "
                f"({has_problem.sum():,}, such as {example})"
            )
