"""What `plan` can count exactly from the selected rows, if reading them holds no surprise."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import changes, manifest
from beam_pipeline.dataset.manifest import MISSING, OLD, STORED, WRITTEN
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.sample import tables
from beam_pipeline.selection.lineage import is_from_data_set

_HELD = {"masks": "masks", "class_masks": "has_class_mask", "captions": "captions"}


@dataclass
class Forecast:
    # This has the images, the classes and the annotations of each split.
    totals: WriteStats = field(default_factory=WriteStats)
    # In an update, this counts each of `changes.between`, and all that would be `WRITTEN`.
    changes: Counter[str] = field(default_factory=Counter)

    def add(self, rows: pa.Table) -> None:
        rows = tables.with_columns(rows, {"split": manifest.splits_of(rows)})
        rows = rows.filter(manifest.is_pending(rows) & ~tables.is_known(rows["reason"]))
        codes, splits = tables.codes(rows["split"])
        for code, own in tables.partition(rows, codes):
            split, counts = splits[code], self.totals.counts
            self.totals.count_images(split, own)
            for name, count in tables.counts(compute.list_flatten(own["object_labels"])).items():
                counts[split, f"object/{name}"] += count
            for name, column in _HELD.items():
                counts[split, f"held/{name}"] += compute.sum(own[column]).as_py() or 0
        if f"{OLD}id" in rows.column_names:
            self.changes.update(_changes(rows))

    def merge(self, other: Self) -> None:
        self.totals.merge(other.totals)
        self.changes.update(other.changes)


def _changes(rows: pa.Table) -> dict[str, int]:
    old = tables.section(rows, OLD)
    is_same_file = changes.is_same_file(old, rows)
    was_left_out = manifest.was_selected(old) & ~manifest.is_written(old)
    is_written = ~(is_same_file & was_left_out & ~tables.is_in(old["reason"], [MISSING]))
    # Where the old row cannot tell, annotations that are still there count as the same.
    now, before = rows["annotations_digest"], old["annotations_digest"]
    are_kept = tables.is_known(now) & (tables.are_equal(now, before) | ~tables.is_known(before))
    stored = compute.if_else(are_kept, compute.coalesce(old["stored_annotations_digest"], now), now)
    new = tables.set_where(rows, is_written, status=WRITTEN, stored_annotations_digest=stored)
    pictures = manifest.riding_along(rows, STORED)["picture_checksums"]
    new = tables.set_where(new, is_from_data_set(rows), picture_checksums=pictures)
    counts = changes.count(changes.between(old, new).filter(is_written))
    return counts | {WRITTEN: int(np.sum(is_written))}
