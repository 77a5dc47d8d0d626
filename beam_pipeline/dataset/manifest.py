"""What is known of each image, beside its record."""

from typing import NamedTuple

# The pixel count, the sum of each channel, then the sum of squares of each channel.
Moments = list[int]


class ManifestRow(NamedTuple):
    """One image's entry in a part's footer. JSON values only."""

    id: str
    sha256: str
    labels: list[str]
    # Summed under keys such as "format/JPEG" or "repair/box_clipped".
    counts: dict[str, int]
    # The smallest and the largest are kept.
    measures: dict[str, int]
    # `example.describe` of the record, as JSON.
    features: str
    # For each size.
    moments: list[Moments]


class HashEntry(NamedTuple):
    """What the search for duplicates needs of a row, and where its record is."""

    sha256: str
    id: str
    labels: list[str]
    unit: tuple[str, int]
    record: int
