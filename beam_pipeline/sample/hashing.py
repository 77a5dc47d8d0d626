"""Computes the seeded hashes that decide the order of images, their splits and the caps.

The results of `positions` must never change. Users rely on a seed to give the same validation
images in every release. Otherwise, yesterday's training images would become today's test images.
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
    """Returns the hash that `positions` gives for one name, without importing numpy."""
    return int.from_bytes(_digests(purpose, seed, [name.encode(errors="surrogatepass")]))


def positions(purpose: str, seed: int, names: Iterable[bytes]) -> "np.ndarray":
    """Returns a uniformly distributed uint64 hash for each name.

    Each `purpose`, such as "order", gives independent hashes. If the cap and the order shared one
    hash, a capped class would fill the first shards and be absent from the last.
    """
    import numpy as np

    return np.frombuffer(_digests(purpose, seed, names), ">u8").astype(np.uint64)


def _digests(purpose: str, seed: int, names: Iterable[bytes]) -> bytes:
    """Returns the BLAKE2b digests of the names, salted with `purpose` and `seed`, end to end."""
    salt = f"{purpose}\0{seed}\0".encode()
    size = BITS // 8
    return b"".join([hashlib.blake2b(salt + name, digest_size=size).digest() for name in names])


def scaled(hashes: "np.ndarray", count: int) -> "np.ndarray":
    """Divides the range of 64-bit hashes into `count` equal parts, and returns each hash's part."""
    import numpy as np

    # This is `(hashes * count) >> 64`, computed in 32-bit halves so that nothing overflows.
    half_bits = np.uint64(32)
    factor = np.uint64(count)
    high = hashes >> half_bits
    low = hashes & np.uint64(2**32 - 1)
    carry = (low * factor) >> half_bits
    return ((high * factor + carry) >> half_bits).astype(np.int64)


def digest(*values: Any) -> str:
    """Returns a fingerprint, as 32 hexadecimal digits, of values that JSON can hold."""
    return hashlib.sha256(fast_json.dumps(values)).hexdigest()[:32]
