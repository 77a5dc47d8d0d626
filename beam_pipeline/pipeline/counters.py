"""The Beam counters behind the progress display and the closing messages of a run.

Retries can inflate a counter, so nothing that is stored may depend on one.
"""

from apache_beam.metrics import Metrics

NAMESPACE = "shardwright"

IMAGES_TO_DO = "images_to_do"
IMAGES_DONE = "images_done"
# For how many images `attach` has published new values.
IMAGES_PUBLISHED = "images_published"
# These two count what an interrupted run had already encoded.
IMAGES_REUSED = "images_reused"
PARTS_REUSED = "parts_reused"
# These two count what --overwrite changes: images in another split, classes with another number.
IMAGES_MOVED = "images_moved"
CLASSES_RENUMBERED = "classes_renumbered"


def add(name: str, count: int = 1) -> None:
    """Increases a counter. It must be called from within a step."""
    Metrics.counter(NAMESPACE, name).inc(count)


def state(name: str) -> str:
    """Returns the name of the counter that is set if `Transaction.state` had this value."""
    return f"found_{name}"
