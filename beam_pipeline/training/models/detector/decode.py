"""Turns the network's predictions into boxes, using TensorFlow ops that LiteRT has built in.

Scoring, `predict` and both export formats run this same code, whichever backend runs the network.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from beam_pipeline.config.detector import MIN_SCORE
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector.anchors import Anchors
from beam_pipeline.training.models.detector.coco import MAX_DETECTIONS, Row

# These two values are from the RetinaNet paper. Only the best-scoring candidates are considered,
# and boxes of one class that overlap by more than this count as the same object.
_CANDIDATES = 1000
_SAME_OBJECT_IOU = 0.5
# This limit keeps exp() finite.
_LARGEST_LOG_RATIO = 5.0


def unbatch(batch: dict[str, np.ndarray]) -> Iterator[Row]:
    """Yields a dict of arrays for each row of a batch."""
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


@dataclass(frozen=True, eq=False)
class BoxDecoder:
    """A decoder from the predictions for each anchor to a limited number of distinct detections."""

    anchors: np.ndarray
    size: Size
    max_detections: int = MAX_DETECTIONS
    min_score: float = MIN_SCORE

    @classmethod
    def for_model(cls, card: ModelCard, model: Any, **limits: Any) -> Self:
        """Returns the decoder for a saved model.

        `limits` are `max_detections` and `min_score`.
        """
        return cls(Anchors.for_model(card, model).corners(card.size), card.size, **limits)

    def compiled(self) -> Callable[[np.ndarray], Row]:
        """Returns `decode_image` as a compiled function that takes and returns numpy arrays."""
        function = tf.function(self.decode_image, autograph=False)

        def decode(predictions: np.ndarray) -> Row:
            return {name: value.numpy() for name, value in function(predictions).items()}

        return decode

    def decode_image(self, predictions: Any) -> dict[str, Any]:
        """Returns one image's "boxes", "scores" and "classes", best first, and their "count".

        The rows after the first `count` are padding, with zeros and the class -1. Boxes are ymin,
        xmin, ymax, xmax as fractions of the image, as in TensorFlow's detectors.
        """
        class_count = predictions.shape[-1] - 4
        logits = tf.reshape(predictions[:, 4:], [-1])
        candidates = min(logits.shape[0], max(_CANDIDATES, 10 * self.max_detections))
        logits, flat_indices = tf.math.top_k(logits, candidates)
        anchor_indices = flat_indices // class_count
        classes = flat_indices % class_count
        # Anchors are whole pixels. As floats they would be rounded when weights are quantized.
        anchors = tf.cast(tf.gather(self.anchors.astype("int32"), anchor_indices), tf.float32)
        boxes = self._apply_deltas(anchors, tf.gather(predictions[:, :4], anchor_indices))
        # A box that lies wholly outside the image has no area left.
        visible = tf.cast(tf.reduce_min(boxes[:, 2:] - boxes[:, :2], axis=1) > 0, tf.float32)
        scores = tf.sigmoid(logits) * visible
        kept, count = tf.raw_ops.NonMaxSuppressionV4(
            # Each class's boxes are shifted to a region of their own, so that no class suppresses
            # another.
            boxes=boxes + 2 * tf.cast(classes, tf.float32)[:, None],
            scores=scores,
            max_output_size=self.max_detections,
            iou_threshold=_SAME_OBJECT_IOU,
            score_threshold=self.min_score,
            pad_to_max_output_size=True,
        )
        is_detection = tf.range(self.max_detections) < count
        kept = tf.where(is_detection, tf.reshape(kept, [self.max_detections]), 0)
        return {
            "boxes": tf.gather(boxes, kept) * tf.cast(is_detection, tf.float32)[:, None],
            "scores": tf.where(is_detection, tf.gather(scores, kept), 0.0),
            "classes": tf.where(is_detection, tf.gather(classes, kept), -1),
            "count": count,
        }

    def decode_batch(self, predictions: Any) -> dict[str, Any]:
        """Returns the outputs of `decode_image` for each image, stacked along a first axis."""
        if predictions.shape[0] == 1:
            # This path has no loop, because phones' delegates cannot run one.
            return {name: value[None] for name, value in self.decode_image(predictions[0]).items()}
        types = {"boxes": tf.float32, "scores": tf.float32, "classes": tf.int32, "count": tf.int32}
        return tf.map_fn(self.decode_image, predictions, fn_output_signature=types)

    def _apply_deltas(self, anchors: Any, deltas: Any) -> Any:
        """Returns the anchors moved by their deltas, as ymin, xmin, ymax, xmax in fractions."""
        sides = anchors[:, 2:] - anchors[:, :2]
        centres = anchors[:, :2] + sides * (0.5 + deltas[:, :2])
        half_sides = sides * tf.exp(tf.minimum(deltas[:, 2:], _LARGEST_LOG_RATIO)) / 2
        corners = tf.concat([centres - half_sides, centres + half_sides], axis=1)
        fractions = tf.clip_by_value(corners / [*self.size, *self.size], 0, 1)
        return tf.gather(fractions, [1, 0, 3, 2], axis=1)
