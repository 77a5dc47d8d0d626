"""All that a sample's annotations add to its records."""

from collections import Counter
from typing import Any

from beam_pipeline.dataset import keys
from beam_pipeline.encoding.annotations import class_masks, masks, objects
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Sample, column_types, frames
from beam_pipeline.sample.geometry import Geometry
from beam_pipeline.sample.masks import is_panoptic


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
            ids = class_masks.decode_ids(sample.class_mask, mask, spec.options)
        else:
            ids = class_masks.of_segments(segments, sample.objects, schema)
        counts["held/class_masks"] = 1
        turn = class_masks.orientation_of(ids, sizes[0].source, orientation, counts)
        for place, where in enumerate(sizes):
            stored = masks.place(ids, turn, where, class_masks.PADDING)
            features[place][keys.CLASS_MASK] = masks.as_png(stored)
            counts.update(class_masks.count_pixels(stored, where) if place == 0 else {})
    return features, {key: count for key, count in counts.items() if count}
