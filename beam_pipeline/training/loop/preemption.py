"""Handles SIGTERM, which is how a cloud announces that it will take the machine away."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from beam_pipeline.errors import ShardwrightError


class PreemptedError(ShardwrightError):
    """An error that ends a run after it has saved a checkpoint because of SIGTERM."""

    exit_status = 128 + signal.SIGTERM


class Preemption:
    """A watcher that sets `is_announced` when SIGTERM arrives, for the training loop to poll."""

    def __init__(self) -> None:
        self.is_announced = False
        self._react: Callable[[], None] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Catches SIGTERM during the block.

        It does nothing outside the main thread.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handler = signal.signal(signal.SIGTERM, self._handle_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def reacting(self, react: Callable[[], None]) -> Iterator[None]:
        """Calls `react` as soon as SIGTERM arrives during the block, at most once.

        Use it for a block that may take longer than the cloud's notice, and in which it is safe to
        call `react` at any moment.
        """
        self._react = react
        try:
            yield
        finally:
            self._react = None

    def _handle_signal(self, *_: object) -> None:
        """Notes that preemption is announced, and calls the registered callback at most once."""
        self.is_announced = True
        # The callback is cleared before it runs, so that a second signal does not run it again.
        react = self._react
        self._react = None
        if react:
            react()
