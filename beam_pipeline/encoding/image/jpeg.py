"""Parses, strips and decodes JPEG files, and tells real damage from harmless junk bytes.

A JPEG file is a sequence of segments, each of which starts with 0xFF and a marker byte. The
compressed pixels follow each start-of-scan segment.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import simplejpeg

from beam_pipeline.sample import RejectedError
from beam_pipeline.sample.geometry import Size

# Marker bytes.
_START_OF_IMAGE = 0xD8
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_JFIF = 0xE0
_EXIF = 0xE1
_APP2 = 0xE2
_ADOBE = 0xEE
_JPEG_LS = 0xF7
_COMMENT = 0xFE
# The markers of application segments, APP0 to APP15, which hold metadata.
_METADATA_MARKERS = range(0xE0, 0xF0)
# The markers of Huffman and quantization tables, which are most of a plain file's segments.
_TABLES = {0xC4, 0xDB}
# The start-of-frame markers. Each stands for one way of coding the pixels.
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN = {0xC0, 0xC1, 0xC2}
_ARITHMETIC = {0xC9, 0xCA}
_PROGRESSIVE = {0xC2, 0xCA}

# Stuffed zeros, restart markers and fill bytes belong to the compressed data, and do not match.
_NEXT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
# For each byte value, whether it is a marker when it follows 0xFF.
_IS_MARKER = [bool(_NEXT_MARKER.match(bytes([0xFF, code]))) for code in range(256)]
_IS_MARKER_ARRAY = np.array(_IS_MARKER)
# The next marker is sought with the regex for this many bytes, and then with numpy in chunks.
_REGEX_SEARCH_BYTES = 2**11
_SEARCH_CHUNK_BYTES = 2**18

# A JFIF segment without a resolution or a thumbnail.
_PLAIN_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_FILE_START = b"\xff\xd8"
_FILE_END = b"\xff\xd9"
# Encoders write about ten scans. Each costs a pass over the image, so thousands would stall a
# worker.
_MAX_SCANS = 500
# libjpeg's warning about unused bytes between the compressed pixels and the end marker.
_JUNK_AT_END_WARNING = "extraneous bytes before marker 0xd9"


class UnusualSamplingError(Exception):
    """The file may be sound, but TurboJPEG does not support its chroma subsampling."""


@dataclass(slots=True)
class Header:
    """What a JPEG's segments say about the image."""

    size: Size = Size(0, 0)  # noqa: RUF009 (a tuple)
    # The start-of-frame marker, or 0 until one has been read.
    frame_marker: int = 0
    # The number of colour channels.
    components: int = 0
    exif: bytes = b""
    icc_profile: bytes = b""
    # Whether this is an MPO file, in which further images follow the first.
    is_mpo: bool = False

    @property
    def is_widely_supported(self) -> bool:
        """Returns whether every decoder, including TensorFlow's, reads this file's coding."""
        return self.frame_marker in _HUFFMAN

    def pixels_in_memory(self, shrink: int) -> int:
        """Returns how many pixels a decoder holds when it reduces each side by `shrink`."""
        pixels = self.size.width * self.size.height
        if self.frame_marker in _PROGRESSIVE:
            # A progressive decode keeps every coefficient, whatever the output size.
            return pixels
        return pixels // shrink**2


def _damaged(detail: str) -> RejectedError:
    """Returns the error that rejects a file as damaged."""
    return RejectedError("damaged", detail)


def _next_marker(data: bytes, position: int) -> int | None:
    """Returns the offset of the first marker from `position` on, or None if there is none."""
    match = _NEXT_MARKER.search(data, position, position + _REGEX_SEARCH_BYTES + 1)
    if match:
        return match.start()
    # Through compressed data numpy is several times faster, and lets other threads run.
    for start in range(position + _REGEX_SEARCH_BYTES, len(data), _SEARCH_CHUNK_BYTES):
        chunk = np.frombuffer(memoryview(data)[start : start + _SEARCH_CHUNK_BYTES + 1], np.uint8)
        # Nearly every 0xFF is followed by a stuffed zero, and few matches are quick to list.
        offsets = ((chunk[:-1] == 0xFF) & (chunk[1:] != 0)).nonzero()[0]
        marker_offsets = offsets[_IS_MARKER_ARRAY[chunk[offsets + 1]]]
        if len(marker_offsets):
            return start + int(marker_offsets[0])
    return None


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields the marker, the start and the end of each segment, up to the end marker.

    Compressed data and junk may lie between the segments. Raises RejectedError if the data ends
    before the end marker.
    """
    end = 2
    file_size = len(data)
    while True:
        # Nearly every segment directly follows the one before it.
        is_adjacent = end + 1 < file_size and data[end] == 0xFF and _IS_MARKER[data[end + 1]]
        start = end if is_adjacent else _next_marker(data, end)
        if start is None:
            break
        marker = data[start + 1]
        if marker == _END_OF_IMAGE:
            yield marker, start, start + 2
            return
        if marker == _START_OF_IMAGE or start + 4 > file_size:
            break
        # The length counts its own two bytes, but not the marker's.
        length = 256 * data[start + 2] + data[start + 3]
        end = start + 2 + length
        if not start + 4 <= end <= file_size:
            break
        yield marker, start, end
    raise _damaged("the JPEG data is cut short")


def read_header(data: bytes) -> Header:
    """Returns a JPEG's header. Raises RejectedError if it is damaged or of an unsupported kind."""
    header = Header()
    scans = 0
    for marker, start, end in _segments(data):
        if marker in _TABLES:
            continue
        body = data[start + 4 : end]
        if marker == _START_OF_SCAN:
            scans += 1
            if header.frame_marker not in _PROGRESSIVE:
                break
        elif marker == _JPEG_LS:
            raise RejectedError("unsupported", "a JPEG-LS file; save it as PNG or as a plain JPEG")
        elif marker in _FRAME_MARKERS:
            _read_frame_segment(header, marker, body)
        elif marker == _EXIF and body.startswith(b"Exif\0") and not header.exif:
            header.exif = body
        elif marker == _APP2 and body.startswith(b"ICC_PROFILE\0"):
            # A profile comes in chunks, each after that name and two bytes that number it.
            header.icc_profile += body[14:]
        elif marker == _APP2 and body.startswith(b"MPF\0"):
            header.is_mpo = True
    if not scans or not min(header.size):
        raise _damaged("the JPEG holds no image")
    if scans > _MAX_SCANS:
        raise RejectedError("unsupported", f"a progressive JPEG of {scans} scans")
    return header


def _read_frame_segment(header: Header, marker: int, body: bytes) -> None:
    """Fills in the header's coding, size and number of components."""
    if header.frame_marker or len(body) < 6 or body[5] not in (1, 3, 4):
        raise _damaged("the JPEG's frame header is invalid")
    bits = body[0]
    # The decoder crashes the process on a scaled lossless frame, so none may reach it.
    if marker not in _HUFFMAN | _ARITHMETIC or bits != 8:
        kind = "lossless or hierarchical" if bits == 8 else f"{bits}-bit"
        raise RejectedError("unsupported", f"a {kind} JPEG; save it as PNG or as a plain JPEG")
    header.frame_marker = marker
    header.components = body[5]
    header.size = Size(width=256 * body[3] + body[4], height=256 * body[1] + body[2])


def strip(data: bytes, header: Header) -> bytes:
    """Returns the JPEG without metadata, junk between segments, or bytes after its end marker.

    The compressed pixels stay as they are.
    """
    view = memoryview(data)
    scan_start = None
    kept: list[bytes | memoryview] = [_FILE_START]
    for marker, start, end in _segments(data):
        if scan_start is not None:
            kept.append(view[scan_start:start])
        scan_start = end if marker == _START_OF_SCAN else None
        # JFIF and Adobe segments tell the decoder what the colour space is.
        if marker == _JFIF and data.startswith(b"JFIF\0", start + 4):
            kept.append(_PLAIN_JFIF)
        elif marker == _ADOBE and data.startswith(b"Adobe", start + 4):
            kept.append(view[start:end])
        elif marker == _START_OF_SCAN and header.frame_marker not in _PROGRESSIVE:
            # Some phones leave the last three bytes zero. Decoders ignore them, but warn.
            kept += [view[start : end - 3], b"\x00\x3f\x00"]
        elif marker not in _METADATA_MARKERS and marker != _COMMENT:
            kept.append(view[start:end])
    return b"".join(kept)


def decode(data: bytes, header: Header, colorspace: str, shrink: int) -> tuple[np.ndarray, bool]:
    """Returns the pixels with each side reduced by `shrink`, and whether junk had to be skipped.

    libjpeg only warns about data that is cut short or corrupt, and fills the gap with grey. So
    every warning raises RejectedError, unless it proves to be about bytes outside the image.
    Raises UnusualSamplingError for a file that another decoder should try.
    """

    def attempt(jpeg: bytes, strict: bool = True) -> np.ndarray:
        """Decodes the bytes once, and returns the pixels with each side reduced by `shrink`."""
        min_size = {}
        if shrink > 1:
            # The decoder picks the smallest scale that reaches this size, whatever `shrink` was.
            min_size["min_width"] = (header.size.width + shrink - 1) // shrink
            min_size["min_height"] = (header.size.height + shrink - 1) // shrink
        return simplejpeg.decode_jpeg(jpeg, colorspace, strict=strict, **min_size)

    try:
        return attempt(data), False
    except ValueError:
        data = strip(data, header)
    try:
        return attempt(data), True
    except ValueError as error:
        message = str(error)
    if "subsampling" in message:
        raise UnusualSamplingError
    if _JUNK_AT_END_WARNING not in message:
        raise _damaged(message)
    # Zeros decode as valid codes, so a zero-filled tail also ends early and looks like junk.
    # The tail is junk only if the image is complete without it.
    trimmed = data[:-2].rstrip(b"\0") + b"\0\0" + _FILE_END
    try:
        return attempt(trimmed), True
    except ValueError as error:
        if _JUNK_AT_END_WARNING not in str(error):
            raise _damaged("the end of the JPEG data is overwritten with zeros") from None
    try:
        return attempt(trimmed, strict=False), True
    except ValueError as error:
        raise _damaged(str(error)) from None
