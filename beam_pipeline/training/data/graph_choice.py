"""Decides whether TensorFlow's own operations must read a data set, in place of numpy.

The usual answer is no, and finding that out does not import TensorFlow.
"""

import logging
import sys

from beam_pipeline import storage
from beam_pipeline.errors import UsageError
from beam_pipeline.reading.stored import StoredSet
from beam_pipeline.training.data import files
from beam_pipeline.training.data.reader import Reader

_log = logging.getLogger(__name__)

# Without a manifest, finding the records means downloading them.
_MAX_BYTES_TO_SCAN = 2 * 10**9
_GRAPH_AUGMENTATIONS = ("flip", "flip_vertical", "turn", "brightness", "crop")


def should_read_in_graph(
    reader: Reader, in_graph: bool | None = None, has_start_step: bool = False, advice: str = ""
) -> bool:
    """Returns whether TensorFlow reads the shards itself. `in_graph` is the user's wish, if any.

    It raises `UsageError` if reading in the graph is required and an option rules it out. If it
    falls back to the graph, it logs a warning that ends in `advice`.
    """
    stored = reader.feed.source.sets[0]
    obstacle = "start_step" if has_start_step else _option_that_needs_python(reader)
    if in_graph or (in_graph is None and _has_remote_workers()):
        if obstacle:
            raise UsageError(
                f"With {obstacle}, this process must feed the records, and a remote worker or "
                "in_graph=True cannot call it.\nRun the script on each TPU host, or do without."
            )
        return files.tensorflow_can_open(stored.folder)
    if in_graph is not None or obstacle:
        return False
    reason = _reason_to_fall_back(stored)
    if not reason or not files.tensorflow_can_open(stored.folder):
        return False
    warning = f"{stored.folder} is read in an order that cannot be resumed, because {reason}."
    _log.warning(f"{warning} {advice}".rstrip())
    return True


def _option_that_needs_python(reader: Reader) -> str | None:
    """Returns the name of an option that rules out reading in the graph, or None."""
    feed = reader.feed
    container = feed.source.sets[0].stats.container
    if container != "tfrecord":
        return f"--container {container}"
    numpy_only = reader.preparation.augmentations.without(*_GRAPH_AUGMENTATIONS)
    if numpy_only:
        others = ", ".join(_GRAPH_AUGMENTATIONS)
        return f"{', '.join(numpy_only)} (or any augmentation but {others})"
    if reader.preparation.crop_fraction != 1:
        return "crop_fraction"
    if reader.transform:
        return "a transform that takes the generator"
    if feed.source.is_view:
        return "a view (where, or a slice of a split)"
    if feed.source.columns:
        return f"a column among the fields ({', '.join(feed.source.columns)})"
    if feed.balance:
        return "balance"
    if len(feed.source.sets) > 1:
        return "several data sets"
    if feed.labelled_only and not feed.training and feed.hosts > 1:
        return "pad=False on several hosts"
    return None


def _reason_to_fall_back(stored: StoredSet) -> str | None:
    """Returns why Python cannot feed a bucket's records cheaply, or None if it can."""
    if not storage.is_address(stored.folder):
        return None
    if not stored.is_indexed and stored.bytes > _MAX_BYTES_TO_SCAN:
        return "it has no manifest"
    if stored.files is not storage:
        return "only TensorFlow has credentials for it"
    return None


def _has_remote_workers() -> bool:
    tf = sys.modules.get("tensorflow")
    if not tf:
        return False
    devices = tf.config.list_logical_devices("CPU")
    workers = {device.name.partition("/device:")[0] for device in devices}
    return len(workers) > 1
