"""Readies the process of a command that runs a Beam graph."""

import contextlib
from collections.abc import Iterator

from beam_pipeline.encoding import allocator


@contextlib.contextmanager
def tuned_for_beam() -> Iterator[None]:
    """A library call does none of this, because its process is the caller's."""
    allocator.tune_process()
    from beam_pipeline.pipeline.beam_cache import cached_introspection

    with cached_introspection():
        yield
