"""Hashes that decide order, splits and caps.

`position` may never change: users rely on a seed giving the same validation images in every
release, or yesterday's training images become today's test images.
"""

import hashlib
from typing import Any

from beam_pipeline.sample import fast_json

BITS = 64


def position(purpose: str, seed: int, name: str) -> int:
    """A uniform number of `BITS` bits.

    Each purpose has its own. With one hash for both cap and order, a capped class would fill the
    first shards and be absent from the last.
    """
    text = f"{purpose}\0{seed}\0{name}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=BITS // 8).digest())


def bucket(place: int, buckets: int) -> int:
    """Which of equal, consecutive ranges a position falls in."""
    return place * buckets >> BITS


def digest(*values: Any) -> str:
    """A fingerprint of JSON values."""
    return hashlib.sha256(fast_json.dumps(values)).hexdigest()[:32]
