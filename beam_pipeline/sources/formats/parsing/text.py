"""Reads text files in any encoding and with any line ends that editors and spreadsheets save."""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import IO

from beam_pipeline import stops, storage
from beam_pipeline.errors import DataError
from beam_pipeline.sources.scan_result import ENCODED_AS, Diagnostics
from beam_pipeline.storage.local import explained

# In characters. A longer line is refused, so that a wrong file cannot fill the memory.
LONGEST_LINE = 4_000_000

_UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# The legacy encodings are those in which Windows saves text around the world. When a file cannot be
# decoded, the user is offered each common one that fits, and the few most likely of the others.
_COMMON_ENCODINGS = ("cp1252", "gb18030", "cp932", "cp1251", "cp949", "big5hkscs")
_RARE_ENCODINGS = ("cp1250", "cp1254", "cp1253", "cp1255", "cp1256", "cp1257", "cp874")
_LEGACY_ENCODINGS = _COMMON_ENCODINGS + _RARE_ENCODINGS
_ENCODINGS = _UNICODE_ENCODINGS + _LEGACY_ENCODINGS
_LIKELY_ENCODINGS_TO_OFFER = 3
# A few accented words give chardet a confidence of up to 0.4, even for a wrong encoding.
_MIN_CONFIDENCE = 0.5
_BYTES_TO_DETECT = 200_000
_EXCERPT_LENGTH = 60


def _detect(data: bytes, among: tuple[str, ...]) -> tuple[str, float]:
    """Returns the most likely of these encodings, and a confidence from 0 to 1."""
    # A call takes 0.3 ms, and a data set may have a million label files in plain ASCII.
    if data.isascii() and b"\0" not in data:
        return "utf-8", 1.0
    import chardet  # Imported here, because nearly all text is UTF-8.

    guess = chardet.detect(data, include_encodings=among, no_match_encoding=among[0])
    return codecs.lookup(guess["encoding"] or "utf-8").name, guess["confidence"]


def encoding_of(data: bytes, among: tuple[str, ...] = _ENCODINGS) -> str:
    """Returns the most likely of these encodings for the data, however low the confidence is."""
    encoding, _ = _detect(data, among)
    return encoding


def sure_encoding(data: bytes) -> str:
    """Returns the encoding of the data if it can be detected with confidence, or else UTF-8.

    Reading text in another encoding as UTF-8 fails, and the run then stops to ask the user.
    """
    encoding, confidence = _detect(data, _ENCODINGS)
    return encoding if confidence >= _MIN_CONFIDENCE else "utf-8"


@contextlib.contextmanager
def _decoding(stream: IO[bytes], path: str, encoding: str) -> Iterator[IO[str]]:
    """Yields a binary stream as text, in which every kind of line end reads as a newline.

    A decoding error in the `with` block becomes a stop that offers the likely encodings.
    """
    try:
        yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
    except UnicodeError as error:
        ways = []
        if isinstance(error, UnicodeDecodeError):
            for name, line in _encodings_to_offer(error).items():
                ways.append(stops.Way(f"If one of its lines says {line!r}", {"encoding": name}))
        raise stops.stop(
            f"{path} is not all in the encoding {encoding}.",
            *ways,
            advice="--encoding takes any other encoding too, and applies to all text files of the "
            "run. If the files have different encodings, save them as UTF-8.",
        ) from None


def _encodings_to_offer(error: UnicodeDecodeError) -> dict[str, str]:
    """Maps each likely encoding to how it reads the line that failed, the most common first."""
    line_start = error.object[: error.start].replace(b"\r", b"\n").rpartition(b"\n")[2]
    line_end = error.object[error.start :].splitlines(keepends=True)[0]
    line = line_start + line_end

    import chardet

    confidence: dict[str, float] = {}
    guesses = chardet.detect_all(line, ignore_threshold=True, include_encodings=_LEGACY_ENCODINGS)
    for guess in guesses:
        confidence[codecs.lookup(guess["encoding"] or "utf-8").name] = guess["confidence"]

    # Where several encodings read the line alike, the most common one stands for them all.
    encoding_by_excerpt: dict[str, str] = {}
    for encoding in _LEGACY_ENCODINGS:
        with contextlib.suppress(UnicodeError):
            # A line without its line end may have been cut in its last character.
            decoded = codecs.getincrementaldecoder(encoding)().decode(line, final=False)
            encoding_by_excerpt.setdefault(_excerpt(decoded), encoding)

    ranked = sorted(encoding_by_excerpt.values(), key=lambda name: -confidence.get(name, 0))
    most_likely = ranked[:_LIKELY_ENCODINGS_TO_OFFER]
    return {
        encoding: excerpt
        for excerpt, encoding in encoding_by_excerpt.items()
        if encoding in most_likely or encoding in _COMMON_ENCODINGS
    }


def _excerpt(line: str) -> str:
    """Returns the part of a long line around its first character that is not ASCII."""
    non_ascii = re.search(r"[^\x00-\x7f]", line)
    start = max(0, non_ascii.start() - _EXCERPT_LENGTH // 2) if non_ascii else 0
    return line[start : start + _EXCERPT_LENGTH].strip()


def decode(data: bytes, path: str, encoding: str) -> str:
    """Returns the content of the file `path` as text, with newlines for all line ends.

    Raises StopError, which offers other encodings, if the data is not in this encoding.
    """
    with _decoding(io.BytesIO(data), path, encoding) as file:
        return file.read()


def preview(data: bytes, encoding: str | None = None) -> str:
    """Returns the start of a file as text, and replaces any bytes that cannot be decoded.

    The data may end in the middle of a character, or may not be text at all.
    """
    file = io.TextIOWrapper(io.BytesIO(data), encoding or encoding_of(data), errors="replace")
    return file.read().lstrip("\ufeff")


def notice(encoding: str, path: str) -> Diagnostics:
    """Returns diagnostics that warn of a detected encoding. They are empty if it is Unicode."""
    diagnostics = Diagnostics()
    if not encoding.startswith("utf"):
        diagnostics.count(diagnostics.suspicious, ENCODED_AS + encoding, path)
    return diagnostics


class TextFile:
    """A text file on a disk or in a bucket, which can be streamed any number of times."""

    def __init__(self, path: str, encoding: str | None = None) -> None:
        self.path = path
        self._given_encoding = encoding

    @functools.cached_property
    def encoding(self) -> str:
        """Returns the encoding that was given, or else detects it from the start of the file."""
        if self._given_encoding:
            return self._given_encoding
        with storage.open_stream(self.path) as stream, explained("read", self.path):
            return sure_encoding(stream.read(_BYTES_TO_DETECT))

    def notice(self) -> Diagnostics:
        """Returns diagnostics with a warning if a legacy encoding was detected, or empty ones."""
        if self._given_encoding:
            return Diagnostics()
        return notice(self.encoding, self.path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[str]]:
        """Opens the file as text. A decoding error in the `with` block becomes a StopError."""
        with (
            storage.open_stream(self.path) as stream,
            explained("read", self.path),
            _decoding(stream, self.path, self.encoding) as file,
        ):
            yield file

    def lines(self) -> Iterator[str]:
        """Yields each line with its newline. Raises DataError for a line over `LONGEST_LINE`."""
        with self.opened() as file:
            limited_lines = iter(lambda: file.readline(LONGEST_LINE + 1), "")
            for number, line in enumerate(limited_lines, start=1):
                if len(line) > LONGEST_LINE:
                    raise DataError(
                        f"{self.path}, line {number}: it is over {LONGEST_LINE:,} characters "
                        "long.\nPut each row on a line of its own."
                    )
                # Files that were joined with `cat` have a byte order mark where each one starts.
                yield line.lstrip("\ufeff")
