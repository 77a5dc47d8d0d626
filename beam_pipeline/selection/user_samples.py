"""Checks the ids of samples that a user's own Beam transforms made or changed."""

from collections.abc import Iterable

import pyarrow as pa

from beam_pipeline.sample import tables
from beam_pipeline.sources.user_samples import repeated_id_error


def refuse_repeats(bucket: Iterable[pa.Table]) -> None:
    """Raises DataError if two samples share an id. All rows with one id must be in the bucket."""
    rows = tables.concat(bucket)
    for image_id, count in sorted(tables.counts(rows["id"]).items()):
        if count > 1:
            uris = tables.values(rows["source"].filter(tables.is_in(rows["id"], [image_id])))
            raise repeated_id_error(image_id, count, uris)
