"""Reads JSON files of any size, one list item at a time.

Python's own parser decodes each item. Unlike an event parser, it reports the line of a fault, and
it stops at once on deep nesting.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any

import msgspec

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.sources.formats.parsing.fields import ParseError
from beam_pipeline.sources.formats.parsing.text import TextFile

# How many characters are read at a time.
_CHUNK = 2**18
_MAX_ITEM_LENGTH = 64_000_000
# An error, or the end of a value, within this many characters of the buffer's end may only be due
# to the buffer being cut there.
_END_MARGIN = 32
_NOT_SPACE = re.compile(r"[^ \t\n\r]")
_decode = json.JSONDecoder().raw_decode


class Unread(msgspec.Struct, gc=False):
    """An item type without fields, for JSON objects that should be checked but not decoded."""


def _as_parse_error(error: Exception) -> ParseError:
    """Returns a ParseError that explains an error of Python's JSON decoder to the user."""
    if isinstance(error, RecursionError):
        return ParseError(
            "its brackets are nested hundreds deep", "Check that it is the right file."
        )
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at")
    else:
        # Python raises a plain ValueError for an integer of thousands of digits.
        cause = "a number is too long"
    return ParseError(f"it is not valid JSON ({cause})", "Correct it, or export the file again.")


def json_rows(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the line number and the content of each object in a JSON list or a JSONL file.

    Raises DataError if the file is not valid JSON, or if an item is not an object.
    """
    items = _list_items(file) if is_list(file.path) else _jsonl_values(file)
    for line, row in items:
        if not isinstance(row, dict):
            raise ParseError("it is not a JSON object in braces").at(file.path, line)
        yield line, row


def json_entries(file: TextFile) -> Iterator[tuple[int, str, Any]]:
    """Yields the line number, the key and the value of each entry of a file's top-level object."""
    with file.opened() as stream:
        yield from JsonStream(stream, file.path).entries()


def parse_json(content: str, path: str, line: int = 1) -> Any:
    """Returns the value of a JSON text that starts at `line` of the file `path`.

    Raises DataError with the line of the mistake if the text is not valid.
    """
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        line_in_content = getattr(error, "lineno", 1)
        raise _as_parse_error(error).at(path, line - 1 + line_in_content) from None


def is_json(path: str) -> bool:
    """Returns whether the path has the extension of a JSON or JSONL file."""
    return path.lower().endswith((".json", ".jsonl", ".ndjson"))


def is_list(path: str) -> bool:
    """Reads the start of a file, and returns whether it opens a JSON list."""
    return text.preview(storage.read(path, 0, 1024)).lstrip().startswith("[")


def _list_items(file: TextFile) -> Iterator[tuple[int, Any]]:
    with file.opened() as opened:
        stream = JsonStream(opened, file.path)
        yield from stream.items()
        stream.check_end()


def _jsonl_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            yield number, parse_json(line.rstrip(), file.path, number)


class JsonStream:
    """A parser that walks through a JSON file and holds only a small part of it in memory.

    Its methods raise DataError, with the file and the line, where the JSON is not valid.
    """

    def __init__(self, file: IO[str], path: str) -> None:
        self._file = file
        self._path = path
        self._buffer = ""
        # The index in the buffer of the next character to parse.
        self._position = 0
        self._is_file_exhausted = False
        # `_line` is the number of the line at the index `_lines_counted_to` of the buffer.
        self._lines_counted_to = 0
        self._line = 1
        # Whether `_decode_many` has already been tried on this buffer.
        self._tried_many = False

    def members(
        self, shapes: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[str, Iterator[tuple[int, Any]]]]:
        """Yields the key and the `items` iterator of each list in the top-level object.

        Other values are skipped, and so are any items that the caller does not consume. `shapes`
        maps a list's key to the `shape` argument for `items`.
        """
        shapes = shapes or {}
        for key in self._keys():
            if self._peek() != "[":
                self._decode_value()
                continue
            items = self.items(shapes.get(key, Any))
            yield key, items
            for _ in items:
                pass

    def entries(self) -> Iterator[tuple[int, str, Any]]:
        """Yields the line number, the key and the value of each entry of the top-level object."""
        for key in self._keys():
            line = self._current_line()
            yield line, key, self._decode_value()

    def _keys(self) -> Iterator[str]:
        """Yields each key of the top-level object. The caller must then consume the key's value."""
        self._consume("{")
        for _ in self._elements_until("}"):
            if self._peek() != '"':
                raise self._unexpected('"')
            key = self._decode_value()
            self._consume(":")
            yield key
        self.check_end()

    def check_end(self) -> None:
        """Raises DataError if anything but white space is left in the file."""
        if self._peek():
            raise self._error_here(ParseError("there is more text after the end of the JSON"))

    def items(self, shape: Any = Any) -> Iterator[tuple[int, Any]]:
        """Yields the line number and the value of each item in the list that comes next.

        `shape` is a msgspec type. An item that fits it may be yielded as an instance of that type,
        which saves decoding its other fields. Any item may also be yielded as a plain value.
        """
        self._consume("[")
        for _ in self._elements_until("]"):
            # Skipping the white space first gives the line on which the item itself starts.
            self._peek()
            line = self._current_line()
            values = self._decode_many(shape) or [self._decode_value()]
            yield from zip(itertools.repeat(line), values)

    def _decode_many(self, shape: Any) -> list[Any]:
        """Decodes most of the buffer's objects in one call, or returns [] if that is not possible.

        Large files are usually one line, and msgspec decodes a run of their items several times
        faster. The run is cut at a `},{`. If it then parses, the cut really was between two items.
        A run with anything that msgspec refuses, such as a fault or a NaN, is left to Python's
        parser.
        """
        if self._tried_many:
            return []
        self._tried_many = True
        search_start = max(0, len(self._buffer) - _CHUNK // 4)
        end = 1 + max(self._buffer.rfind(gap, search_start) for gap in ("},{", "}, {"))
        run = self._buffer[self._position : end]
        # All items of a run are reported with one line number, so the run must be on one line.
        if not run or "\n" in run:
            return []
        for list_type in (list[shape], list):
            try:
                values = msgspec.json.decode(f"[{run}]", type=list_type)
            except (msgspec.DecodeError, ValueError, RecursionError):
                continue
            self._position = end
            # The next item is probably cut off, and failing to parse it would cost more.
            self._read_more()
            return values
        return []

    def _elements_until(self, closer: str) -> Iterator[None]:
        """Yields once before each element of a list or object, and consumes commas and `closer`."""
        if self._peek() == closer:
            self._position += 1
            return
        yield
        while self._consume("," + closer) == ",":
            yield

    def _consume(self, expected: str) -> str:
        """Consumes and returns the next character, which must be one of those in `expected`."""
        char = self._peek()
        if not char or char not in expected:
            raise self._unexpected(expected)
        self._position += 1
        return char

    def _unexpected(self, expected: str) -> DataError:
        """Returns the error for a next character that is none of those in `expected`."""
        char = self._peek()
        actual = repr(char) if char else "the end of the file"
        cause = f"expected {' or '.join(expected)} but found {actual}"
        return self._error_here(_as_parse_error(json.JSONDecodeError(cause, "", 0)))

    def _peek(self) -> str:
        """Skips white space and returns the next character unconsumed, or "" at the file's end."""
        while True:
            match = _NOT_SPACE.search(self._buffer, self._position)
            if match:
                self._position = match.start()
                return match[0]
            self._position = len(self._buffer)
            if self._is_file_exhausted:
                return ""
            self._read_more()

    def _decode_value(self) -> Any:
        """Consumes and returns the next value, reading more of the file until it is complete."""
        self._peek()
        while True:
            try:
                value, end = _decode(self._buffer, self._position)
                if self._is_file_exhausted or end < len(self._buffer) - _END_MARGIN:
                    self._position = end
                    return value
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _END_MARGIN
                may_be_cut_off = is_near_end or "Unterminated" in error.msg
                if self._is_file_exhausted or not may_be_cut_off:
                    self._position = error.pos
                    raise self._error_here(_as_parse_error(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._error_here(_as_parse_error(error)) from None
            self._read_more()

    def _read_more(self) -> None:
        """Drops the parsed part of the buffer, and appends the next chunk of the file."""
        unparsed = self._buffer[self._position :]
        if len(unparsed) > _MAX_ITEM_LENGTH:
            cause = f"one value is over {_MAX_ITEM_LENGTH:,} characters long"
            raise self._error_here(ParseError(cause))
        # The lines of the parsed part must be counted before it is dropped.
        self._current_line()
        self._tried_many = False
        # The buffer at least doubles, so that a long value is not parsed over and over.
        chunk = self._file.read(max(_CHUNK, len(unparsed)))
        self._buffer = unparsed + chunk
        self._position = 0
        self._lines_counted_to = 0
        self._is_file_exhausted = not chunk

    def _current_line(self) -> int:
        # Finding that there is no line break is many times faster than counting none.
        first_break = self._buffer.find("\n", self._lines_counted_to, self._position)
        if first_break >= 0:
            self._line += self._buffer.count("\n", first_break, self._position)
        self._lines_counted_to = self._position
        return self._line

    def _error_here(self, error: ParseError) -> DataError:
        return error.at(self._path, self._current_line())
