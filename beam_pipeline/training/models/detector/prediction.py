"""`shardwright predict`, with a detector."""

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
from beam_pipeline.training.models.answering import Answering, answering
from beam_pipeline.training.models.detector import coco
from beam_pipeline.training.models.detector.coco import Row
from beam_pipeline.training.models.detector.decode import BoxDecoder, rows
from beam_pipeline.training.models.detector.drawing import MIN_SCORE_SHOWN, drawn

_log = logging.getLogger(__name__)

_LONGEST_STEM = 100


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    if options.draw and storage.stat(options.draw):
        raise OutputError(f"{options.draw} is a file.\nGive --draw a folder.")
    least_drawn = MIN_SCORE_SHOWN if options.min_score is None else options.min_score
    results: coco.Objects = []
    images = 0
    with answering(options, card, progress, coco.FIELDS) as run:
        devices = run.devices
        for example, found in detections(run, options.min_score):
            images += 1
            name = example["id"].decode(errors="backslashreplace")  # type: ignore[attr-defined]
            objects = coco.results(example, found, card.object_ids)
            results += [each | {"file_name": name} for each in objects]
            if options.draw:
                path = storage.join(options.draw, _picture_name(name, int(example["source_id"])))
                picture, buffer = drawn(example, found, card.classes, least_drawn), io.BytesIO()
                picture.save(buffer, "JPEG", quality=90, subsampling=0)
                storage.write(path, buffer.getvalue(), replace=True)
        results, images = devices.gather(results), sum(devices.gather([images]))
        if devices.is_chief:
            lines = ",\n".join(map(json.dumps, results))
            storage.write(options.output, f"[\n{lines}\n]\n".encode(), replace=True)
    _log.info(
        "Wrote %s boxes in %s images to %s", f"{len(results):,}", f"{images:,}", options.output
    )
    if options.draw:
        _log.info("Drew those with a score of %g or more in %s", least_drawn, options.draw)


def detections(run: Answering, min_score: float | None = None) -> Iterator[tuple[Row, Row]]:
    least = MIN_SCORE if min_score is None else min_score
    for task in run.tasks:
        model = task.load_model()
        decode = BoxDecoder.of(task.card, model, min_score=least).compiled()
        for batch, predictions in run.outputs_of(model, task.images):
            yield from zip(rows(batch), map(decode, predictions), strict=True)


def _picture_name(name: str, image_id: int) -> str:
    """An id is any text, even a path that leads upwards. The number keeps names apart."""
    stem = re.sub(r"[^\w-]+", "_", posixpath.splitext(posixpath.basename(name))[0])
    return f"{stem.encode()[:_LONGEST_STEM].decode(errors='ignore')}-{image_id}.jpg"
