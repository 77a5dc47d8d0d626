"""Readies the process of a command that runs a Beam graph."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from beam_pipeline.encoding import allocator

# Beam works without its `gcp` extra, and imports all of it if it is there. That doubles the time
# that the import takes. Buckets do not depend on it: `storage` has its own client.
_GCP_EXTRA = ("apitools", "google.api_core", "google.auth", "google.cloud")
# It would warn that the rest is missing.
_BIGQUERY = "apache_beam.io.gcp.bigquery"


def prepare(has_beam_flags: bool) -> None:
    """Any flag of Beam's may lead to Dataflow, which needs the whole of Beam."""
    allocator.keep_freed_memory()
    allocator.collect_less_often()
    if not has_beam_flags and "apache_beam" not in sys.modules:
        with _hidden(*_GCP_EXTRA, _BIGQUERY):
            importlib.import_module("beam_pipeline.pipeline.runners")


@contextlib.contextmanager
def _hidden(*packages: str) -> Iterator[None]:
    """Within it, they cannot be imported, unless they have been already."""
    absent = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]
