"""Implements `shardwright train detector`."""

import logging
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from beam_pipeline.config.detector import DetectorOptions
from beam_pipeline.errors import DataError
from beam_pipeline.training import splits
from beam_pipeline.training.data.reader import open_reader
from beam_pipeline.training.devices.base import infer_batches
from beam_pipeline.training.loop import run as runs
from beam_pipeline.training.loop.fit import fit
from beam_pipeline.training.models.backbones import load_backbone
from beam_pipeline.training.models.detector import coco, network
from beam_pipeline.training.models.detector.anchors import Anchors, padded
from beam_pipeline.training.models.detector.coco import OBJECT_FIELDS
from beam_pipeline.training.models.detector.decode import BoxDecoder, unbatch
from beam_pipeline.training.models.detector.loss import DetectionLoss

_log = logging.getLogger(__name__)

# The anchors are fitted to about this many of the first training boxes.
_BOXES_TO_MEASURE = 5000
_LEARNING_RATE = 5e-4
_MAX_GRADIENT_NORM = 10.0


def train(options: DetectorOptions) -> dict[str, Any]:
    """Trains a RetinaNet on a data set with boxes, writes its folder, and returns its metrics."""
    with runs.start(options, "detector") as run:
        anchors = Anchors.fitted(_box_sides(run))
        backbone = load_backbone(run.options, padded(run.size), run.checkpoint.begun_in)
        class_count = len(run.stats.classes)
        corners = anchors.corners(run.size)
        model, parts = network.build(
            run.options, backbone, run.size, class_count, anchors.max_level
        )
        _log.info(f"RetinaNet has {model.count_params():,} weights and {len(corners):,} anchors.")
        loss = DetectionLoss(corners)
        batches = run.training_data(fields=["image", *OBJECT_FIELDS], channels=3)
        return fit(
            run,
            model,
            run.card(details={"anchors": anchors._asdict()}),
            batches,
            lambda predictions, batch: {"loss": loss.call(loss_targets(batch), predictions)},
            _validator(run, model, loss, BoxDecoder(corners, run.size)),
            learning_rate=_LEARNING_RATE,
            judged_by="ap",
            parts=parts,
            clipnorm=_MAX_GRADIENT_NORM,
        )


def loss_targets(batch: dict[str, Any]) -> Any:
    """Returns a batch's objects as the loss takes them: x0, y0, x1, y1, class and is_crowd."""
    _, height, width, _ = batch["image"].shape
    corners = ops.take(batch["boxes"], [1, 0, 3, 2], axis=-1)
    corners *= np.array([width, height, width, height], "float32")
    columns = [ops.cast(batch[name], "float32")[..., None] for name in ("box_labels", "is_crowd")]
    return ops.concatenate([corners, *columns], axis=-1)


def _box_sides(run: runs.TrainingRun[DetectorOptions]) -> list[float]:
    """Returns the square root of the area of the first training boxes, in the model's pixels.

    The boxes are read in order, so every host and every rerun gets the same values.
    """
    sides: list[float] = []
    if run.stats.max_objects:
        batches = open_reader(
            run.options.data,
            run.train_splits,
            64,
            run.size,
            fields=OBJECT_FIELDS,
            where=run.options.where,
            workers=run.options.workers,
        )
        for batch in batches:
            is_single_object = (batch["box_labels"] >= 0) & ~batch["is_crowd"]
            boxes = batch["boxes"][is_single_object]
            areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) * run.size.width * run.size.height
            sides += np.sqrt(areas).tolist()
            if len(sides) >= _BOXES_TO_MEASURE:
                break
    if not sides:
        view = splits.describe(run.train_splits, run.options.where)
        raise DataError(
            f"{run.options.data} has no boxes to learn from in {view}.\n"
            "Convert an input that has them, such as COCO, VOC, YOLO or an AutoML CSV."
        )
    return sides


def _validator(
    run: runs.TrainingRun[DetectorOptions],
    model: keras.Model,
    loss: DetectionLoss,
    decoder: BoxDecoder,
) -> Callable[[], dict[str, Any]]:
    """Returns a function that computes the loss and COCO scores on the validation split."""
    batches = run.validation_data(fields=[*coco.FIELDS, *OBJECT_FIELDS], channels=3)
    infer = run.devices.compiled(model)
    category_ids = run.stats.object_ids
    gather = run.devices.gather

    def validate() -> dict[str, Any]:
        """Returns the image count, the mean loss and the COCO scores, over all hosts."""
        losses: list[float] = []
        truths: coco.Objects = []
        results: coco.Objects = []
        for batch, predictions in infer_batches(infer, batches):
            losses += loss.per_image(loss_targets(batch), predictions)
            for example, row in zip(unbatch(batch), predictions, strict=True):
                truths += coco.truth(example, category_ids)
                results += coco.results(example, decoder.decode(row), category_ids)
        losses = gather(losses)
        names = dict(zip(category_ids, run.stats.classes, strict=True))
        scores = coco.scores(gather(truths), gather(results), names)
        return {"count": len(losses), "loss": float(np.mean(losses))} | scores

    return validate
