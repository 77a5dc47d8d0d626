"""One sample and its converted file to a framed record of each size."""

import functools
import json
from typing import Any, NamedTuple

from beam_pipeline.config.convert import Config
from beam_pipeline.dataset import example, framing, keys
from beam_pipeline.dataset.manifest import ManifestRow
from beam_pipeline.encoding.annotations.features import annotation_features
from beam_pipeline.encoding.pixels import Converted, convert_file
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Sample
from beam_pipeline.sample.geometry import Geometry


class Records(NamedTuple):
    frames: list[bytes]
    facts: ManifestRow


def make_records(sample: Sample, number: int, data: bytes, recipe: EncodeSpec) -> Records:
    """`number` is the sample's place in the data set, from 1. Raises RejectedError."""
    return build_records(sample, number, convert_file(data, number, recipe), recipe)


def build_records(sample: Sample, number: int, file: Converted, recipe: EncodeSpec) -> Records:
    config, sizes = recipe.config, [image.where for image in file.images]
    annotations, counts = annotation_features(
        sample, file.orientation, sizes, config, recipe.schema
    )
    counts = file.counts | counts
    frames = []
    every_feature: dict[str, Any] = {}
    for (where, encoded, _), annotated in zip(file.images, annotations, strict=True):
        if config.layout == "kaggle":
            features = _kaggle_features(sample, encoded, recipe)
        else:
            features = _image_features(encoded, where, config)
            features |= _sample_features(sample, number, file.sha256, recipe) | annotated
        every_feature |= features
        frames.append(framing.frame(example.serialize(features)))
        if min(where.scale) > 1:
            counts["source/upscaled"] = 1
    measures = {"width": sizes[0].source.width, "height": sizes[0].source.height}
    if sample.objects or sample.captions:
        measures["objects"] = max(len(each.get(keys.OBJECT_LABEL, ())) for each in annotations)
        measures["captions"] = len(sample.captions)
    labels, described = list(sample.labels), describe(every_feature)
    moments = [image.moments for image in file.images]
    facts = ManifestRow(sample.id, file.sha256, labels, counts, measures, described, moments)
    return Records(frames, facts)


def describe(features: example.Features) -> str:
    """The value for `ManifestRow.features`."""
    return _as_json(tuple(example.describe(features)))


_as_json = functools.lru_cache(maxsize=64)(json.dumps)


def _image_features(encoded: bytes, where: Geometry, config: Config) -> dict[str, Any]:
    return {
        keys.ENCODED: encoded,
        keys.FORMAT: config.stored_format,
        keys.WIDTH: where.stored.width,
        keys.HEIGHT: where.stored.height,
        keys.SOURCE_WIDTH: where.source.width,
        keys.SOURCE_HEIGHT: where.source.height,
        keys.SOURCE_SCALE: where.scale,
        keys.SOURCE_OFFSET: where.offset,
    }


def _sample_features(
    sample: Sample, number: int, sha256: str, recipe: EncodeSpec
) -> dict[str, Any]:
    schema = recipe.schema
    features: dict[str, Any] = {
        keys.FILENAME: sample.id,
        keys.SOURCE_ID: str(sample.source_id if schema.keep_source_ids else number),
        keys.SHA256: sha256,
    }
    labels = [schema.class_index[name] + recipe.config.label_offset for name in sample.labels]
    if schema.multi_label:
        features |= {keys.LABEL: labels, keys.LABEL_TEXT: sample.labels}
    elif labels:
        features |= {keys.LABEL: labels[0], keys.LABEL_TEXT: sample.labels[0]}
    return features


def _kaggle_features(sample: Sample, encoded: bytes, recipe: EncodeSpec) -> dict[str, Any]:
    features: dict[str, Any] = {keys.KAGGLE_IMAGE: encoded, keys.KAGGLE_ID: sample.id}
    if sample.labels:
        features[keys.KAGGLE_CLASS] = recipe.schema.class_index[sample.labels[0]]
    return features
