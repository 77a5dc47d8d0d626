"""Defines the progress callback of a long run, and formats durations."""

from collections.abc import Callable

# A callback that receives the number of finished images and the total number of images.
Progress = Callable[[int, int], None]

# A duration is shown in the next larger unit from these lengths on.
_MINUTES_FROM_SECONDS = 100
_HOURS_FROM_SECONDS = 100 * 60


class ProgressCounter:
    """A running count of finished images, which it reports to an optional callback."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._done = 0

    def advance(self, more: int, total: int) -> None:
        """Adds `more` images to the count, and calls the callback.

        The count is capped at `total`, because work that is retried is reported twice.
        """
        self._done = min(total, self._done + more)
        if self._progress:
            self._progress(self._done, total)


def duration(seconds: float) -> str:
    """Returns a rounded duration for display, such as "45 s", "12 min" or "2.5 h"."""
    if seconds < _MINUTES_FROM_SECONDS:
        return f"{max(1, seconds):.0f} s"
    if seconds < _HOURS_FROM_SECONDS:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"
