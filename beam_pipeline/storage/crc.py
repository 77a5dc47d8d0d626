"""Computes CRC-32C, the checksum that Cloud Storage keeps for every object."""

from typing import IO

import google_crc32c

_CHUNK_BYTES = 2**20


class Crc32c:
    """A CRC-32C that is computed piece by piece."""

    def __init__(self, data: bytes = b"") -> None:
        self._value = google_crc32c.value(data)

    def update(self, data: bytes) -> None:
        """Extends the checksum with the next bytes."""
        self._value = google_crc32c.extend(self._value, data)

    def hex(self) -> str:
        """Returns the checksum as eight hex digits, which is its form in `stats.json`."""
        return f"{self._value:08x}"


def checksum_of(stream: IO[bytes]) -> str:
    """Reads a stream to its end, and returns the CRC-32C of those bytes as eight hex digits."""
    crc = Crc32c()
    while chunk := stream.read(_CHUNK_BYTES):
        crc.update(chunk)
    return crc.hex()
