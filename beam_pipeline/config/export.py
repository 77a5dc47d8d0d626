"""Defines the options of `shardwright export`."""

from typing import Literal, Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import ACCEPT_HELP, Options, group
from beam_pipeline.config.detector import MIN_SCORE

_paths = group("Paths")
_model = group("Model")
_detector = group("Detector")


class ExportOptions(Options):
    """The options of `shardwright export`."""

    model_dir: values.Location = _paths(
        ..., "The folder that `shardwright train` wrote.", metavar="DIR"
    )
    output: values.Location = _paths(
        ..., "The .tflite file or the SavedModel folder to write.", metavar="PATH"
    )
    data: values.Location | None = _paths(
        None,
        "A labelled data set. The LiteRT file and the model are both scored on it, so that a drop "
        "in the score is noticed. --quantize full_int8 also calibrates on it.",
        metavar="DIR",
    )
    accept: values.StopNames = _paths(None, ACCEPT_HELP, metavar="NAMES")
    format: Literal["litert", "saved_model"] = _model(
        "litert",
        "The kind of export. litert is one .tflite file for phones, and saved_model is a folder "
        "for TensorFlow Serving.",
    )
    quantize: Literal["none", "float16", "int8", "full_int8"] = _model(
        "none",
        "How to shrink a LiteRT file. float16 stores the weights in half the bytes, and int8 in a "
        "quarter. full_int8 also computes in 8-bit integers.",
    )
    metadata: Literal["none", "mediapipe"] = _model(
        "none",
        "Give mediapipe to write a file that MediaPipe's ObjectDetector or ImageClassifier can "
        "load.",
    )
    max_detections: int = _detector(
        100, "The most boxes that a detector returns for one image.", ge=1, le=10_000
    )
    min_score: float = _detector(
        MIN_SCORE,
        "A detector returns no box that scores lower than this.",
        metavar="SCORE",
        ge=0,
        le=1,
    )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        """Raises ValueError if a flag does not suit `--format`, or `full_int8` lacks `--data`."""
        for name in ("quantize", "metadata"):
            if getattr(self, name) != "none" and self.format != "litert":
                raise ValueError(f"--{name} is for --format litert. Leave it out.")
        if self.quantize == "full_int8" and not self.data:
            raise ValueError("--quantize full_int8 calibrates on images. Pass --data DIR.")
        if self.data and self.format != "litert":
            raise ValueError("--data is for --format litert. Leave it out.")
        return self
