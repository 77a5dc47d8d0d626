"""Decodes a detector's boxes in the exported graph, with ops that LiteRT has built in."""

import functools
from typing import Any

import tensorflow as tf

from beam_pipeline.training.models.detector.decode import (
    LARGEST_LOG_RATIO,
    SAME_OBJECT_IOU,
    BoxDecoder,
)


def _decode_image(decoder: BoxDecoder, predictions: Any) -> dict[str, Any]:
    """Returns what `BoxDecoder.decode` gives for one image, as tensors."""
    class_count = predictions.shape[-1] - 4
    logits = tf.reshape(predictions[:, 4:], [-1])
    candidates = min(logits.shape[0], decoder.max_candidates)
    logits, flat_indices = tf.math.top_k(logits, candidates)
    anchor_indices = flat_indices // class_count
    classes = flat_indices % class_count
    # Anchors are whole pixels. As floats they would be rounded when weights are quantized.
    anchors = tf.cast(tf.gather(decoder.anchors.astype("int32"), anchor_indices), tf.float32)
    boxes = _apply_deltas(decoder, anchors, tf.gather(predictions[:, :4], anchor_indices))
    # A box that lies wholly outside the image has no area left.
    visible = tf.cast(tf.reduce_min(boxes[:, 2:] - boxes[:, :2], axis=1) > 0, tf.float32)
    scores = tf.sigmoid(logits) * visible
    kept, count = tf.raw_ops.NonMaxSuppressionV4(
        # Each class's boxes are shifted to a region of their own, so that no class suppresses
        # another.
        boxes=boxes + 2 * tf.cast(classes, tf.float32)[:, None],
        scores=scores,
        max_output_size=decoder.max_detections,
        iou_threshold=SAME_OBJECT_IOU,
        score_threshold=decoder.min_score,
        pad_to_max_output_size=True,
    )
    is_detection = tf.range(decoder.max_detections) < count
    kept = tf.where(is_detection, tf.reshape(kept, [decoder.max_detections]), 0)
    return {
        "boxes": tf.gather(boxes, kept) * tf.cast(is_detection, tf.float32)[:, None],
        "scores": tf.where(is_detection, tf.gather(scores, kept), 0.0),
        "classes": tf.where(is_detection, tf.gather(classes, kept), -1),
        "count": count,
    }


def decode_batch(decoder: BoxDecoder, predictions: Any) -> dict[str, Any]:
    """Returns the outputs of `BoxDecoder.decode` for each image, stacked along a first axis."""
    if predictions.shape[0] == 1:
        # This path has no loop, because phones' delegates cannot run one.
        return {name: value[None] for name, value in _decode_image(decoder, predictions[0]).items()}
    types = {"boxes": tf.float32, "scores": tf.float32, "classes": tf.int32, "count": tf.int32}
    return tf.map_fn(
        functools.partial(_decode_image, decoder), predictions, fn_output_signature=types
    )


def _apply_deltas(decoder: BoxDecoder, anchors: Any, deltas: Any) -> Any:
    """Returns the anchors moved by their deltas, as ymin, xmin, ymax, xmax in fractions."""
    sides = anchors[:, 2:] - anchors[:, :2]
    centres = anchors[:, :2] + sides * (0.5 + deltas[:, :2])
    half_sides = sides * tf.exp(tf.minimum(deltas[:, 2:], LARGEST_LOG_RATIO)) / 2
    corners = tf.concat([centres - half_sides, centres + half_sides], axis=1)
    fractions = tf.clip_by_value(corners / [*decoder.size, *decoder.size], 0, 1)
    return tf.gather(fractions, [1, 0, 3, 2], axis=1)
