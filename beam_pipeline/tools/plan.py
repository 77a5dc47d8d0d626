"""Formats the result of `plan`, for a terminal or as JSON."""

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
from beam_pipeline.tools.text import by_reason, byte_size, counted, describe_changes, printable

# This is enough to list all of COCO's 80 classes, or Kaggle's 104 flowers.
_MOST_CLASSES = 120
# This many reasons for ignoring files get an example each.
_MOST_REASONS = 8


def describe(plan: Estimate) -> Iterator[RenderableType]:
    """Yields the lines and tables that the `plan` command prints."""
    for line in _input_lines(plan):
        yield Text(printable(line))
    yield ""
    if plan.schema.classes:
        labels = plan.schema.object_ids or itertools.count(plan.config.label_offset)
        yield tables.class_table(plan.schema.classes, labels, plan.splits, _MOST_CLASSES)
        yield ""
    yield from tables.annotation_table(plan.splits)
    yield _shard_table(plan)
    yield ""
    yield from map(Text, _estimate_lines(plan))
    if plan.changes:
        yield Text(printable(f"Against {plan.config.base}: {describe_changes(plan.changes)}"))
        decoded = f"about {counted(plan.decoded, 'image')}" if plan.decoded else "no images"
        yield f"To decode: {decoded}"
    yield from map(tables.warning, plan.warnings)
    if plan.would_fail:
        yield "Nothing was written, and convert would write nothing with these flags either."
    else:
        command = "update" if plan.changes else "convert"
        yield f"Nothing was written. Run {command} with the same flags to write it."


def as_json(plan: Estimate) -> dict[str, Any]:
    """Returns the value that `plan --json` prints, with the key names of `stats.json` if shared."""
    diagnostics = plan.diagnostics
    return {
        "input_format": "+".join(sorted(plan.scan_result.metadata.input_formats)),
        "layouts": plan.scan_result.metadata.layouts,
        "found": plan.images + diagnostics.dropped.total(),
        "classes": plan.schema.classes,
        "splits": {name: split.model_dump(mode="json") for name, split in plan.splits.items()},
        "shards": [planned._asdict() for planned in plan.shards],
        "bytes_in": plan.bytes_in,
        "bytes_out": plan.bytes_out,
        "seconds": round(plan.seconds, 1),
        "repairs": diagnostics.repairs + plan.totals.section("repair"),
        "drops": diagnostics.dropped,
        "ignored": diagnostics.ignored,
        "changes": plan.changes.model_dump() if plan.changes else None,
        "warnings": plan.warnings,
        "would_fail": plan.would_fail,
    }


def _input_lines(plan: Estimate) -> Iterator[str]:
    """Yields the lines that say what was found in the input."""
    diagnostics = plan.diagnostics
    formats = " and ".join(sorted(plan.scan_result.metadata.input_formats))
    yield f"Format: {formats}, in {' and '.join(plan.config.inputs)}"
    for flags in plan.scan_result.metadata.layouts.values():
        if flags:
            yield f"  Layout: {flags}"
    for reading in plan.scan_result.metadata.readings:
        yield f"  {reading}"

    class_count = len(plan.schema.classes)
    labels = f"in {counted(class_count, 'class', 'classes')}" if class_count else "with no labels"
    yield f"Found: {counted(plan.images + diagnostics.dropped.total(), 'image')} {labels}"
    annotations = _annotation_kinds(plan)
    if annotations:
        yield f"Annotations: {', '.join(annotations)}"

    reasons_by_title = {
        "Dropped": diagnostics.dropped,
        "Repaired": diagnostics.repairs,
        "Repairs expected from the sample": plan.totals.section("repair"),
        "Ignored files": diagnostics.ignored,
    }
    for title, reasons in reasons_by_title.items():
        if reasons:
            yield f"{title}: {by_reason(reasons)}"
    for reason, _ in diagnostics.ignored.most_common(_MOST_REASONS):
        path = diagnostics.examples[reason]
        relative_path = path[paths.id_start(path, *plan.config.inputs) :]
        yield f"  {reason}, such as {relative_path}"


def _annotation_kinds(plan: Estimate) -> list[str]:
    """Returns a list of phrases, one for each kind of annotation that the data set would have."""
    boxes = sum(split.objects for split in plan.splits.values())
    record_keys = {key for key, _, _ in plan.totals.features}
    is_present = {
        "several labels per image": plan.schema.multi_label,
        counted(boxes, "box", "boxes"): boxes,
        "masks": plan.schema.masks,
        "keypoints": plan.schema.keypoint_names,
        "captions": keys.CAPTION in record_keys,
        "class masks": keys.CLASS_MASK in record_keys,
    }
    return [phrase for phrase in is_present if is_present[phrase]]


def _shard_table(plan: Estimate) -> Table:
    """Returns a table of the images, shards and bytes that each split would have at each size."""
    grid = tables.table("Split", "Size", "Images", "Shards", "Bytes", "Each", text_columns=2)
    for planned in plan.shards:
        tables.add_row(
            grid,
            planned.split,
            planned.size,
            plan.splits[planned.split].count,
            planned.shards,
            byte_size(planned.bytes),
            byte_size(planned.bytes / planned.shards),
        )
    return grid


def _estimate_lines(plan: Estimate) -> Iterator[str]:
    """Yields the lines about the stored format, the size and the time, and their caveats."""
    config = plan.config
    if plan.copies_sources:
        stored_as = "the source JPEGs, not encoded again"
    elif config.stored_format == "jpeg":
        stored_as = f"JPEG of quality {config.quality}"
    else:
        stored_as = "PNG"
    if config.image_size:
        stored_as += f", fit {plan.schema.fit}"
    yield f"Stored as: {stored_as}, {config.layout} layout"
    shards = counted(sum(planned.shards for planned in plan.shards), "shard")
    yield (
        f"Estimated size: {byte_size(plan.bytes_out)} in {shards}, from "
        f"{byte_size(plan.bytes_in)} of images (by a sample of {len(plan.tried):,})"
    )
    cores = counted(plan.cores, "core")
    yield f"Estimated time: {duration(plan.seconds)} on {cores} of this machine"
    if config.duplicates != "report":
        yield "Duplicates show only when every file is read, so they are still counted here."
    if config.assigns_splits:
        yield "Copies will share a split, which may shift these counts a little."
    if config.drop or config.min_side or config.transform:
        yield "Images that --drop, --min_side or --transform would leave out are still counted."
