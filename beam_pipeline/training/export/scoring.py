"""Scores a LiteRT file against the Keras model that it was made from, before it is written."""

import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from beam_pipeline import stops
from beam_pipeline.config.export import ExportOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.reading import fields
from beam_pipeline.sample.split_names import TEST, VALIDATION
from beam_pipeline.training import backend, held_out, splits
from beam_pipeline.training.data import files
from beam_pipeline.training.data.reader import load
from beam_pipeline.training.devices.base import Batch
from beam_pipeline.training.export.frames import MissingFrameError, StretchedFrames
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models import suitability
from beam_pipeline.training.models.answering import places_in_model
from beam_pipeline.training.models.classifier.metrics import ClassificationMetrics
from beam_pipeline.training.models.classifier.prediction import labels_and_logits, truths_of
from beam_pipeline.training.models.detector import coco
from beam_pipeline.training.models.detector.decode import rows

_log = logging.getLogger(__name__)

_MOST_IMAGES = 1000
# A fall is large if it exceeds this much of the scale from 0 to 1, or this share of the score.
_LARGE_FALL, _LARGE_SHARE = 0.05, 0.25
_MILDER = {"full_int8": ["int8", "float16"], "int8": ["float16"], "float16": ["none"], "none": []}

# It takes a batch of one image, and gives the outputs of the export's signature.
_Runner = Callable[[np.ndarray], dict[str, Any]]


class Comparison(NamedTuple):
    """The same score of the Keras model and of its export."""

    split: str
    image_count: int
    measure: str
    of_keras: float
    of_export: float

    def is_large_fall(self) -> bool:
        """One image that is answered differently is never a large fall, however few there are."""
        fall = self.of_keras - self.of_export
        is_large = fall > min(_LARGE_FALL, _LARGE_SHARE * self.of_keras)
        return is_large and round(fall * self.image_count, 6) > 1

    def __str__(self) -> str:
        return (
            f"{self.measure} on {self.image_count:,} images of {self.split}: "
            f"{self.of_keras:.3f} in Keras, {self.of_export:.3f} in the export"
        )


def compare(
    options: ExportOptions, card: ModelCard, serving: Callable[[Any], Any], exported: bytes
) -> Comparison | None:
    """Returns both scores on `--data`, and stops if the export's is much lower.

    `serving` is the Keras model with the export's outputs. The result is None if the data set
    cannot score the export, and the user has accepted that.
    """
    assert options.data
    stats = files.read_stats(options.data)
    split = _split_to_score(options.model_dir, stats, card)
    if split is None:
        _stop_unscored(options, f"{options.data} has no labelled images for this model.")
        return None
    suitability.check_preparation(options.data, stats, card, options.accept)
    scorer = _Scorer(options.data, stats, split, card)
    is_stretched = options.metadata == "mediapipe" and card.fit != "stretch"
    _log.info("Scoring the export on %s of %s.", split, options.data)
    try:
        of_export, count = scorer.score(_interpreter(exported), is_stretched)
    except MissingFrameError as error:
        _stop_unscored(options, f"MediaPipe sees whole images. {error.message}")
        return None
    in_keras = tf.function(serving, autograph=False)
    of_keras, _ = scorer.score(in_keras, is_stretched=False)
    comparison = Comparison(split, count, scorer.measure, of_keras, of_export)
    if not comparison.is_large_fall() or "lower_score" in options.accept:
        return comparison

    if is_stretched:
        of_stretched, _ = scorer.score(in_keras, is_stretched=True)
        if comparison._replace(of_export=of_stretched).is_large_fall():
            raise stops.stop(
                f"The export is much worse than the model. MediaPipe stretches each frame to "
                f"{card.size}, and the model learnt with --fit {card.fit}.\nScore: {comparison}.",
                stops.Way("For an app that prepares the images itself", {"metadata": None}),
                stops.accepting("lower_score", "To export it all the same"),
                advice="For MediaPipe, train on a set that was converted with --fit stretch.",
            )
    milder = [stops.Way(f"To try {name}", {"quantize": name}) for name in _MILDER[options.quantize]]
    raise stops.stop(
        f"With --quantize {options.quantize}, the export is much worse than the model.\n"
        f"Score: {comparison}.",
        *milder,
        stops.accepting("lower_score", "To export it all the same"),
    )


def _stop_unscored(options: ExportOptions, why: str) -> None:
    if "unscored" not in options.accept:
        raise stops.stop(
            f"The export cannot be scored. {why}",
            stops.accepting("unscored", "To export it without a score"),
            advice="To score it, give --data a labelled set that was converted without a size.",
        )


def _split_to_score(model_dir: str, stats: Stats, card: ModelCard) -> str | None:
    """Held-out images come first. Training images can still show a fall, so they are next."""
    for name in (held_out.fold_held_out(model_dir), VALIDATION, TEST, *stats.splits):
        if name not in stats.splits:
            continue
        totals = splits.totals(stats, name)
        if totals.object_counts if card.kind == "detector" else totals.class_counts:
            return name
    return None


def _interpreter(exported: bytes) -> _Runner:
    # TensorFlow warns that this interpreter is moving to a package of its own.
    with backend.native_logs_muted(), warnings.catch_warnings(action="ignore"):
        runner = tf.lite.Interpreter(model_content=exported).get_signature_runner()
        runner(images=np.zeros(runner.get_input_details()["images"]["shape"], np.uint8))
    return lambda images: runner(images=images)


class _Scorer:
    """Runs a model over the first images of a split, one at a time."""

    def __init__(self, data: str, stats: Stats, split: str, card: ModelCard) -> None:
        self._data, self._stats, self._split, self._card = data, stats, split, card
        self._places = places_in_model(data, stats, split, card)
        self._frames = StretchedFrames(data, stats, split, card)

    @property
    def measure(self) -> str:
        if self._card.kind == "detector":
            return "ap50"
        # With many labels, a model that finds none is still right about most.
        return "macro_f1" if self._card.multi_label else "accuracy"

    def score(self, run: _Runner, is_stretched: bool) -> tuple[float, int]:
        """Returns the score, and the number of images behind it."""
        answered = self._answers(run, is_stretched)
        if self._card.kind == "detector":
            return self._score_boxes(answered)
        metrics = ClassificationMetrics(len(self._card.classes), self._card.multi_label)
        for example, _, outputs in answered:
            truths = truths_of({"label": example["label"][None]}, self._places)
            metrics.add(*labels_and_logits(truths, outputs["scores"][None], self._card))
        scores = metrics.scores()
        return scores[self.measure], scores["count"]

    def _score_boxes(self, answered: Iterator[tuple[Batch, Batch, Batch]]) -> tuple[float, int]:
        numbers = range(len(self._card.classes))
        true: coco.Objects = []
        found: coco.Objects = []
        count = 0
        for example, shown, outputs in answered:
            count += 1
            example["box_labels"] = self._places[example["box_labels"]]
            true += coco.truth(example, numbers)
            # For MediaPipe, the classes are floats.
            outputs["classes"] = outputs["classes"].astype(int)
            found += coco.results(shown, outputs, numbers)
        ap50 = coco.scores(true, found, dict(enumerate(self._card.classes)))["ap50"]
        return ap50 or 0.0, count

    def _answers(self, run: _Runner, is_stretched: bool) -> Iterator[tuple[Batch, Batch, Batch]]:
        """Yields each example as it was read, as the model was shown it, and the outputs."""
        for example in itertools.islice(self._examples(is_stretched), _MOST_IMAGES):
            shown = self._frames.of(example) if is_stretched else example
            outputs = run(shown["image"][None])
            yield example, shown, {name: np.array(value)[0] for name, value in outputs.items()}

    def _examples(self, is_stretched: bool) -> Iterator[Batch]:
        wanted = ["id", *coco.FIELDS]
        wanted += coco.OBJECT_FIELDS if self._card.kind == "detector" else ["label"]
        reading = self._card.reading()
        reading["fields"] = [name for name in wanted if name in fields.available(self._stats)]
        if is_stretched:
            reading["fit"] = "stretch"
        batches = load(self._data, self._split, 16, training=False, pad=False, **reading)
        for batch in batches.as_numpy_iterator():
            for example in rows(batch):
                is_unlabelled = np.any(example.get("label", 0) < 0)
                if not is_unlabelled:
                    yield example
