"""Reads the image or the class mask of a record in a data set that is a run's input.

Every worker process imports this, so it is kept apart from the planning in `data_set`.
"""

from beam_pipeline.dataset import published
from beam_pipeline.dataset.record import Record
from beam_pipeline.storage.members import Locator

# Values for the `packing` of a `Locator` that points to a serialized record. They say which part of
# the record is meant.
IMAGE_PART = "picture"
CLASS_MASK_PART = "class mask"


def read_record(locator: Locator) -> Record:
    """Returns the parsed record that a locator points to in a published shard."""
    return published.read_record(locator.file, locator.offset, locator.length, locator.version)
