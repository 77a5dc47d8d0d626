"""Computes the keys that say what each attached value was made from.

A value holds for as long as its image has the same key. Keys are stored, so the result for a given
image must never change.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import columns, manifest, migration
from beam_pipeline.dataset.attached import KEY
from beam_pipeline.dataset.attached_list import ColumnSource
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import tables

# A key starts with this many digits of a hash of the contents.
_DIGITS = 32


def contents_of(keys: tables.Column) -> tables.Column:
    """Returns the part of each key that does not depend on which image has the contents."""
    return compute.utf8_slice_codeunits(keys, 0, _DIGITS)


def read_rows(
    folder: str,
    stats: Stats,
    source: ColumnSource,
    names: Sequence[str] = (),
    edit: Callable[[pa.Table], pa.Table] = lambda rows: rows,
) -> Iterator[pa.Table]:
    """Yields the written rows with their ids, their keys for a source, and the columns in `names`.

    `names` is as for `columns.read_columns`. `edit` may change or filter the rows before their keys
    are computed.
    """
    needed = ["status", "id", "sha256", "source_id", *names]
    if source.kind != "table":
        needed.append("picture_checksums")
    for name in source.inputs:
        needed += (
            ["object_labels", "stored_annotations_digest"] if name == "annotations" else [name]
        )
    # An earlier format has no checksums, and the records of a feature set hold no images.
    complete = []
    if source.kind != "table" and migration.is_needed(stats) and not stats.feature_map:
        complete.append("picture_checksums")
    for rows in columns.read_columns(folder, stats, list(dict.fromkeys(needed)), complete=complete):
        written = edit(rows.filter(manifest.is_written(rows)))
        kept = written.select(list(dict.fromkeys(["id", *names])))
        yield kept.append_column(KEY, _keys(written, stats, source))


def _keys(rows: pa.Table, stats: Stats, source: ColumnSource) -> pa.Array:
    if source.kind == "table":
        # A table may give identical files different values. A renamed image keeps its source id.
        contents = compute.utf8_slice_codeunits(rows["sha256"].fill_null(""), 0, _DIGITS)
        padded = compute.utf8_rpad(contents, _DIGITS, "0")
        source_ids = rows["source_id"].fill_null("")
        return compute.binary_join_element_wise(padded, source_ids, "-").combine_chunks()
    parts = [rows["sha256"], rows["picture_checksums"]]
    for name in sorted(source.inputs):
        if name == "labels":
            parts.append(_numbered(rows["labels"], stats))
        elif name == "annotations":
            parts += [_numbered(rows["object_labels"], stats), rows["stored_annotations_digest"]]
        else:
            parts.append(rows[name])
    texts = tables.as_bytes(tables.as_key(*parts))
    return pa.array([hashlib.sha256(text).hexdigest()[:_DIGITS] for text in texts], pa.string())


def _numbered(labels: tables.Column, stats: Stats) -> pa.Array:
    """Returns a text for each list of class names that changes with what a batch has for them."""
    # A batch has a column for each class if images have several labels.
    width = len(stats.classes) if stats.multi_label else 0
    object_ids = dict(zip(stats.classes, stats.object_ids, strict=False))
    text_by_name = {
        tables.as_text(
            name
        ): f"{name!a} {index + stats.label_offset} {object_ids.get(name)} {width}"
        for index, name in enumerate(stats.classes)
    }
    lists = tables.values(labels)
    return pa.array(
        [",".join(map(text_by_name.__getitem__, names)) for names in lists], pa.string()
    )
