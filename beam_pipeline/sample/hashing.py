"""Hashes that decide order, splits and caps.

`positions` may never change: users rely on a seed giving the same validation images in every
release, or yesterday's training images become today's test images.
"""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from beam_pipeline.sample import fast_json

# `inspect` needs a few hashes, and starts sooner without numpy.
if TYPE_CHECKING:
    import numpy as np

BITS = 64


def position(purpose: str, seed: int, name: str) -> int:
    """Returns the `positions` of one name."""
    return int.from_bytes(_digests(purpose, seed, [name.encode(errors="surrogatepass")]))


def positions(purpose: str, seed: int, names: Iterable[bytes]) -> "np.ndarray":
    """Returns a uniform number of `BITS` bits for each name.

    Each purpose has its own. With one hash for both cap and order, a capped class would fill the
    first shards and be absent from the last.
    """
    import numpy as np

    return np.frombuffer(_digests(purpose, seed, names), ">u8").astype(np.uint64)


def _digests(purpose: str, seed: int, names: Iterable[bytes]) -> bytes:
    start, size = f"{purpose}\0{seed}\0".encode(), BITS // 8
    return b"".join([hashlib.blake2b(start + name, digest_size=size).digest() for name in names])


def scaled(hashes: "np.ndarray", count: int) -> "np.ndarray":
    """Returns which of `count` equal ranges each of these `positions` falls in."""
    import numpy as np

    # This is `hashes * count >> 64`, in two halves so that nothing overflows.
    half, factor = np.uint64(32), np.uint64(count)
    high, low = hashes >> half, hashes & np.uint64(2**32 - 1)
    return ((high * factor + (low * factor >> half)) >> half).astype(np.int64)


def digest(*values: Any) -> str:
    """Returns a fingerprint of JSON values."""
    return hashlib.sha256(fast_json.dumps(values)).hexdigest()[:32]
