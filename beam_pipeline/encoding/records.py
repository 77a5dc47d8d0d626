"""One sample and its converted file to a framed record of each size."""

import functools
import json
from typing import Any

from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset import containers, example, keys
from beam_pipeline.dataset.image_metrics import count_odd_boxes
from beam_pipeline.dataset.manifest import (
    MOST_OBJECTS,
    WRITTEN,
    picture_checksums,
    stored_annotations_digest,
)
from beam_pipeline.encoding.annotations.features import annotation_features, passthrough_features
from beam_pipeline.encoding.pixels import Converted
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Sample
from beam_pipeline.sample.geometry import Geometry


def build_records(
    sample: Sample, number: int, file: Converted, spec: EncodeSpec
) -> tuple[list[bytes], dict[str, Any]]:
    """Returns the framed record of each size, and the columns that encoding fills in."""
    options, sizes = spec.options, [image.where for image in file.images]
    annotations, counts = (
        passthrough_features(sample, file.passthrough, sizes, spec)
        if file.passthrough
        else annotation_features(sample, file.orientation, sizes, file.class_mask, spec)
    )
    counts = file.counts | counts
    annotations = (
        [{**each, **file.columns} for each in annotations] if file.columns else annotations
    )
    frames, source_id = [], str(sample.source_id if spec.schema.keep_source_ids else number)
    frame = containers.named(options.container).framing.frame
    every_feature: dict[str, Any] = {}
    odd_boxes = 0
    for (where, encoded, _), annotated in zip(file.images, annotations, strict=True):
        if options.layout == "kaggle":
            features = _kaggle_features(sample, encoded, spec)
        else:
            features = _image_features(encoded, where, options)
            features |= _sample_features(sample, source_id, file.sha256, spec) | annotated
        if not every_feature and sample.objects:
            odd_boxes = count_odd_boxes(features, counts)
        every_feature |= features
        frames.append(frame(features, spec.schema))
        if min(where.scale) > 1:
            counts["source/upscaled"] = 1
    row = file.metrics._asdict() | {
        "status": WRITTEN,
        "source_id": source_id,
        "source_width": sizes[0].source.width,
        "source_height": sizes[0].source.height,
        "source_format": file.format,
        "source_orientation": file.orientation,
        "picture_checksums": picture_checksums(
            options.size_names, [i.encoded for i in file.images]
        ),
        "record_keys": _as_json(tuple(example.describe(every_feature))),
        "stat_counts": counts,
        "stat_moments": [number for image in file.images for number in image.moments],
    }
    if annotations[0]:
        row["stored_annotations_digest"] = stored_annotations_digest(annotations[0])
    if sample.objects:
        counts[MOST_OBJECTS] = max(len(each.get(keys.OBJECT_LABEL, ())) for each in annotations)
        classes = annotations[0].get(keys.OBJECT_TEXT, ())
        row |= {"object_labels": classes, "objects": len(classes), "odd_boxes": odd_boxes}
    for key, value in file.columns.items():
        # Adding 0 makes a number of True or False, as the record has it.
        row[key] = value if isinstance(value, str) else repr(value + 0)
    return frames, row


_as_json = functools.lru_cache(maxsize=64)(functools.partial(json.dumps, separators=(",", ":")))


def _image_features(encoded: bytes, where: Geometry, options: EncodeOptions) -> dict[str, Any]:
    return {keys.ENCODED: encoded, keys.FORMAT: options.stored_format, **_geometry_features(where)}


@functools.lru_cache(maxsize=1024)
def _geometry_features(where: Geometry) -> dict[str, Any]:
    return {
        keys.WIDTH: where.stored.width,
        keys.HEIGHT: where.stored.height,
        keys.SOURCE_WIDTH: where.source.width,
        keys.SOURCE_HEIGHT: where.source.height,
        keys.SOURCE_SCALE: where.scale,
        keys.SOURCE_OFFSET: where.offset,
    }


def _sample_features(
    sample: Sample, source_id: str, sha256: str, spec: EncodeSpec
) -> dict[str, Any]:
    schema = spec.schema
    features: dict[str, Any] = {
        keys.FILENAME: sample.id,
        keys.SOURCE_ID: source_id,
        keys.SHA256: sha256,
    }
    labels = [schema.class_index[name] + spec.options.label_offset for name in sample.labels]
    if schema.multi_label:
        features |= {keys.LABEL: labels, keys.LABEL_TEXT: sample.labels}
    elif labels:
        features |= {keys.LABEL: labels[0], keys.LABEL_TEXT: sample.labels[0]}
    return features


def _kaggle_features(sample: Sample, encoded: bytes, spec: EncodeSpec) -> dict[str, Any]:
    features: dict[str, Any] = {keys.KAGGLE_IMAGE: encoded, keys.KAGGLE_ID: sample.id}
    if sample.labels:
        features[keys.KAGGLE_CLASS] = spec.schema.class_index[sample.labels[0]]
    return features
