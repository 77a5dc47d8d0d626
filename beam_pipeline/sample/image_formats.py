"""Recognizes image files by their names, and image formats by their first bytes."""

import re

# How many bytes from the start of a file `format_of` looks at.
HEAD_BYTES = 32

# A file with one of these extensions is meant to be an image. If it is not one, it is reported as
# rejected, whereas other files are ignored.
_EXTENSIONS = "jpg jpeg jpe jfif mpo png apng gif bmp webp tif tiff avif heic heif jp2 ppm pgm pbm"
SUFFIXES = tuple(f".{extension}" for extension in _EXTENSIONS.split())

# A regular expression that matches any of the suffixes, in any letter case.
SUFFIX_PATTERN = f"(?i:{'|'.join(map(re.escape, SUFFIXES))})"

# A pattern for the first bytes of each format, by Pillow's name for the format. No other decoder
# is ever run, because some are unsafe: Pillow's EPS decoder, for example, starts another program.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....)*avi[fs])",
    "HEIF": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "JPEG2000": rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51",
    "PPM": rb"P[1-6]\s+(?:#|\d+\s+\d)",
}
_ANY_SIGNATURE = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), pattern) for name, pattern in _SIGNATURES.items()),
    re.DOTALL,
)


def has_image_name(name: str) -> bool:
    """Returns whether a file name ends in an image extension, in any letter case."""
    return name.lower().endswith(SUFFIXES)


def format_of(data: bytes) -> str | None:
    """Returns Pillow's name for the image format that the data starts with, or None if unknown."""
    match = _ANY_SIGNATURE.match(data[:HEAD_BYTES])
    return match.lastgroup if match else None
