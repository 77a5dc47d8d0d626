"""Results go to standard output; progress and logs to standard error."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from beam_pipeline.progress import Progress
from beam_pipeline.tools.text import printable

_SECONDS_BETWEEN_LINES = 10


def show(items: Iterable[RenderableType]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for item in items:
        # A path that is broken over two lines cannot be copied.
        console.print(item, soft_wrap=isinstance(item, Text))


class _Reporter(logging.Handler):
    """Prints log lines above a progress bar."""

    def __init__(self) -> None:
        from rich import progress

        super().__init__()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("images"),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("")
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        self._console.print(prefix + printable(record.getMessage()), soft_wrap=True)

    def show_progress(self, done: int, total: int) -> None:
        if sys.stderr.isatty():
            self._bar.update(self._task, completed=done, total=total)
            self._bar.start()
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._console.print(f"{done:,} of {total:,} images")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        super().close()


@contextlib.contextmanager
def reporting() -> Iterator[Progress]:
    """Shows the package's own logs. Beam's are muted: it logs a traceback for each failure."""
    ours, beams = logging.getLogger("beam_pipeline"), logging.getLogger("apache_beam")
    before = ours.level, ours.propagate, beams.level
    reporter = _Reporter()
    ours.addHandler(reporter)
    ours.setLevel(logging.INFO)
    ours.propagate = False
    beams.setLevel(logging.CRITICAL)
    try:
        yield reporter.show_progress
    finally:
        ours.removeHandler(reporter)
        reporter.close()
        ours.setLevel(before[0])
        ours.propagate = before[1]
        beams.setLevel(before[2])
