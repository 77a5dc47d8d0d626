"""Builds a sample's serialized record for each size, and its columns of the manifest."""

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
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.encoding.annotations.features import annotation_features, passthrough_features
from beam_pipeline.encoding.pixels import Converted
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Sample
from beam_pipeline.sample.geometry import Geometry

# Cached, because nearly all records have the same keys.
_to_json = functools.lru_cache(maxsize=64)(functools.partial(json.dumps, separators=(",", ":")))


def build_records(
    sample: Sample, number: int, file: Converted, spec: EncodeSpec
) -> tuple[list[bytes], dict[str, Any]]:
    """Returns the serialized record of each size, and the manifest columns that encoding fills in.

    `number` is the sample's position in the data set, from 1. It becomes the source id, unless
    the schema keeps the samples' own. Raises RejectedError for a mask that cannot be used.
    """
    options = spec.options
    geometries = [image.geometry for image in file.images]
    if file.passthrough:
        annotations, counts = passthrough_features(sample, file.passthrough, geometries, spec)
    else:
        annotations, counts = annotation_features(
            sample, file.orientation, geometries, file.class_mask, spec
        )
    counts = file.counts | counts
    if file.columns:
        annotations = [{**features, **file.columns} for features in annotations]

    source_id = str(sample.source_id if spec.schema.keep_source_ids else number)
    serialize = containers.named(options.container).framing.serialize_record
    layout = LAYOUTS[options.layout]
    records: list[bytes] = []
    features_of_all_sizes: dict[str, Any] = {}
    odd_boxes = 0
    for image, size_annotations in zip(file.images, annotations, strict=True):
        features = _image_features(image.encoded, image.geometry, options)
        features |= _sample_features(sample, source_id, file.sha256, spec)
        features |= size_annotations
        is_first_size = not records
        if is_first_size and sample.objects:
            odd_boxes = count_odd_boxes(features, counts)
        features = layout.to_stored(features, spec.schema.class_index)
        features_of_all_sizes |= features
        records.append(serialize(features, spec.schema))
        if min(image.geometry.scale) > 1:
            counts["source/upscaled"] = 1

    encoded_images = [image.encoded for image in file.images]
    row = file.metrics._asdict() | {
        "status": WRITTEN,
        "source_id": source_id,
        "source_width": geometries[0].source.width,
        "source_height": geometries[0].source.height,
        "source_format": file.format,
        "source_orientation": file.orientation,
        "picture_checksums": picture_checksums(options.size_names, encoded_images),
        "record_keys": _to_json(tuple(example.describe(features_of_all_sizes))),
        "stat_counts": counts,
        "stat_moments": [value for image in file.images for value in image.moments],
    }
    if annotations[0]:
        row["stored_annotations_digest"] = stored_annotations_digest(annotations[0])
    if sample.objects:
        counts[MOST_OBJECTS] = max(
            len(features.get(keys.OBJECT_LABEL, ())) for features in annotations
        )
        object_labels = annotations[0].get(keys.OBJECT_TEXT, ())
        row["object_labels"] = object_labels
        row["objects"] = len(object_labels)
        row["odd_boxes"] = odd_boxes
    for key, value in file.columns.items():
        # Adding 0 turns True and False into 1 and 0, as the record stores them.
        row[key] = value if isinstance(value, str) else repr(value + 0)
    return records, row


def _image_features(encoded: bytes, geometry: Geometry, options: EncodeOptions) -> dict[str, Any]:
    return {
        keys.ENCODED: encoded,
        keys.FORMAT: options.stored_format,
        **_geometry_features(geometry),
    }


@functools.lru_cache(maxsize=1024)
def _geometry_features(geometry: Geometry) -> dict[str, Any]:
    """Returns the record's features for the stored size, source size, scale and offset."""
    return {
        keys.WIDTH: geometry.stored.width,
        keys.HEIGHT: geometry.stored.height,
        keys.SOURCE_WIDTH: geometry.source.width,
        keys.SOURCE_HEIGHT: geometry.source.height,
        keys.SOURCE_SCALE: geometry.scale,
        keys.SOURCE_OFFSET: geometry.offset,
    }


def _sample_features(
    sample: Sample, source_id: str, sha256: str, spec: EncodeSpec
) -> dict[str, Any]:
    """Returns the record's features for the file name, source id, hash and any labels."""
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
