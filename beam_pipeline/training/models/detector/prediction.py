"""`shardwright predict`, with a detector."""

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
from beam_pipeline.training import model_folder
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.devices.base import Devices, answers
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.detector import coco, network
from beam_pipeline.training.models.detector.coco import Row
from beam_pipeline.training.models.detector.decode import BoxDecoder, rows
from beam_pipeline.training.models.detector.drawing import drawn

_log = logging.getLogger(__name__)

# The unsure boxes that raise AP would bury a picture.
_MIN_SCORE_DRAWN = 0.3
_LONGEST_STEM = 100


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    if options.draw and storage.stat(options.draw):
        raise OutputError(f"{options.draw} is a file.\nGive --draw a folder.")
    least_drawn = _MIN_SCORE_DRAWN if options.min_score is None else options.min_score
    results: coco.Objects = []
    images = 0
    with connect(options) as devices:
        for example, found in _detections(options, card, devices, progress):
            images += 1
            name = example["id"].decode(errors="backslashreplace")  # type: ignore[attr-defined]
            objects = coco.results(example, found, card.object_ids)
            results += [each | {"file_name": name} for each in objects]
            if options.draw:
                path = storage.join(options.draw, _picture_name(name, int(example["source_id"])))
                storage.write(path, drawn(example, found, card.classes, least_drawn), replace=True)
        results, images = devices.gather(results), sum(devices.gather([images]))
        if devices.is_chief:
            lines = ",\n".join(map(json.dumps, results))
            storage.write(options.output, f"[\n{lines}\n]\n".encode(), replace=True)
    _log.info(
        "Wrote %s boxes in %s images to %s", f"{len(results):,}", f"{images:,}", options.output
    )
    if options.draw:
        _log.info("Drew those with a score of %g or more in %s", least_drawn, options.draw)


def _detections(
    options: PredictOptions, card: ModelCard, devices: Devices, progress: ProgressCounter
) -> Iterator[tuple[Row, Row]]:
    reading = card.reading() | devices.reading(options.batch_size)
    fields = [*coco.FIELDS, "id"]
    batches = load(options.data, options.split, training=False, fields=fields, **reading)
    model = model_folder.load_model(options.model_dir)
    least = MIN_SCORE if options.min_score is None else options.min_score
    decode = BoxDecoder(network.anchors_of(model), card.size, min_score=least).compiled()
    for batch, predictions in answers(devices.compiled(model), batches):
        yield from zip(rows(batch), map(decode, predictions), strict=True)
        progress.advance(len(predictions) * devices.hosts, batches.count)


def _picture_name(name: str, image_id: int) -> str:
    """An id is any text, even a path that leads upwards. The number keeps names apart."""
    stem = re.sub(r"[^\w-]+", "_", posixpath.splitext(posixpath.basename(name))[0])
    return f"{stem.encode()[:_LONGEST_STEM].decode(errors='ignore')}-{image_id}.jpg"
