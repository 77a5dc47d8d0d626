"""Beam counters, for progress and the closing lines only. Retries can inflate them."""

from apache_beam.metrics import Metrics

NAMESPACE = "shardwright"

IMAGES_TO_DO = "images_to_do"
IMAGES_DONE = "images_done"
IMAGES_REUSED = "images_reused"
PARTS_REUSED = "parts_reused"
IMAGES_MOVED = "images_moved"
CLASSES_RENUMBERED = "classes_renumbered"


def add(name: str, count: int = 1) -> None:
    Metrics.counter(NAMESPACE, name).inc(count)


def state(name: str) -> str:
    """The counter that is set if the output was found in this `Transaction.state`."""
    return f"found_{name}"
