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
from beam_pipeline.training.data.reader import open_reader
from beam_pipeline.training.devices.base import Batch
from beam_pipeline.training.export.frames import MissingFrameError, StretchedFrames
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models import suitability
from beam_pipeline.training.models.classifier import regression
from beam_pipeline.training.models.classifier.metrics import ClassificationMetrics
from beam_pipeline.training.models.classifier.prediction import labels_and_logits, truths_of
from beam_pipeline.training.models.detector import coco
from beam_pipeline.training.models.detector.decode import unbatch
from beam_pipeline.training.models.inference import model_class_indices

_log = logging.getLogger(__name__)

_MAX_IMAGES = 1000
# A drop in a score, which is at most 1, is large if it exceeds either of these: an absolute
# amount, or a share of the Keras model's score.
_LARGE_DROP = 0.05
_LARGE_SHARE = 0.25
# What to suggest in place of each --quantize, if the export scores much lower.
_MILDER_QUANTIZATIONS = {
    "full_int8": ["int8", "float16"],
    "int8": ["float16"],
    "float16": ["none"],
    "none": [],
}

# A function from a batch of one image to the outputs of the export's signature.
_Runner = Callable[[np.ndarray], dict[str, Any]]


class Comparison(NamedTuple):
    """The scores of the Keras model and of its export, by one measure on the same images."""

    split: str
    image_count: int
    measure: str
    keras_score: float
    export_score: float

    def is_large_drop(self) -> bool:
        """Returns whether the export scores much lower than the Keras model.

        A drop that one image can explain is never large, however few images there are.
        """
        drop = self.keras_score - self.export_score
        is_large = drop > min(_LARGE_DROP, _LARGE_SHARE * abs(self.keras_score))
        return is_large and round(drop * self.image_count, 6) > 1

    def __str__(self) -> str:
        return (
            f"{self.measure} on {self.image_count:,} images of {self.split}: "
            f"{self.keras_score:.3f} in Keras, {self.export_score:.3f} in the export"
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
    split = _split_to_score(options.model_dir, options.data, stats, card)
    if split is None:
        _stop_unscored(options, f"{options.data} has no labelled images for this model.")
        return None
    suitability.check_preparation(options.data, stats, card, options.accept)
    if card.target:
        suitability.check_target(options.data, stats, card, options.accept)
    scorer = _Scorer(options.data, stats, split, card)
    is_stretched = options.metadata == "mediapipe" and not card.sees_whole_frames
    _log.info("Scoring the export on %s of %s.", split, options.data)
    try:
        export_score, count = scorer.score(_interpreter(exported), is_stretched)
    except MissingFrameError as error:
        _stop_unscored(options, f"MediaPipe sees whole images. {error.message}")
        return None
    run_keras = tf.function(serving, autograph=False)
    keras_score, _ = scorer.score(run_keras, is_stretched=False)
    comparison = Comparison(
        split=split,
        image_count=count,
        measure=scorer.measure,
        keras_score=keras_score,
        export_score=export_score,
    )
    if not comparison.is_large_drop() or "lower_score" in options.accept:
        return comparison

    if is_stretched:
        stretched_score, _ = scorer.score(run_keras, is_stretched=True)
        if comparison._replace(export_score=stretched_score).is_large_drop():
            raise stops.stop(
                f"The export is much worse than the model. MediaPipe stretches each frame to "
                f"{card.size}, and the model learnt with {card.framing_flags}.\n"
                f"Score: {comparison}.",
                stops.Way("For an app that prepares the images itself", {"metadata": None}),
                stops.accepting("lower_score", "To export it all the same"),
                advice="For MediaPipe, train without --crop_fraction, on a set that was converted "
                "with --fit stretch.",
            )
    milder = _MILDER_QUANTIZATIONS[options.quantize]
    ways = [stops.Way(f"To try {name}", {"quantize": name}) for name in milder]
    raise stops.stop(
        f"With --quantize {options.quantize}, the export is much worse than the model.\n"
        f"Score: {comparison}.",
        *ways,
        stops.accepting("lower_score", "To export it all the same"),
    )


def _stop_unscored(options: ExportOptions, reason: str) -> None:
    """Stops to ask, unless the user has accepted an export without a score."""
    if "unscored" not in options.accept:
        raise stops.stop(
            f"The export cannot be scored. {reason}",
            stops.accepting("unscored", "To export it without a score"),
            advice="To score it, give --data a labelled set that was converted without a size.",
        )


def _split_to_score(model_dir: str, data: str, stats: Stats, card: ModelCard) -> str | None:
    """Returns the first split that has labels for this kind of model, or None.

    Held-out splits come first. Training images can still show a drop, so they come next.
    """
    for name in (held_out.fold_held_out(model_dir), VALIDATION, TEST, *stats.splits):
        if name not in stats.splits:
            continue
        if card.target:
            is_usable = bool(stats.target_column) and _has_targets(data, name)
        elif card.kind == "detector":
            is_usable = stats.splits[name].objects > 0
        else:
            is_usable = any(stats.splits[name].class_counts.values())
        if is_usable:
            return name
    return None


def _has_targets(data: str, split: str) -> bool:
    view = splits.open_view(data, [split], where=None)
    return view.unlabelled() < view.count


def _interpreter(exported: bytes) -> _Runner:
    """Returns a function that runs a LiteRT model on images, after one call to warm it up."""
    # TensorFlow warns that this interpreter is moving to a package of its own.
    with backend.native_logs_muted(), warnings.catch_warnings(action="ignore"):
        runner = tf.lite.Interpreter(model_content=exported).get_signature_runner()
        runner(images=np.zeros(runner.get_input_details()["images"]["shape"], np.uint8))
    return lambda images: runner(images=images)


class _Scorer:
    """A scorer that runs a model over the first images of a split, one image at a time."""

    def __init__(self, data: str, stats: Stats, split: str, card: ModelCard) -> None:
        self._data = data
        self._stats = stats
        self._split = split
        self._card = card
        name = f"{split} of {data}"
        self._class_indices = model_class_indices(name, stats, stats.splits[split], card)
        self._frames = StretchedFrames(data, stats, split, card)

    @property
    def measure(self) -> str:
        """Returns the name of the score that suits this kind of model."""
        if self._card.kind == "detector":
            return "ap50"
        if self._card.target:
            return "r2"
        # Accuracy says little with many labels: a model that finds none is right about most.
        return "macro_f1" if self._card.multi_label else "accuracy"

    def score(self, run: _Runner, is_stretched: bool) -> tuple[float, int]:
        """Returns the score, and the number of images behind it."""
        predictions = self._predictions(run, is_stretched)
        if self._card.kind == "detector":
            return self._score_boxes(predictions)
        if self._card.target:
            pairs = [
                [float(row["target"]), outputs["target"].item()] for row, _, outputs in predictions
            ]
            return regression.scores(pairs, self._card.target)["r2"] or 0.0, len(pairs)
        metrics = ClassificationMetrics(len(self._card.classes), self._card.multi_label)
        for example, _, outputs in predictions:
            truths = truths_of({"label": example["label"][None]}, self._class_indices)
            metrics.add(*labels_and_logits(truths, outputs["scores"][None], self._card))
        scores = metrics.scores()
        return scores[self.measure], scores["count"]

    def _score_boxes(self, predictions: Iterator[tuple[Batch, Batch, Batch]]) -> tuple[float, int]:
        """Returns a detector's AP50, which is 0 if it is undefined, and the number of images."""
        category_ids = range(len(self._card.classes))
        true_objects: coco.Objects = []
        detections: coco.Objects = []
        count = 0
        for example, shown, outputs in predictions:
            count += 1
            example["box_labels"] = self._class_indices[example["box_labels"]]
            true_objects += coco.truth(example, category_ids)
            # For MediaPipe, the classes are floats.
            outputs["classes"] = outputs["classes"].astype(int)
            detections += coco.results(shown, outputs, category_ids)
        ap50 = coco.scores(true_objects, detections, dict(enumerate(self._card.classes)))["ap50"]
        return ap50 or 0.0, count

    def _predictions(
        self, run: _Runner, is_stretched: bool
    ) -> Iterator[tuple[Batch, Batch, Batch]]:
        """Yields each example as it was read, as the model was shown it, and the outputs."""
        for example in itertools.islice(self._examples(is_stretched), _MAX_IMAGES):
            shown = self._frames.stretch(example) if is_stretched else example
            outputs = run(shown["image"][None])
            yield example, shown, {name: np.array(value)[0] for name, value in outputs.items()}

    def _examples(self, is_stretched: bool) -> Iterator[Batch]:
        """Yields the split's examples in order, except those whose label or target is missing."""
        wanted = ["id", *coco.FIELDS]
        if self._card.kind == "detector":
            wanted += coco.OBJECT_FIELDS
        else:
            wanted.append("target" if self._card.target else "label")
        arguments = self._card.reader_arguments()
        arguments["fields"] = [name for name in wanted if name in fields.available(self._stats)]
        if is_stretched:
            arguments |= {"fit": "stretch", "crop_fraction": 1.0}
        batches = open_reader(self._data, self._split, 16, pad=False, workers=0, **arguments)
        for batch in batches:
            for example in unbatch(batch):
                is_unlabelled = np.any(example.get("label", 0) < 0)
                if not is_unlabelled and not np.isnan(example.get("target", 0)):
                    yield example
