"""Limits how many pixels of large images are decoded at one time, however many cores there are."""

import threading
from typing import Protocol, Self

# An image of up to this many decoded pixels needs no reservation, and so never waits. That covers
# nearly every photograph.
MAX_ORDINARY_PIXELS = 2**25


class Budget(Protocol):
    """A shared count of the pixels that are being decoded."""

    def acquire(self, pixels: int, limit: int) -> None:
        """Waits until `pixels` more fit within `limit`, and then reserves them."""

    def release(self, pixels: int) -> None:
        """Frees pixels that `acquire` reserved."""


class PixelBudget:
    """A `Budget` for the threads of one process.

    It serves requests in their order, so that smaller images cannot starve a larger one.
    """

    def __init__(self) -> None:
        self._reserved = 0
        self._first_in_line = threading.Lock()
        self._released = threading.Condition()

    def acquire(self, pixels: int, limit: int) -> None:
        """Reserves `pixels` once they fit within `limit`, or once nothing else is reserved."""
        with self._first_in_line, self._released:
            self._released.wait_for(lambda: not self._reserved or self._reserved + pixels <= limit)
            self._reserved += pixels

    def release(self, pixels: int) -> None:
        """Frees reserved pixels, and wakes the thread that is first in line."""
        with self._released:
            self._reserved -= pixels
            self._released.notify()


# The budget that guards this process's memory. A worker process of `encoding.pool` replaces it
# with one that asks the parent process.
process_budget: Budget = PixelBudget()


class MemoryReservation:
    """One image's share of a budget of `limit` pixels, which is held until the block ends."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pixels = 0

    def set(self, pixels: int) -> None:
        """Changes the reservation to `pixels`, and waits until the budget has room for them.

        The previous amount is released first, or two images could wait for each other for ever.
        """
        if self._pixels:
            process_budget.release(self._pixels)
            self._pixels = 0
        if pixels > MAX_ORDINARY_PIXELS:
            process_budget.acquire(pixels, self._limit)
            self._pixels = pixels

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.set(0)
