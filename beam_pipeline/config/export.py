"""The options of `shardwright export`."""

from typing import Literal, Self

from pydantic import model_validator

from beam_pipeline.config import values
from beam_pipeline.config.base import Options, group
from beam_pipeline.config.detector import MIN_SCORE

_paths = group("Paths")
_model = group("Model")
_detector = group("Detector")


class ExportOptions(Options):
    model_dir: values.Location = _paths(
        ..., "The folder that `shardwright train` wrote.", metavar="DIR"
    )
    output: values.Location = _paths(
        ..., "A .tflite file, or a SavedModel's folder.", metavar="PATH"
    )
    data: values.Location | None = _paths(
        None,
        "A data set on which to score the LiteRT file against the model. It also calibrates "
        "full_int8.",
        metavar="DIR",
    )
    accept: values.StopNames = _paths(
        None, "Go on despite these stops. Each stop's message gives its name.", metavar="NAMES"
    )
    format: Literal["litert", "saved_model"] = _model(
        "litert", "litert is for phones; saved_model, for TensorFlow Serving."
    )
    quantize: Literal["none", "float16", "int8", "full_int8"] = _model(
        "none",
        "Store LiteRT's weights in a half or a quarter of the bytes; full_int8 also computes so.",
    )
    metadata: Literal["none", "mediapipe"] = _model(
        "none", "mediapipe makes a file for MediaPipe's ObjectDetector or ImageClassifier."
    )
    max_detections: int = _detector(100, "The most boxes in one image.", ge=1, le=10_000)
    min_score: float = _detector(
        MIN_SCORE, "The least score of a box.", metavar="SCORE", ge=0, le=1
    )

    @model_validator(mode="after")
    def _flags_agree(self) -> Self:
        for name in ("quantize", "metadata"):
            if getattr(self, name) != "none" and self.format != "litert":
                raise ValueError(f"--{name} is for --format litert. Leave it out.")
        if self.quantize == "full_int8" and not self.data:
            raise ValueError("--quantize full_int8 calibrates on images. Pass --data DIR.")
        if self.data and self.format != "litert":
            raise ValueError("--data is for --format litert. Leave it out.")
        return self
