"""Attaches given values to a data set, without a table or a pipeline."""

from pathlib import Path

import numpy as np
import pyarrow.parquet

from beam_pipeline.dataset.attached_list import ColumnSource
from beam_pipeline.writing import attach


def source_of(digest="1", inputs=()):
    """Returns the source of a function, whose command is `attach DIR --function score.py:score`."""
    return ColumnSource(
        kind="function",
        name="score.py:score",
        digest=digest,
        inputs=list(inputs),
        arguments=["--function", "score.py:score"],
    )


def attach_values(folder, columns, source=None):
    """Attaches `{column: {id: value}}`. All columns must have the same ids.

    As with a real function, an identical copy of an image gets a value too.
    """
    run = attach.begin(str(folder), source or source_of(digest=",".join(columns)))
    wanted = next(iter(columns.values()))
    for rows in run.rows():
        rows = rows.filter(np.array([name in wanted for name in rows["id"].to_pylist()], bool))
        ids = rows["id"].to_pylist()
        run.write(rows, {name: [values[i] for i in ids] for name, values in columns.items()})
    return run.publish()


def stored_values(folder, name):
    """Returns `{id: value}` as a user's own Parquet reader finds it. An array is a flat list."""
    rows = pyarrow.parquet.read_table(Path(folder, "attached", name)).to_pylist()
    values = {row["id"]: row[name] for row in rows}
    assert len(values) == len(rows)
    return values
