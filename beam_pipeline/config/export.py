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
    format: Literal["litert", "saved_model"] = _model(
        "litert", "litert is for phones; saved_model, for TensorFlow Serving."
    )
    quantize: Literal["none", "float16", "int8"] = _model(
        "none", "Store LiteRT's weights in a half or a quarter of the bytes."
    )
    max_detections: int = _detector(100, "The most boxes in one image.", ge=1, le=10_000)
    min_score: float = _detector(
        MIN_SCORE, "The least score of a box.", metavar="SCORE", ge=0, le=1
    )

    @model_validator(mode="after")
    def _only_litert_is_quantized(self) -> Self:
        if self.quantize != "none" and self.format != "litert":
            raise ValueError("--quantize is for --format litert. Leave it out.")
        return self
