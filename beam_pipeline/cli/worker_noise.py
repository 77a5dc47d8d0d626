"""Hides the tracebacks that Beam's workers print, which they do even for expected failures."""

import contextlib
import io
import logging
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import IO, Any

from beam_pipeline.errors import ShardwrightError
from beam_pipeline.pipeline.failures import has_traceback


@contextlib.contextmanager
def hold_back() -> Iterator[None]:
    """Buffers the error output of Beam and gRPC, and prints it only if the block ends in a bug.

    That output arrives in three ways: on `sys.stderr`, on the root logger, and as uncaught
    exceptions in threads.
    """
    buffer = io.StringIO()
    old_thread_count = threading.active_count()
    old_stderr = sys.stderr
    old_handlers = logging.root.handlers
    old_excepthook = threading.excepthook

    sys.stderr = _TracebackFilter(old_stderr, buffer)
    logging.root.handlers = [logging.StreamHandler(buffer)]
    threading.excepthook = lambda failure: traceback.print_exception(failure.exc_value, file=buffer)
    keep_buffering = False
    try:
        yield
    except (ShardwrightError, KeyboardInterrupt):
        # Workers that outlive the run keep printing errors until the process ends, which is soon.
        keep_buffering = threading.active_count() > old_thread_count
        raise
    except Exception:
        old_stderr.write(buffer.getvalue())
        raise
    finally:
        if not keep_buffering:
            sys.stderr = old_stderr
            logging.root.handlers = old_handlers
            threading.excepthook = old_excepthook


class _TracebackFilter:
    """A stand-in for `sys.stderr` that sends tracebacks to a buffer, and other text onward."""

    def __init__(self, terminal: IO[str], buffer: IO[str]) -> None:
        self._terminal = terminal
        self._buffer = buffer
        self._destination = terminal

    def write(self, text: str) -> int:
        # `print` writes its newline separately, and the newline must go where the text went.
        if text != "\n":
            self._destination = self._buffer if has_traceback(text) else self._terminal
        return self._destination.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._terminal, name)
