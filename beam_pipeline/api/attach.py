"""Defines `beam_pipeline.attach`, which adds columns to a published data set."""

import os
from typing import Any

from beam_pipeline import stops
from beam_pipeline.config.attach import AttachOptions
from beam_pipeline.writing.attach import AttachResult, remove
from beam_pipeline.writing.attach_table import attach_table


def attach(folder: str | os.PathLike[str], **options: Any) -> AttachResult:
    r"""Adds columns to a data set, or removes them, without touching its shards.

    The columns work at once in `fields=` and `where=`, and `update` keeps the values of unchanged
    images.

    Args:
        folder: The data set's folder, local or in a bucket.
        **options: The flags of `shardwright attach`, without their dashes. Give one of `table`,
            which is a CSV, JSONL or Parquet file with an id in each row, and `remove`, which names
            attached columns.

    Returns:
        An object with these fields:

        - `columns`: For each column that was filled, its `dtype` and `shape`, and the numbers of
          images with a value (`values`) and without one (`missing`).
        - `written`: The number of images that got new values.
        - `unmatched`: The ids in the table that match no image.
        - `removed`: The names of the columns that were removed.

    Raises:
        ShardwrightError: If the folder holds no data set, an option or the table is invalid, most
            ids match no image, or another run publishes to the folder first.

    Example:
        >>> from pathlib import Path
        >>> from beam_pipeline import attach
        >>> _ = Path("scores.csv").write_text("id,score\ncats/000.jpg,7.5\ndogs/001.jpg,3\n")
        >>> attach("records", table="scores.csv").columns["score"]
        ColumnSummary(dtype='float64', shape=(), values=2, missing=13)
        >>> attach("records", remove="score").removed
        ('score',)
    """
    values = {"folder": folder, **options}
    with stops.completing(stops.Command("attach", values, ("folder",))):
        return run(AttachOptions(**values))


def run(options: AttachOptions) -> AttachResult:
    """Does what the options of `attach` ask for."""
    if options.remove:
        return remove(options.folder, options.remove)
    return attach_table(options)
