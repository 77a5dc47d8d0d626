"""Turns the network's predictions into boxes, with numpy.

`export.boxes` does the same in TensorFlow's operations, for an exported model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_pipeline.config.detector import MIN_SCORE
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector.anchors import Anchors
from beam_pipeline.training.models.detector.coco import MAX_DETECTIONS, Row

# These two values are from the RetinaNet paper. Only the best-scoring candidates are considered,
# and boxes of one class that overlap by more than this count as the same object.
_CANDIDATES = 1000
SAME_OBJECT_IOU = 0.5
# This limit keeps exp() finite.
LARGEST_LOG_RATIO = 5.0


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

    @property
    def max_candidates(self) -> int:
        """Returns how many of the best pairs of an anchor and a class are considered."""
        return max(_CANDIDATES, 10 * self.max_detections)

    def decode(self, predictions: np.ndarray) -> Row:
        """Returns one image's "boxes", "scores" and "classes", best first, and their "count".

        The rows after the first `count` are padding, with zeros and the class -1. Boxes are ymin,
        xmin, ymax, xmax as fractions of the image, as in TensorFlow's detectors.
        """
        all_logits = predictions[:, 4:]
        best = _largest(all_logits.ravel(), self.max_candidates)
        anchor_indices, classes = np.unravel_index(best, all_logits.shape)
        boxes = self._apply_deltas(self.anchors[anchor_indices], predictions[anchor_indices, :4])
        # This form of the sigmoid cannot overflow.
        scores = np.exp(-np.logaddexp(0, -all_logits[anchor_indices, classes]))
        # A box that lies wholly outside the image has no area left.
        is_visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        kept = self._suppress_overlaps(boxes, classes, is_visible & (scores > self.min_score))
        padding = (0, self.max_detections - len(kept))
        return {
            "boxes": np.pad(boxes[kept], [padding, (0, 0)]),
            "scores": np.pad(scores[kept], padding),
            "classes": np.pad(classes[kept].astype("int32"), padding, constant_values=-1),
            "count": np.array(len(kept), "int32"),
        }

    def _apply_deltas(self, anchors: np.ndarray, deltas: np.ndarray) -> np.ndarray:
        """Returns the anchors moved by their deltas, as ymin, xmin, ymax, xmax in fractions."""
        sides = anchors[:, 2:] - anchors[:, :2]
        centres = anchors[:, :2] + sides * (0.5 + deltas[:, :2])
        half_sides = sides * np.exp(np.minimum(deltas[:, 2:], LARGEST_LOG_RATIO)) / 2
        corners = np.concatenate([centres - half_sides, centres + half_sides], axis=1)
        fractions = corners / np.array([*self.size, *self.size], "float32")
        return fractions.clip(0, 1)[:, [1, 0, 3, 2]]

    def _suppress_overlaps(
        self, boxes: np.ndarray, classes: np.ndarray, is_candidate: np.ndarray
    ) -> list[int]:
        """Returns the indices of the candidates that no better kept box of their class hides."""
        areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
        remaining = np.flatnonzero(is_candidate)
        kept: list[int] = []
        while len(remaining) and len(kept) < self.max_detections:
            best = remaining[0]
            kept.append(best)
            others = remaining[1:]
            starts = np.maximum(boxes[others, :2], boxes[best, :2])
            ends = np.minimum(boxes[others, 2:], boxes[best, 2:])
            shared = np.prod(np.maximum(ends - starts, 0), axis=1)
            overlaps_much = shared > SAME_OBJECT_IOU * (areas[others] + areas[best] - shared)
            remaining = others[~overlaps_much | (classes[others] != classes[best])]
        return kept


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of up to `count` largest values, largest first, and ties in order."""
    count = min(count, len(values))
    threshold = np.partition(values, -count)[-count]
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]
