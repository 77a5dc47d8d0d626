"""Evidence that the detected layout leaves unexplained, and the readings that might explain it.

A module that knows one kind of evidence has a function `find_unexplained(probe, plan)`, which
`sources.questions` calls. That function only proposes readings. `sources.questions` tries each of
them on the sample of the listing, and stops the run with those that work.
"""

from collections.abc import Sequence
from typing import NamedTuple

from beam_pipeline.errors import DataError
from beam_pipeline.stops import Way

UNREAD_ANNOTATIONS = "unread_annotations"


class Unexplained(NamedTuple):
    """Something in the input that suggests that the detected layout is wrong or incomplete."""

    # Whole sentences that say what was seen. They name a file or a folder.
    seen: str
    # The plausible readings, the likeliest first. Each has flags as a user would type them, with
    # absolute paths. Its meaning is a phrase such as "If they are class masks", or else empty. The
    # counts from its trial are added to that phrase.
    readings: Sequence[Way] = ()
    # The name with which --accept keeps the detected layout, and the meaning of that choice.
    stop_name: str = UNREAD_ANNOTATIONS
    if_accepted: str = "To read the images without those files"


class LayoutError(DataError):
    """Detection found no layout to read, or several. The error has the readings to try."""

    def __init__(self, message: str, readings: Sequence[Way] = ()) -> None:
        super().__init__(message)
        self.readings = readings
