"""All that a sample's annotations add to its records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.record import Record
from beam_pipeline.encoding.annotations import class_masks, mask_kinds, masks, objects
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Sample, column_types, frames
from beam_pipeline.sample.geometry import Geometry, fit_geometry
from beam_pipeline.sample.masks import is_panoptic
from beam_pipeline.sources.layout.columns.objects import stored_objects


def annotation_features(
    sample: Sample, orientation: int, sizes: list[Geometry], mask: bytes, spec: EncodeSpec
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """The features for each size, and counts for `WriteStats`, which describe the first size."""
    schema = spec.schema
    shared: dict[str, Any] = {keys.CAPTION: sample.captions} if sample.captions else {}
    for name, value in sample.columns:
        if (typed := column_types.typed(value, schema.column_types[name])) is not None:
            shared[keys.COLUMN_PREFIX + name] = typed
    features = [dict(shared) for _ in sizes]
    counts = Counter({"held/captions": len(sample.captions)} if sample.captions else {})
    if not sample.objects and not sample.class_mask:
        return features, counts
    segments = None
    if sample.class_mask and is_panoptic(sample.objects):
        segments = class_masks.decode_segments(sample.class_mask, mask, spec.options)
    if sample.objects:
        frame, repair = frames.frame_of(sample, sizes[0].source, orientation)
        for place, where in enumerate(sizes):
            found, counted = objects.object_features(sample.objects, frame, where, schema, segments)
            features[place] |= found
            counts.update(counted if place == 0 else {})
        if repair:
            counts[f"repair/{repair}"] = 1
    if sample.class_mask:
        if segments is None:
            ids, kind = class_masks.decode_and_classify(sample.class_mask, mask, spec.options)
            if kind:
                counts[f"{mask_kinds.SECTION}/{kind}"] = 1
        else:
            ids = class_masks.of_segments(segments, sample.objects, schema)
        counts["held/class_masks"] = 1
        turn = class_masks.orientation_of(ids, sizes[0].source, orientation, counts)
        for place, where in enumerate(sizes):
            stored = masks.place(ids, turn, where, class_masks.PADDING)
            features[place][keys.CLASS_MASK] = masks.as_png(stored)
            counts.update(class_masks.count_pixels(stored, where) if place == 0 else {})
    return features, {key: count for key, count in counts.items() if count}


def passthrough_features(
    sample: Sample, records: Sequence[Record], sizes: list[Geometry], spec: EncodeSpec
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """The same, where each size's picture is kept from a record, and so its annotations' places."""
    if not sample.objects and not sample.class_mask:
        return annotation_features(sample, 1, sizes, b"", spec)
    held = ["masks"] * spec.schema.masks + ["keypoints"] * bool(spec.schema.keypoints)
    found = []
    for record, where in zip(records, sizes, strict=True):
        boxes = stored_objects(record.features, held) if sample.objects else ()
        boxes = edits.of_objects(boxes) if (edits := spec.schema.class_edits) else boxes
        mask, whole = b"".join(record.values(keys.CLASS_MASK)), fit_geometry(where.stored, None, "")
        found.append(annotation_features(replace(sample, objects=boxes), 1, [whole], mask, spec))
    (_, counts), (_, _, content, stored) = found[0], sizes[0]
    if (padding := f"pixels/{class_masks.PADDING}") in counts:
        counts[padding] -= stored.width * stored.height - content.width * content.height
    return [features for (features,), _ in found], {key: n for key, n in counts.items() if n}
