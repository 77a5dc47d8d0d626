"""Prints results to standard output, and progress and logs to standard error."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.progress import Progress, duration
from beam_pipeline.tools.text import printable

# Without a terminal, progress is printed as one line at this interval.
_SECONDS_BETWEEN_LINES = 10


def show(items: Iterable[RenderableType]) -> None:
    """Prints texts and tables to standard output."""
    console = Console(highlight=False, markup=False, emoji=False)
    for item in items:
        # Text is not wrapped, because a path that is broken over two lines cannot be copied.
        console.print(item, soft_wrap=isinstance(item, Text))


def print_json(value: object) -> None:
    """Prints a value to standard output as indented JSON."""
    print(json.dumps(value, indent=1))


def print_result(
    printing: PrintOptions,
    json_value: object,
    items: Iterable[RenderableType],
    warnings: Iterable[str] = (),
) -> None:
    """Prints a command's result in the form that `--json` and `--quiet` ask for.

    Normally it prints `items`, which must already include the warnings. With either flag, it
    prints `warnings` to standard error instead. With `--json`, it also prints `json_value`.
    """
    if not printing.as_json and not printing.quiet:
        show(items)
        return
    for text in warnings:
        print(f"Warning: {printable(text)}", file=sys.stderr)
    if printing.as_json:
        print_json(json_value)


def print_job(printing: PrintOptions, job: Any) -> None:
    """Prints the id of a Dataflow job that was not waited for. `job` is None if none was made."""
    if printing.as_json:
        print_json({"id": job.id, "url": job.url} if job else None)
    elif job:
        print(job.id)


class _Reporter(logging.Handler):
    """A log handler that prints its lines above a progress bar."""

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
        # When the last progress line was printed, and how many images were done then.
        self._last_line: tuple[float, int] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        self._console.print(prefix + printable(record.getMessage()), soft_wrap=True)

    def show_progress(self, done: int, total: int) -> None:
        """Updates the bar on a terminal, and otherwise prints a line from time to time."""
        if sys.stderr.isatty():
            self._bar.update(self._task, completed=done, total=total)
            self._bar.start()
            return
        now = time.monotonic()
        if self._last_line is None:
            self._last_line = (now, done)
        last_time, last_done = self._last_line
        if now - last_time > _SECONDS_BETWEEN_LINES and done > last_done:
            self._last_line = (now, done)
            # The rate covers only the time since the last line. Parts that an earlier run finished
            # would make an overall average far too high.
            rate = (done - last_done) / (now - last_time)
            decimals = 0 if rate > 10 else 1
            self._console.print(
                f"{done:,} of {total:,} images, {rate:,.{decimals}f} a second, "
                f"{duration((total - done) / rate)} left"
            )

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        super().close()


@contextlib.contextmanager
def reporting(quiet: bool = False) -> Iterator[Progress]:
    """Prints the package's logs during the block, and yields a callback that shows progress.

    With `quiet`, only warnings and errors are printed. Beam's logs are always muted, because Beam
    logs a traceback for every failure.
    """
    package_logger = logging.getLogger("beam_pipeline")
    beam_logger = logging.getLogger("apache_beam")
    old_level = package_logger.level
    old_propagate = package_logger.propagate
    old_beam_level = beam_logger.level

    reporter = _Reporter()
    package_logger.addHandler(reporter)
    package_logger.setLevel(logging.WARNING if quiet else logging.INFO)
    package_logger.propagate = False
    beam_logger.setLevel(logging.CRITICAL)
    try:
        yield _ignore_progress if quiet else reporter.show_progress
    finally:
        package_logger.removeHandler(reporter)
        reporter.close()
        package_logger.setLevel(old_level)
        package_logger.propagate = old_propagate
        beam_logger.setLevel(old_beam_level)


def _ignore_progress(done: int, total: int) -> None:
    pass
