"""Finds the rows of a table in a JSON file: a list of objects, which may lie inside an object."""

import io
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from beam_pipeline.errors import DataError
from beam_pipeline.sources.formats.parsing import delimited
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.json_stream import JsonStream, json_rows
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.rows import extension

_HEAD_LENGTH = 256_000
# Valid JSON never has this, so a file that does has a row on each line.
_NEXT_LINE = re.compile(r"\}\s*\n\s*\{")
# COCO's lists refer to each other by ids, so none of them is a table by itself.
_COCO_LIST = re.compile(r'"(images|annotations|categories|licenses)"\s*:\s*\[')


class FirstRow(NamedTuple):
    """The first row of a table in JSON, and where the rows are."""

    # The key of the rows in the top-level object, or None if the file is a list.
    key: str | None
    values: dict[str, Any]


def first_row(head: str) -> FirstRow | None:
    """Returns the first row in the start of a JSON file, or None if it shows no table.

    In an object, the rows are the first list of objects, and they must name their image files.
    """
    stream = JsonStream(io.StringIO(head), path="")
    is_list = head.lstrip().startswith("[")
    lists = [(None, stream.items())] if is_list else stream.members()
    try:
        for key, items in lists:
            _, item = next(items, (0, None))
            if isinstance(item, dict):
                row = FirstRow(key, item)
                return row if is_list or _stands_alone(row, head) else None
    except DataError:
        pass
    return None


def _stands_alone(row: FirstRow, head: str) -> bool:
    """Tells whether a list in an object is a whole table, and not a part of COCO or of one line."""
    texts = [value for value in row.values.values() if isinstance(value, str)]
    if not any(map(delimited.names_image, texts)) or _NEXT_LINE.search(head):
        return False
    coco_lists = set(_COCO_LIST.findall(head))
    if coco_lists - {row.key}:
        return False
    # A large COCO file shows only its first list.
    has_ids = "id" in row.values or "segments_info" in row.values
    return "sentences" in row.values or not (coco_lists and has_ids)


def rows(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the line number and the content of each row of a JSON or JSONL file, streaming it."""
    first = None
    if extension(file.path) == ".json":
        with file.opened() as opened:
            first = first_row(opened.read(_HEAD_LENGTH))
    if not first or first.key is None:
        yield from json_rows(file)
        return
    with file.opened() as opened:
        for key, items in JsonStream(opened, file.path).members():
            if key != first.key:
                continue
            for line, item in items:
                if not isinstance(item, dict):
                    raise ParseError("it is not a JSON object in braces").at(file.path, line)
                yield line, _with_whole_path(item)


def _with_whole_path(row: dict[str, Any]) -> dict[str, Any]:
    """Returns the row with its folder before its `filename`, if Karpathy's `filepath` gives one."""
    folder = row.get("filepath")
    name = row.get("filename")
    if not (isinstance(folder, str) and isinstance(name, str)) or delimited.names_image(folder):
        return row
    return row | {"filename": posixpath.join(folder, name)}
