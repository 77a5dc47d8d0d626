"""Builds the record features for a sample's captions, columns, objects and class mask."""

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
    sample: Sample, orientation: int, geometries: list[Geometry], mask_data: bytes, spec: EncodeSpec
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """Returns the annotation features for each stored size, and counts for `WriteStats`.

    `orientation` is the image's EXIF orientation, and `mask_data` the bytes of its class mask file.
    The counts describe the first size only. Raises RejectedError for a mask that cannot be used.
    """
    schema = spec.schema
    shared_features: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    if sample.captions:
        shared_features[keys.CAPTION] = sample.captions
        counts["held/captions"] = len(sample.captions)
    for name, value in sample.columns:
        typed_value = column_types.typed(value, schema.column_types[name])
        if typed_value is not None:
            shared_features[keys.COLUMN_PREFIX + name] = typed_value
    features = [dict(shared_features) for _ in geometries]
    if not sample.objects and not sample.class_mask:
        return features, counts

    upright_size = geometries[0].source
    segments = None
    if sample.class_mask and is_panoptic(sample.objects):
        segments = class_masks.decode_segments(sample.class_mask, mask_data, spec.options)

    if sample.objects:
        frame, repair = frames.frame_of(sample, upright_size, orientation)
        for index, geometry in enumerate(geometries):
            object_features, object_counts = objects.object_features(
                sample.objects, frame, geometry, schema, segments
            )
            features[index] |= object_features
            if index == 0:
                counts.update(object_counts)
        if repair:
            counts[f"repair/{repair}"] = 1

    if sample.class_mask:
        if segments is None:
            ids, kind = class_masks.decode_and_classify(sample.class_mask, mask_data, spec.options)
            if kind:
                counts[f"{mask_kinds.SECTION}/{kind}"] = 1
        else:
            ids = class_masks.ids_from_segments(segments, sample.objects, schema)
        counts["held/class_masks"] = 1
        mask_orientation = class_masks.find_orientation(ids, upright_size, orientation, counts)
        for index, geometry in enumerate(geometries):
            stored = masks.fit_to_image(ids, mask_orientation, geometry, class_masks.PADDING)
            features[index][keys.CLASS_MASK] = masks.as_png(stored)
            if index == 0:
                counts.update(class_masks.count_pixels(stored, geometry))
    return features, {key: count for key, count in counts.items() if count}


def passthrough_features(
    sample: Sample, records: Sequence[Record], geometries: list[Geometry], spec: EncodeSpec
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """Returns `annotation_features` for a sample whose images are kept from an input data set.

    `records` has the input's record for each size. Their annotations already fit the stored
    images, so they are taken from there, and only class edits are applied.
    """
    if not sample.objects and not sample.class_mask:
        return annotation_features(sample, 1, geometries, b"", spec)

    schema = spec.schema
    included = []
    if schema.masks:
        included += ["masks"]
    if schema.keypoints:
        included += ["keypoints"]
    features = []
    counts_by_size = []
    for record, geometry in zip(records, geometries, strict=True):
        boxes = stored_objects(record.features, included) if sample.objects else ()
        if schema.class_edits:
            boxes = schema.class_edits.apply_to_objects(boxes)
        mask_data = b"".join(record.values(keys.CLASS_MASK))
        identity = fit_geometry(geometry.stored, None, "")
        size_features, size_counts = annotation_features(
            replace(sample, objects=boxes), 1, [identity], mask_data, spec
        )
        features += size_features
        counts_by_size += [size_counts]

    # The stored mask was treated as a whole image, so its padding was counted as pixels.
    counts = counts_by_size[0]
    padding_key = f"pixels/{class_masks.PADDING}"
    if padding_key in counts:
        stored = geometries[0].stored
        content = geometries[0].content
        counts[padding_key] -= stored.width * stored.height - content.width * content.height
    return features, {key: count for key, count in counts.items() if count}
