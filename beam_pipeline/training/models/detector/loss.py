"""Computes RetinaNet's loss for each image."""

from typing import Any

import numpy as np
from keras import ops

# These four values are from the RetinaNet paper. An anchor whose best overlap lies between the two
# thresholds is neither an object nor background, and is ignored.
_MATCHED_IOU = 0.5
_BACKGROUND_IOU = 0.4
# The focal loss's weight of positive examples, and its exponent.
_ALPHA = 0.25
_GAMMA = 2.0
_TINY = 1e-6


class DetectionLoss:
    """The focal loss on the classes plus L1 on the boxes, per matched anchor.

    An object is a row of x0, y0, x1, y1, class (-1 for padding) and whether it is a crowd. A
    prediction is a row of four box deltas and then a logit for each class.
    """

    def __init__(self, anchors: np.ndarray) -> None:
        self._anchors = anchors

    def per_image(self, objects: Any, predictions: np.ndarray) -> list[float]:
        """Returns each image's loss in a batch as a Python float."""
        if not len(predictions):  # A host's last batch can be all padding.
            return []
        losses = self.call(ops.convert_to_tensor(objects), ops.convert_to_tensor(predictions))
        return ops.convert_to_numpy(losses).tolist()

    def call(self, objects: Any, predictions: Any) -> Any:
        """Returns a tensor of each image's loss, for a batch of tensors."""
        anchors = ops.convert_to_tensor(self._anchors)
        deltas = predictions[..., :4]
        logits = predictions[..., 4:]
        boxes = objects[..., :4]
        labels = ops.cast(objects[..., 4], "int32")
        crowds = objects[..., 5]

        intersections = _intersections(anchors, boxes)
        anchor_areas = _areas(anchors)[None, :, None]
        overlaps = intersections / (anchor_areas + _areas(boxes)[:, None, :] - intersections)
        is_single_object = ops.cast(labels >= 0, "float32") * (1 - crowds)
        box_indices, best_overlaps = _match(overlaps * is_single_object[:, None, :])
        matched = ops.cast(best_overlaps >= _MATCHED_IOU, "float32")

        classes = ops.one_hot(labels, logits.shape[-1], dtype="float32")
        # As in COCO's scoring, finding a crowd's own class inside it is neither right nor wrong.
        is_mostly_inside = ops.cast(intersections >= _MATCHED_IOU * anchor_areas, "float32")
        in_crowd = is_mostly_inside * crowds[:, None, :]
        background = ops.logical_and(
            (best_overlaps < _BACKGROUND_IOU)[..., None], ops.matmul(in_crowd, classes) == 0
        )
        is_counted = matched[..., None] + ops.cast(background, "float32")
        box_classes = ops.take_along_axis(classes, box_indices[..., None], axis=1)
        class_targets = box_classes * matched[..., None]
        class_loss = ops.sum(_focal(class_targets, logits) * is_counted, axis=(1, 2))

        targets = _deltas(anchors, ops.take_along_axis(boxes, box_indices[..., None], axis=1))
        box_loss = ops.sum(ops.abs(deltas - targets) * matched[..., None], axis=(1, 2))
        return (class_loss + box_loss) / ops.maximum(ops.sum(matched, axis=1), 1)


def _areas(boxes: Any) -> Any:
    """Returns the area of each box, given its corners on the last axis."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _intersections(anchors: Any, boxes: Any) -> Any:
    """Returns the areas of intersection, indexed by image, anchor and box."""

    def along(axis: int) -> Any:
        start = ops.maximum(anchors[None, :, None, axis], boxes[:, None, :, axis])
        end = ops.minimum(anchors[None, :, None, axis + 2], boxes[:, None, :, axis + 2])
        return ops.relu(end - start)

    return along(0) * along(1)


def _match(overlaps: Any) -> tuple[Any, Any]:
    """Returns two tensors: the index of each anchor's best box, and their overlap.

    Every box, whatever its shape, is matched to at least its best anchor, whose overlap is then
    reported as more than 1.
    """
    best = ops.maximum(ops.max(overlaps, axis=1, keepdims=True) * (1 - _TINY), _TINY)
    # Adding 1 lifts the best anchors of each box above the threshold for a match.
    overlaps += ops.cast(overlaps >= best, "float32")
    return ops.argmax(overlaps, axis=2), ops.max(overlaps, axis=2)


def _focal(class_targets: Any, logits: Any) -> Any:
    """Returns the sigmoid focal loss of each logit, without any reduction."""
    signed = logits * (1 - 2 * class_targets)
    balance = _ALPHA * class_targets + (1 - _ALPHA) * (1 - class_targets)
    return balance * ops.sigmoid(signed) ** _GAMMA * ops.softplus(signed)


def _deltas(anchors: Any, boxes: Any) -> Any:
    """Returns the shift of the centre in anchor sides, then the logarithm of each side's ratio."""
    sides = anchors[:, 2:] - anchors[:, :2]
    shift = (boxes[..., :2] + boxes[..., 2:] - anchors[:, :2] - anchors[:, 2:]) / 2
    ratios = ops.maximum(boxes[..., 2:] - boxes[..., :2], _TINY) / sides
    return ops.concatenate([shift / sides, ops.log(ratios)], axis=-1)
