"""Bounds the pixels of large images that are decoded at one time, however many cores there are."""

import threading
from typing import Protocol, Self

# An image of up to this many decoded pixels, as nearly every photo is, never waits.
ORDINARY = 2**25


class Lender(Protocol):
    def take(self, pixels: int, limit: int) -> None: ...
    def give_back(self, pixels: int) -> None: ...


class PixelBudget:
    """Lends pixels in the order of asking, so that smaller images cannot starve a larger one."""

    def __init__(self) -> None:
        self._lent = 0
        self._first_in_line = threading.Lock()
        self._returned = threading.Condition()

    def take(self, pixels: int, limit: int) -> None:
        with self._first_in_line, self._returned:
            self._returned.wait_for(lambda: not self._lent or self._lent + pixels <= limit)
            self._lent += pixels

    def give_back(self, pixels: int) -> None:
        with self._returned:
            self._lent -= pixels
            self._returned.notify()


# One for the process, whose memory it guards. A pool's child borrows from its parent instead.
lender: Lender = PixelBudget()


class MemoryReservation:
    """One image's share of `limit` pixels, until the block ends."""

    def __init__(self, limit: int) -> None:
        self._limit, self._pixels = limit, 0

    def set(self, pixels: int) -> None:
        """Waits until there is room. It holds nothing meanwhile, or two could wait for ever."""
        if self._pixels:
            lender.give_back(self._pixels)
            self._pixels = 0
        if pixels > ORDINARY:
            lender.take(pixels, self._limit)
            self._pixels = pixels

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.set(0)
