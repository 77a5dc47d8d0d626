"""Turns `Sample` objects into rows of the manifest, and back."""

import pickle
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from beam_pipeline.dataset import keys, manifest
from beam_pipeline.sample import Blob, DeclaredSize, Sample, as_box, frames, hashing, tables

# A batch is full when it holds this many samples and boxes together. A box costs about as much as a
# sample.
BATCH_WEIGHT = 10_000
# The columns that are passed to `_build_sample`, in the order of its parameters.
_SAMPLE_COLUMNS = [
    "id",
    "source",
    "split",
    "labels",
    "source_bytes",
    "source_version",
    "group",
    "input_id",
    "reason",
    "detail",
    "annotations",
]
# Each keypoint is an x, a y and a visibility.
_VALUES_PER_KEYPOINT = 3


def to_rows(samples: Sequence[Sample]) -> pa.Table:
    """Returns a manifest table with one row for each sample."""
    return manifest.from_dicts([to_row(sample) for sample in samples])


def to_row(sample: Sample) -> dict[str, Any]:
    """Returns the values of the manifest columns that a sample fills in.

    A sample's `problem` becomes the columns `reason` and `detail`.
    """
    row: dict[str, Any] = {
        "id": sample.id,
        "source": sample.uri,
        "split": sample.split or None,
        "labels": sample.labels,
    }
    if sample.version:
        row |= {"source_version": sample.version, "source_bytes": sample.size}
    if sample.group is not None:
        row["group"] = str(sample.group)
    if sample.source_id is not None:
        row["input_id"] = str(int(sample.source_id))
    if sample.problem:
        row["reason"], row["detail"] = sample.problem
    if sample.objects or sample.captions or sample.columns or sample.class_mask or sample.declared:
        row |= _annotation_columns(sample)
    return row


def _annotation_columns(sample: Sample) -> dict[str, Any]:
    """Returns a sample's annotation columns by name.

    They hold the pickled annotations, their digest, some counts and the user's columns.
    """
    # Plain tuples pickle several times faster than named ones.
    objects = tuple(map(tuple, sample.objects))
    mask = sample.class_mask and tuple(sample.class_mask)
    declared = sample.declared and tuple(sample.declared)
    annotations = objects, sample.captions, sample.columns, mask
    # Published manifests hold this digest, so its inputs must not change. A class mask enters it
    # through its file's version, not through its bytes.
    digest = hashing.digest(*annotations, declared) if any(annotations) else None
    labels = []
    mask_count = 0
    most_keypoint_values = 0
    for box in sample.objects:
        labels.append(box.label)
        if box.mask:
            mask_count += 1
        if box.keypoints:
            most_keypoint_values = max(most_keypoint_values, len(box.keypoints))
    return {
        "annotations": pickle.dumps((*annotations, declared)),
        "annotations_digest": digest,
        "object_labels": labels,
        "objects": len(objects),
        "had_boxes": bool(objects),
        "captions": len(sample.captions),
        "masks": mask_count,
        "keypoints": most_keypoint_values // _VALUES_PER_KEYPOINT,
        "implausible_boxes": frames.count_implausible_boxes(sample) if objects else 0,
        "has_class_mask": bool(mask),
        **{keys.COLUMN_PREFIX + name: text for name, text in sample.columns},
    }


def to_samples(rows: pa.Table) -> list[Sample]:
    """Returns a list with one sample for each row. This is the inverse of `to_rows`."""
    columns = [tables.values(rows[name]) for name in _SAMPLE_COLUMNS]
    return list(map(_build_sample, *columns))


def _build_sample(
    image_id: str,
    source: str,
    split: str | None,
    labels: list[str],
    size: int | None,
    version: str | None,
    group: str | None,
    input_id: str | None,
    reason: str | None,
    detail: str | None,
    annotations: bytes | None,
) -> Sample:
    """Returns the `Sample` for one row's values, with its annotations unpickled."""
    sample = Sample(image_id, source, split, tuple(labels), size=size or 0, version=version or "")
    sample.group = group
    sample.source_id = int(input_id) if input_id else None
    sample.problem = (reason, detail or "") if reason else None
    if annotations:
        objects, sample.captions, sample.columns, mask, declared = pickle.loads(annotations)
        sample.objects = tuple(map(as_box, objects))
        sample.class_mask = mask and Blob(*mask)
        sample.declared = declared and DeclaredSize(*declared)
    return sample


class RowBatcher:
    """A buffer that gathers rows into tables of about `BATCH_WEIGHT` samples and boxes."""

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._weight = 0

    def add(self, row: dict[str, Any]) -> list[pa.Table]:
        """Adds a row, and returns a list of one table if the batch is then full, or else `[]`."""
        self._rows.append(row)
        self._weight += 1 + row.get("objects", 0)
        if self._weight >= BATCH_WEIGHT:
            return self.flush()
        return []

    def flush(self) -> list[pa.Table]:
        """Empties the buffer, and returns its rows as a list of one table, or `[]` if none."""
        rows = self._rows
        self._rows = []
        self._weight = 0
        if not rows:
            return []
        return [manifest.from_dicts(rows)]
