"""A plan, as tables for a terminal."""

import itertools
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from beam_pipeline.dataset import keys
from beam_pipeline.progress import duration
from beam_pipeline.sources.listing import paths
from beam_pipeline.tools import tables
from beam_pipeline.tools.estimate import Estimate
from beam_pipeline.tools.text import by_reason, byte_size, counted, of_changes, printable

# Enough for COCO's 80 and Kaggle's 104 flowers.
_MOST_CLASSES = 120
_MOST_REASONS = 8


def describe(plan: Estimate) -> Iterator[RenderableType]:
    yield from (Text(printable(line)) for line in _found(plan))
    yield ""
    if classes := plan.schema.classes:
        labels = plan.schema.object_ids or itertools.count(plan.config.label_offset)
        yield from (tables.class_table(classes, labels, plan.splits, _MOST_CLASSES), "")
    yield from tables.annotation_table(plan.splits)
    yield from (_shard_table(plan), "")
    yield from map(Text, _estimates(plan))
    if plan.changes:
        yield Text(printable(f"Against {plan.config.base}: {of_changes(plan.changes)}"))
        yield f"To decode: about {counted(plan.decoded or 0, 'image')}"
    yield from map(tables.warning, plan.warnings)
    if plan.would_fail:
        yield "Nothing was written, and convert would write nothing with these flags either."
    else:
        command = "update" if plan.changes else "convert"
        yield f"Nothing was written. Run {command} with the same flags to write it."


def as_json(plan: Estimate) -> dict[str, Any]:
    """With the names of `stats.json`, where it has the same."""
    notes = plan.notes
    return {
        "input_format": "+".join(sorted(plan.scan_result.metadata.input_formats)),
        "found": plan.images + notes.dropped.total(),
        "classes": plan.schema.classes,
        "splits": {name: split.model_dump(mode="json") for name, split in plan.splits.items()},
        "shards": [each._asdict() for each in plan.shards],
        "bytes_in": plan.bytes_in,
        "bytes_out": plan.bytes_out,
        "seconds": round(plan.seconds, 1),
        "repairs": notes.repairs + plan.totals.section("repair"),
        "drops": notes.dropped,
        "ignored": notes.ignored,
        "changes": plan.changes and plan.changes.model_dump(),
        "warnings": plan.warnings,
        "would_fail": plan.would_fail,
    }


def _found(plan: Estimate) -> Iterator[str]:
    notes, classes = plan.notes, len(plan.schema.classes)
    formats = " and ".join(sorted(plan.scan_result.metadata.input_formats))
    labels = f"in {counted(classes, 'class', 'classes')}" if classes else "with no labels"
    yield f"Format: {formats}, in {' and '.join(plan.config.inputs)}"
    yield from (f"  {each}" for each in plan.scan_result.metadata.readings)
    yield f"Found: {counted(plan.images + notes.dropped.total(), 'image')} {labels}"
    if annotations := [name for name, has in _annotations(plan).items() if has]:
        yield f"Annotations: {', '.join(annotations)}"
    reasons = {
        "Dropped": notes.dropped,
        "Repaired": notes.repairs,
        "Repairs expected from the sample": plan.totals.section("repair"),
        "Ignored files": notes.ignored,
    }
    yield from (f"{title}: {by_reason(each)}" for title, each in reasons.items() if each)
    for reason, _ in notes.ignored.most_common(_MOST_REASONS):
        path = notes.examples[reason]
        yield f"  {reason}, such as {path[paths.id_start(path, *plan.config.inputs) :]}"


def _annotations(plan: Estimate) -> dict[str, object]:
    boxes = sum(split.objects for split in plan.splits.values())
    stored = {key for key, _, _ in plan.totals.features}
    return {
        "several labels an image": plan.schema.multi_label,
        counted(boxes, "box", "boxes"): boxes,
        "masks": plan.schema.masks,
        "keypoints": plan.schema.keypoint_names,
        "captions": keys.CAPTION in stored,
        "class masks": keys.CLASS_MASK in stored,
    }


def _shard_table(plan: Estimate) -> Table:
    grid = tables.table("Split", "Size", "Images", "Shards", "Bytes", "Each", text_columns=2)
    for split, size, shards, total in plan.shards:
        sizes = byte_size(total), byte_size(total / shards)
        tables.add_row(grid, split, size, plan.splits[split].count, shards, *sizes)
    return grid


def _estimates(plan: Estimate) -> Iterator[str]:
    config = plan.config
    stored = f"JPEG of quality {config.quality}" if config.stored_format == "jpeg" else "PNG"
    if plan.copies_sources:
        stored = "the source JPEGs, not encoded again"
    fit = f", fit {plan.schema.fit}" if config.image_size else ""
    shards = counted(sum(each.shards for each in plan.shards), "shard")
    yield f"Stored as: {stored}{fit}, {config.layout} layout"
    yield (
        f"Estimated size: {byte_size(plan.bytes_out)} in {shards}, from "
        f"{byte_size(plan.bytes_in)} of images (by a sample of {len(plan.tried):,})"
    )
    cores = counted(plan.cores, "core")
    yield f"Estimated time: {duration(plan.seconds)} on {cores} of this machine"
    if config.duplicates != "report":
        yield "Duplicates show only when every file is read, so they are still counted here."
    if config.drop or config.min_side or config.transform:
        yield "Images that --drop, --min_side or --transform would leave out are still counted."
