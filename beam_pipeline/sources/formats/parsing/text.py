"""Text files, as editors and spreadsheets on any system save them."""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import IO

import chardet

from beam_pipeline import stops, storage
from beam_pipeline.errors import DataError
from beam_pipeline.sources.scan_result import ENCODED_AS, Diagnostics
from beam_pipeline.storage.local import explained

LONGEST_LINE = 4_000_000

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Windows saves text in around the world. A stop offers the common ones wherever they fit.
_COMMON = ("cp1252", "gb18030", "cp932", "cp1251", "cp949", "big5hkscs")
_LEGACY = (*_COMMON, "cp1250", "cp1254", "cp1253", "cp1255", "cp1256", "cp1257", "cp874")
# A few accented words give chardet a confidence of up to 0.4, also for a wrong encoding.
_SURE = 0.5
_BYTES_TO_DETECT = 200_000
_LIKELIEST = 3
_EXCERPT = 60


def _detect(data: bytes, among: tuple[str, ...]) -> tuple[str, float]:
    # Most files are plain ASCII, and a set may have a million of them.
    if data.isascii() and b"\0" not in data:
        return "utf-8", 1.0
    found = chardet.detect(data, include_encodings=among, no_match_encoding=among[0])
    return codecs.lookup(found["encoding"] or "utf-8").name, found["confidence"]


def encoding_of(data: bytes, among: tuple[str, ...] = ()) -> str:
    """Returns the likeliest encoding.

    With `among`, the data is an archive's paths, one on each line, in one of those encodings.
    """
    if not among:
        return _detect(data, _UNICODE + _LEGACY)[0]
    # Thousands of paths repeat the few words that show an encoding, among numbers that drown them.
    words = dict.fromkeys(re.findall(rb"[A-Za-z]{0,20}[\x80-\xff][@-\xff]*", data))
    return _detect(b" ".join(words), among)[0]


def sure_encoding(data: bytes) -> str:
    """Returns the encoding if it can be told for sure, and else UTF-8.

    Reading other text as UTF-8 fails, and the run then stops to ask.
    """
    name, confidence = _detect(data, _UNICODE + _LEGACY)
    return name if confidence >= _SURE else "utf-8"


@contextlib.contextmanager
def _decoding(stream: IO[bytes], path: str, encoding: str) -> Iterator[IO[str]]:
    """Gives the stream as text, in which every kind of line end reads as a newline."""
    try:
        yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
    except UnicodeError as error:
        ways = []
        if isinstance(error, UnicodeDecodeError):
            for name, line in _readings(error).items():
                ways.append(stops.Way(f"If one of its lines says {line!r}", {"encoding": name}))
        raise stops.stop(
            f"{path} is not all in the encoding {encoding}.",
            *ways,
            advice="--encoding takes any other encoding too, and holds for all text files of the "
            "run. If they differ, save them as UTF-8.",
        ) from None


def _readings(error: UnicodeDecodeError) -> dict[str, str]:
    """Returns the line that failed as each likely encoding reads it, the most common first."""
    before = error.object[: error.start].replace(b"\r", b"\n").rpartition(b"\n")[2]
    rest = error.object[error.start :].splitlines(keepends=True)[0]
    line = before + rest
    confidence: dict[str, float] = {}
    for found in chardet.detect_all(line, ignore_threshold=True, include_encodings=_LEGACY):
        confidence[codecs.lookup(found["encoding"] or "utf-8").name] = found["confidence"]

    # Where several encodings read the line alike, the most common one stands for them.
    names: dict[str, str] = {}
    for name in _LEGACY:
        with contextlib.suppress(UnicodeError):
            # A line without its line end may have been cut in its last character.
            decoded = codecs.getincrementaldecoder(name)().decode(line, final=False)
            names.setdefault(_excerpt(decoded), name)

    ranked = sorted(names, key=lambda reading: -confidence.get(names[reading], 0))
    return {
        names[reading]: reading
        for reading in names
        if reading in ranked[:_LIKELIEST] or names[reading] in _COMMON
    }


def _excerpt(line: str) -> str:
    """Returns the part of a long line around its first character that is not ASCII."""
    found = re.search(r"[^\x00-\x7f]", line)
    start = max(0, found.start() - _EXCERPT // 2) if found else 0
    return line[start : start + _EXCERPT].strip()


def decode(data: bytes, path: str, encoding: str) -> str:
    with _decoding(io.BytesIO(data), path, encoding) as file:
        return file.read()


def preview(data: bytes, encoding: str | None = None) -> str:
    """Decodes the start of a file, which may be cut in a character, or be no text."""
    file = io.TextIOWrapper(io.BytesIO(data), encoding or encoding_of(data), "replace")
    return file.read().lstrip("\ufeff")


def notice(encoding: str, path: str) -> Diagnostics:
    """Returns the warning about an encoding that was detected, unless that is Unicode."""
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
        if self._given:
            return self._given
        with storage.open_stream(self.path) as stream, explained("read", self.path):
            return sure_encoding(stream.read(_BYTES_TO_DETECT))

    def notice(self) -> Diagnostics:
        """Returns the warning about its encoding, if there is one."""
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
