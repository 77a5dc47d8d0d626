"""JPEG's container, and a decode that tells damage from harmless junk."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import simplejpeg

from beam_pipeline.sample import RejectedError
from beam_pipeline.sample.geometry import Size

_EOI, _SOS, _JPEG_LS, _COMMENT = 0xD9, 0xDA, 0xF7, 0xFE
_JFIF, _EXIF, _APP2, _ADOBE = 0xE0, 0xE1, 0xE2, 0xEE
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN, _ARITHMETIC, _PROGRESSIVE = {0xC0, 0xC1, 0xC2}, {0xC9, 0xCA}, {0xC2, 0xCA}
# Stuffed zeros, restart markers and fill bytes belong to the compressed data.
_NEXT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_IS_MARKER = np.array([bool(_NEXT_MARKER.match(bytes([0xFF, code]))) for code in range(256)])
_NEAR, _FAR = 2**11, 2**18
_PLAIN_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_END = b"\xff\xd9"
# Encoders write about ten. Each costs a pass over the image, so thousands would stall a worker.
_MOST_SCANS = 500


class UnusualSamplingError(Exception):
    """The file may be sound, but TurboJPEG has no name for its chroma sampling."""


@dataclass(slots=True)
class Header:
    size: Size = Size(0, 0)  # noqa: RUF009 (a tuple)
    frame: int = 0
    components: int = 0
    exif: bytes = b""
    icc_profile: bytes = b""
    multi_picture: bool = False

    @property
    def is_common(self) -> bool:
        """Whether every decoder, TensorFlow's included, reads this coding."""
        return self.frame in _HUFFMAN

    def pixels_held(self, shrink: int) -> int:
        """By a decode at 1/`shrink` of the size. A progressive one keeps every coefficient."""
        return (
            self.size.width * self.size.height // (1 if self.frame in _PROGRESSIVE else shrink**2)
        )


def _damaged(detail: str) -> RejectedError:
    return RejectedError("damaged", detail)


def _next_marker(data: bytes, position: int) -> int | None:
    if match := _NEXT_MARKER.search(data, position, position + _NEAR + 1):
        return match.start()
    # Through compressed data numpy is several times faster, and lets other threads run.
    for start in range(position + _NEAR, len(data), _FAR):
        chunk = np.frombuffer(memoryview(data)[start : start + _FAR + 1], np.uint8)
        places = (chunk[:-1] == 0xFF).nonzero()[0]
        if len(found := places[_IS_MARKER[chunk[places + 1]]]):
            return start + int(found[0])
    return None


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields the marker, the start and the end of each segment, up to the end marker.

    Compressed data and junk may lie between the segments.
    """
    end, length = 2, len(data)
    while True:
        # Nearly every segment follows the one before it.
        is_next = end + 1 < length and data[end] == 0xFF and _IS_MARKER[data[end + 1]]
        start = end if is_next else _next_marker(data, end)
        if start is None:
            break
        marker = data[start + 1]
        if marker == _EOI:
            yield marker, start, start + 2
            return
        if marker == 0xD8 or start + 4 > length:
            break
        end = start + 2 + 256 * data[start + 2] + data[start + 3]
        if not start + 4 <= end <= length:
            break
        yield marker, start, end
    raise _damaged("the JPEG data is cut short")


def read_header(data: bytes) -> Header:
    header, scans = Header(), 0
    for marker, start, end in _segments(data):
        body = data[start + 4 : end]
        if marker == _SOS:
            scans += 1
            if header.frame not in _PROGRESSIVE:
                break
        elif marker == _JPEG_LS:
            raise RejectedError("unsupported", "a JPEG-LS file; save it as PNG or as a plain JPEG")
        elif marker in _FRAMES:
            _read_frame(header, marker, body)
        elif marker == _EXIF and body.startswith(b"Exif\0") and not header.exif:
            header.exif = body
        elif marker == _APP2 and body.startswith(b"ICC_PROFILE\0"):
            header.icc_profile += body[14:]
        elif marker == _APP2 and body.startswith(b"MPF\0"):
            header.multi_picture = True
    if not scans or not min(header.size):
        raise _damaged("the JPEG holds no picture")
    if scans > _MOST_SCANS:
        raise RejectedError("unsupported", f"a progressive JPEG of {scans} scans")
    return header


def _read_frame(header: Header, marker: int, body: bytes) -> None:
    if header.frame or len(body) < 6 or body[5] not in (1, 3, 4):
        raise _damaged("the JPEG's frame header is invalid")
    # The decoder crashes the process on a scaled lossless frame, so none may reach it.
    if marker not in _HUFFMAN | _ARITHMETIC or body[0] != 8:
        kind = "lossless or hierarchical" if body[0] == 8 else f"{body[0]}-bit"
        raise RejectedError("unsupported", f"a {kind} JPEG; save it as PNG or as a plain JPEG")
    header.frame, header.components = marker, body[5]
    header.size = Size(256 * body[3] + body[4], 256 * body[1] + body[2])


def strip(data: bytes, header: Header) -> bytes:
    """The same compressed picture, less metadata, junk between segments, and what follows it."""
    view, scan_start = memoryview(data), None
    kept: list[bytes | memoryview] = [b"\xff\xd8"]
    for marker, start, end in _segments(data):
        if scan_start is not None:
            kept.append(view[scan_start:start])
        scan_start = end if marker == _SOS else None
        # JFIF and Adobe segments tell the decoder what the colour space is.
        if marker == _JFIF and data.startswith(b"JFIF\0", start + 4):
            kept.append(_PLAIN_JFIF)
        elif marker == _ADOBE and data.startswith(b"Adobe", start + 4):
            kept.append(view[start:end])
        elif marker == _SOS and header.frame not in _PROGRESSIVE:
            # Some phones leave these three bytes zero. Decoders ignore them, but warn.
            kept += view[start : end - 3], b"\x00\x3f\x00"
        elif not (0xE0 <= marker <= 0xEF or marker == _COMMENT):
            kept.append(view[start:end])
    return b"".join(kept)


def decode(data: bytes, header: Header, colorspace: str, shrink: int) -> tuple[np.ndarray, bool]:
    """The pixels at 1/`shrink` of the size, and whether junk had to be skipped to get them.

    libjpeg only warns about data that is cut short or corrupt, and fills the gap with grey. So
    every warning is a rejection, unless it proves to be about bytes outside the picture.
    """

    def attempt(jpeg: bytes, strict: bool = True) -> np.ndarray:
        width, height = -(-header.size.width // shrink), -(-header.size.height // shrink)
        # The decoder picks the smallest scale that reaches this size, whatever `shrink` was.
        wanted = {"min_width": width, "min_height": height} if shrink > 1 else {}
        return simplejpeg.decode_jpeg(jpeg, colorspace, strict=strict, **wanted)

    try:
        return attempt(data), False
    except ValueError:
        data = strip(data, header)
    try:
        return attempt(data), True
    except ValueError as error:
        complaint = str(error)
    if "subsampling" in complaint:
        raise UnusualSamplingError
    if "extraneous bytes before marker 0xd9" not in complaint:
        raise _damaged(complaint)
    # Zeros decode as valid codes, so a zero-filled tail also ends early and looks like junk.
    # It is junk only if the picture is whole without it.
    trimmed = data[:-2].rstrip(b"\0") + b"\0\0" + _END
    try:
        return attempt(trimmed), True
    except ValueError as error:
        if "extraneous bytes before marker 0xd9" not in str(error):
            raise _damaged("the end of the JPEG data is overwritten with zeros") from None
    try:
        return attempt(trimmed, strict=False), True
    except ValueError as error:
        raise _damaged(str(error)) from None
