"""Hashes that decide order, splits and caps.

`position` may never change: users rely on a seed giving the same validation images in every
release, or yesterday's training images become today's test images.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterable
from typing import Any

from beam_pipeline.sample import fast_json

BITS = 64


def position(purpose: str, seed: int, name: str) -> int:
    """A uniform number of `BITS` bits.

    Each purpose has its own. With one hash for both cap and order, a capped class would fill the
    first shards and be absent from the last.
    """
    return positions(purpose, seed, [name])[0]


def positions(purpose: str, seed: int, names: Iterable[str]) -> tuple[int, ...]:
    start = hashlib.blake2b(f"{purpose}\0{seed}\0".encode(), digest_size=BITS // 8)
    digests = []
    for name in names:
        (state := start.copy()).update(name.encode("utf-8", "surrogatepass"))
        digests.append(state.digest())
    return struct.unpack(f">{len(digests)}Q", b"".join(digests))


def scatter(names: Iterable[str], buckets: int) -> list[int]:
    """A bucket for each name, the same on every worker. It is cheap, and decides no record."""
    return [zlib.crc32(name.encode("utf-8", "surrogatepass")) % buckets for name in names]


def digest(*values: Any) -> str:
    """A fingerprint of JSON values."""
    return hashlib.sha256(fast_json.dumps(values)).hexdigest()[:32]
