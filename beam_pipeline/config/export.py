"""Defines the options of `shardwright export`."""

from typing import Literal, Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import Options, group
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
        "A data set on which to compare the LiteRT file's score with the model's. full_int8 also "
        "calibrates on it.",
        metavar="DIR",
    )
    accept: values.StopNames = _paths(
        None,
        "The names of the stops to overrule. When a run stops to ask, its message gives the name.",
        metavar="NAMES",
    )
    format: Literal["litert", "saved_model"] = _model(
        "litert", "litert is for phones, and saved_model is for TensorFlow Serving."
    )
    quantize: Literal["none", "float16", "int8", "full_int8"] = _model(
        "none",
        "How to shrink a LiteRT file. float16 stores the weights in half the bytes, and int8 in a "
        "quarter. full_int8 also computes in 8-bit integers.",
    )
    metadata: Literal["none", "mediapipe"] = _model(
        "none", "mediapipe makes a file for MediaPipe's ObjectDetector or ImageClassifier."
    )
    max_detections: int = _detector(
        100, "The maximum number of boxes for one image.", ge=1, le=10_000
    )
    min_score: float = _detector(
        MIN_SCORE, "The minimum score of a box that is returned.", metavar="SCORE", ge=0, le=1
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
