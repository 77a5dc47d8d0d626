"""JSON files of any size, one list item at a time.

The standard parser reads each item. Unlike an event parser, it tells the line of a fault, and
stops at once on deep nesting.
"""

import contextlib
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

_CHUNK = 2**20
_LARGEST_ITEM = 64_000_000
# An error or a value this near the end of the buffer may be the cut's doing.
_MARGIN = 32
_NOT_SPACE = re.compile(r"[^ \t\n\r]")
_decode = json.JSONDecoder().raw_decode


class Unread(msgspec.Struct, gc=False):
    """As a `shape`, it has objects checked but not decoded."""


def _fault(error: Exception) -> ParseError:
    if isinstance(error, RecursionError):
        return ParseError(
            "its brackets are nested hundreds deep", "Check that it is the right file."
        )
    cause = (
        error.msg.removesuffix(" at")
        if isinstance(error, json.JSONDecodeError)
        else "a number is too long"
    )
    return ParseError(f"it is not valid JSON ({cause})", "Correct it, or export the file again.")


def json_rows(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """The line and the object of each row: one on each line, or all in one list."""
    for line, row in _list_items(file) if is_list(file.path) else _line_values(file):
        if not isinstance(row, dict):
            raise ParseError("it is not a JSON object in braces").at(file.path, line)
        yield line, row


def json_entries(file: TextFile) -> Iterator[tuple[int, str, Any]]:
    """The line, the name and the value of each member of the top object."""
    with file.opened() as stream:
        yield from JsonStream(stream, file.path).entries()


def parse_json(content: str, path: str, line: int = 1) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _fault(error).at(path, line - 1 + getattr(error, "lineno", 1)) from None


def is_json(path: str) -> bool:
    return path.lower().endswith((".json", ".jsonl", ".ndjson"))


def is_list(path: str) -> bool:
    return text.preview(storage.read(path, 0, 1024)).lstrip().startswith("[")


def _list_items(file: TextFile) -> Iterator[tuple[int, Any]]:
    with file.opened() as opened:
        stream = JsonStream(opened, file.path)
        yield from stream.items()
        stream.check_end()


def _line_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            yield number, parse_json(line.rstrip(), file.path, number)


class JsonStream:
    def __init__(self, file: IO[str], path: str) -> None:
        self._file, self._path = file, path
        self._buffer, self._at, self._ended = "", 0, False
        self._counted, self._line = 0, 1
        # Whether `_objects_at_once` has seen this buffer.
        self._tried = False

    def members(
        self, shapes: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[str, Iterator[tuple[int, Any]]]]:
        """The name and the `items` of each list in the top object. Unread items are skipped."""
        for name in self._names():
            if self._peek() != "[":
                self._value()
                continue
            items = self.items((shapes or {}).get(name, Any))
            yield name, items
            for _ in items:
                pass

    def entries(self) -> Iterator[tuple[int, str, Any]]:
        return ((self._line_at(self._at), name, self._value()) for name in self._names())

    def _names(self) -> Iterator[str]:
        """Of the top object's members. The caller takes each value."""
        self._take("{")
        for _ in self._until("}"):
            name = self._value() if self._peek() == '"' else self._take('"')
            self._take(":")
            yield name
        self.check_end()

    def check_end(self) -> None:
        if self._peek():
            raise self._error(ParseError("more follows the end of the JSON"))

    def items(self, shape: Any = Any) -> Iterator[tuple[int, Any]]:
        """The line and the value of each item in the list that comes next.

        `shape` is a msgspec type. Items that fit it may come as one, with other fields undecoded.
        """
        self._take("[")
        for _ in self._until("]"):
            self._peek()
            line = self._line_at(self._at)
            yield from zip(itertools.repeat(line), self._objects_at_once(shape) or [self._value()])

    def _objects_at_once(self, shape: Any) -> list[Any]:
        """Large files are one line. msgspec takes a run of their items several times faster.

        If the run parses, it was cut between two items. Whatever else it holds, such as a fault
        or a NaN, is left to the standard parser.
        """
        if self._tried:
            return []
        self._tried = True
        near_end = max(0, len(self._buffer) - _CHUNK // 16)
        end = max(self._buffer.rfind(seam, near_end) for seam in ("},{", "}, {")) + 1
        run = self._buffer[self._at : end]
        for kind in dict.fromkeys([list[shape], list]) if run and "\n" not in run else ():
            with contextlib.suppress(ValueError, RecursionError):
                values, self._at = msgspec.json.decode(f"[{run}]", type=kind), end
                return values
        return []

    def _until(self, closer: str) -> Iterator[None]:
        if self._peek() == closer:
            self._at += 1
            return
        yield
        while self._take("," + closer) == ",":
            yield

    def _take(self, expected: str) -> str:
        char = self._peek()
        if not char or char not in expected:
            found = repr(char) if char else "the end of the file"
            cause = f"{found} stands where {' or '.join(expected)} should"
            raise self._error(_fault(json.JSONDecodeError(cause, "", 0)))
        self._at += 1
        return char

    def _peek(self) -> str:
        while not (match := _NOT_SPACE.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if self._ended:
                return ""
            self._read_more()
        self._at = match.start()
        return match[0]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _decode(self._buffer, self._at)
                if self._ended or end < len(self._buffer) - _MARGIN:
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._buffer) - _MARGIN or "Unterminated" in error.msg
                if self._ended or not is_cut:
                    self._at = error.pos
                    raise self._error(_fault(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_fault(error)) from None
            self._read_more()

    def _read_more(self) -> None:
        rest = self._buffer[self._at :]
        if len(rest) > _LARGEST_ITEM:
            raise self._error(ParseError(f"one value is over {_LARGEST_ITEM:,} characters long"))
        self._line_at(self._at)
        self._tried = False
        more = self._file.read(max(_CHUNK, len(rest)))
        self._buffer, self._at, self._counted, self._ended = rest + more, 0, 0, not more

    def _line_at(self, place: int) -> int:
        self._line += self._buffer.count("\n", self._counted, place)
        self._counted = place
        return self._line

    def _error(self, parse_error: ParseError) -> DataError:
        return parse_error.at(self._path, self._line_at(self._at))
