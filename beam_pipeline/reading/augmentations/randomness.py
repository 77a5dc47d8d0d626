"""Gives each augmentation of each row a stream of random numbers of its own."""

from random import Random

# A stream's number is its index here, so new names go at the end.
_STREAMS = ("randaugment", "color_jitter", "erase", "mixing")


def stream(name: str, key: int, position: int) -> Random:
    """Returns the random numbers for one augmentation of the row at a position of an order.

    Python's generator is much cheaper than numpy's to seed, and to ask for single numbers.
    """
    return Random(int(key) << 128 | int(position) << 64 | _STREAMS.index(name))
