"""Text files, as editors and spreadsheets on any system save them."""

import codecs
import contextlib
import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO

import chardet

from beam_pipeline import storage
from beam_pipeline.errors import DataError
from beam_pipeline.sources.findings import ENCODED_AS, Diagnostics
from beam_pipeline.storage.local import explained

LONGEST_LINE = 4_000_000

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = ("cp1252", *_UNICODE, "cp932", "gb18030", "cp1251", "cp949")
# File names, numbers and markup would drown the few words that show an encoding.
_TELLING_WORD = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][@-\xff]*")
_BLOCK = 2**20


def encoding_of(data: bytes, among: tuple[str, ...] = _ENCODINGS) -> str:
    """The first of them is taken if none fits."""
    sample = data if b"\0" in data else b" ".join(dict.fromkeys(_TELLING_WORD.findall(data)))
    found = chardet.detect(sample, include_encodings=among, no_match_encoding=among[0])["encoding"]
    return codecs.lookup(found or "utf-8").name


def encoding_of_file(path: str) -> str:
    """By its first block that is not plain ASCII, which may be gigabytes in."""
    with storage.open_stream(path) as stream, explained("read", path):
        blocks = iter(functools.partial(stream.read, _BLOCK), b"")
        return encoding_of(next(itertools.filterfalse(_is_plain, blocks), b""))


def _is_plain(data: bytes) -> bool:
    return data.isascii() and b"\0" not in data


@contextlib.contextmanager
def _decoding(stream: IO[bytes], path: str, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line end reads as a newline."""
    try:
        yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
    except UnicodeError:
        raise DataError(
            f"{path} is not all in the encoding {encoding}.\n"
            "Save it as UTF-8, or name its encoding with --encoding."
        ) from None


def decode(data: bytes, path: str, encoding: str) -> str:
    with _decoding(io.BytesIO(data), path, encoding) as file:
        return file.read()


def preview(data: bytes, encoding: str | None = None) -> str:
    """For a look at the start of a file, which may be cut in a character, or be no text."""
    file = io.TextIOWrapper(io.BytesIO(data), encoding or encoding_of(data), "replace")
    return file.read().lstrip("\ufeff")


def notice(encoding: str, path: str) -> Diagnostics:
    made = Diagnostics()
    if not encoding.startswith("utf"):
        made.count(made.suspicious, ENCODED_AS + encoding, path)
    return made


class TextFile:
    """A file that is read as a stream, perhaps several times."""

    def __init__(self, path: str, encoding: str | None = None) -> None:
        self.path, self._given = path, encoding

    @functools.cached_property
    def encoding(self) -> str:
        return self._given or encoding_of_file(self.path)

    def notice(self) -> Diagnostics:
        """Of an encoding that was guessed."""
        return Diagnostics() if self._given else notice(self.encoding, self.path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[str]]:
        with (
            storage.open_stream(self.path) as stream,
            explained("read", self.path),
            _decoding(stream, self.path, self.encoding) as file,
        ):
            yield file

    def lines(self) -> Iterator[str]:
        with self.opened() as file:
            each = iter(lambda: file.readline(LONGEST_LINE + 1), "")
            for number, line in enumerate(each, start=1):
                if len(line) > LONGEST_LINE:
                    raise DataError(
                        f"{self.path}, line {number}: it is over {LONGEST_LINE:,} characters "
                        "long.\nPut each row on a line of its own."
                    )
                # Files that were joined with `cat` have a byte order mark at each seam.
                yield line.lstrip("\ufeff")
