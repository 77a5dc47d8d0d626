"""Implements `shardwright predict` for a detector."""

import io
import json
import logging
import posixpath
import re
from collections.abc import Iterator

from beam_pipeline import storage
from beam_pipeline.config.detector import MIN_SCORE
from beam_pipeline.config.training import PredictOptions
from beam_pipeline.errors import OutputError
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector import coco
from beam_pipeline.training.models.detector.coco import Row
from beam_pipeline.training.models.detector.decode import BoxDecoder, unbatch
from beam_pipeline.training.models.detector.drawing import MIN_SCORE_SHOWN, draw_detections
from beam_pipeline.training.models.inference import InferenceRun, start_inference

_log = logging.getLogger(__name__)

_MAX_STEM_BYTES = 100


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    """Writes all detections in COCO's result format, and with `--draw` a JPEG of each image."""
    if options.draw and storage.stat(options.draw):
        raise OutputError(f"{options.draw} is a file.\nGive --draw a folder.")
    min_score_drawn = MIN_SCORE_SHOWN if options.min_score is None else options.min_score
    results: coco.Objects = []
    image_count = 0
    with start_inference(options, card, progress, coco.FIELDS) as run:
        devices = run.devices
        for example, detections in detect(run, options.min_score):
            image_count += 1
            name = str(example["id"])
            objects = coco.results(example, detections, card.object_ids)
            results += [obj | {"file_name": name} for obj in objects]
            if options.draw:
                path = storage.join(options.draw, _drawing_name(name, int(example["source_id"])))
                image = draw_detections(example, detections, card.classes, min_score_drawn)
                buffer = io.BytesIO()
                image.save(buffer, "JPEG", quality=90, subsampling=0)
                storage.write(path, buffer.getvalue(), replace=True)
        results = devices.gather(results)
        image_count = sum(devices.gather([image_count]))
        if devices.is_chief:
            lines = ",\n".join(map(json.dumps, results))
            storage.write(options.output, f"[\n{lines}\n]\n".encode(), replace=True)
    _log.info(
        "Wrote %s boxes in %s images to %s", f"{len(results):,}", f"{image_count:,}", options.output
    )
    if options.draw:
        _log.info("Drew the boxes with a score of %g or more in %s", min_score_drawn, options.draw)


def detect(run: InferenceRun, min_score: float | None = None) -> Iterator[tuple[Row, Row]]:
    """Yields each of this host's examples with its decoded detections."""
    if min_score is None:
        min_score = MIN_SCORE
    for task in run.tasks:
        model = task.load_model()
        decode = BoxDecoder.for_model(task.card, model, min_score=min_score).decode
        for batch, predictions in run.outputs_of(model, task.images):
            yield from zip(unbatch(batch), map(decode, predictions), strict=True)


def _drawing_name(name: str, image_id: int) -> str:
    """Returns a safe file name for the drawing of an image.

    An image's name may be any text, even a path that leads out of the folder. The number keeps
    equal stems apart.
    """
    stem, _ = posixpath.splitext(posixpath.basename(name))
    stem = re.sub(r"[^\w-]+", "_", stem)
    stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return f"{stem}-{image_id}.jpg"
