"""Takes from a work unit's rows the few columns that decisions about the whole data set need."""

import numpy as np
import pyarrow as pa

from beam_pipeline.config.views import CurationOptions
from beam_pipeline.curation import near
from beam_pipeline.dataset import image_metrics, manifest
from beam_pipeline.dataset.changes import ADDED
from beam_pipeline.dataset.manifest import LIMIT, MAX_PER_CLASS, OLD
from beam_pipeline.sample import hashing, tables
from beam_pipeline.selection.uneven import SIMILAR_IMAGES


def keeps_similar_together(options: CurationOptions) -> bool:
    """Returns whether near-duplicates must share a split."""
    return options.assigns_splits and SIMILAR_IMAGES not in options.accept


def to_compare(
    rows: pa.Table, selected: pa.Table, first_number: int, options: CurationOptions
) -> pa.Table:
    """Returns a unit's written rows, and any others that remember a split from the base.

    Args:
        rows: The unit's rows after encoding.
        selected: The same rows before encoding, which still have their working columns.
        first_number: The number of the unit's first row in the whole run.
        options: They decide which columns are needed.

    Returns:
        A table with some of the manifest's columns, and these:
            number: The number of the row in the whole run.
            written: Whether the row has a record.
            is_new: Whether the base lacks a record of the image. Without a base, it is true.
            pixels: The `image_metrics.useful_pixels` of the source.
            key: A seeded hash of the id, if the run assigns splits.
    """
    is_written = manifest.is_written(rows)
    width = tables.numbers(rows["source_width"])
    height = tables.numbers(rows["source_height"])
    columns = {name: rows[name] for name in ("id", "sha256", "split", "labels")}
    columns |= {
        "number": first_number + np.arange(len(rows)),
        "written": is_written,
        "is_new": tables.is_in(rows["change"], [ADDED, None]),
        "pixels": image_metrics.useful_pixels(width, height, rows["sharpness"].to_numpy()),
    }
    if keeps_similar_together(options) or options.duplicates in ("drop_near", "drop_leaks"):
        columns |= {name: rows[name] for name in near.COLUMNS}
    if not options.assigns_splits:
        return pa.table(columns).filter(is_written)

    # An image that a cap kept from being read has no split worth remembering.
    caps = (MAX_PER_CLASS, LIMIT)
    is_capped = tables.is_in(manifest.joined_rows(selected, OLD)["reason"], caps)
    is_capped |= tables.is_in(rows["reason"], caps)
    columns |= {name: rows[name] for name in ("group", "object_labels")}
    columns |= {name: selected[name] for name in ("pinned", "stated_split")}
    columns["key"] = hashing.positions("clusters", options.seed, tables.as_bytes(rows["id"]))
    compared = tables.set_where(pa.table(columns), is_capped, pinned=None)
    return compared.filter(is_written | tables.is_known(compared["pinned"]))
