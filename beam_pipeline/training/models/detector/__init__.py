"""keras-hub's RetinaNet: `shardwright train detector`, and `predict` with its result."""

from beam_pipeline.training.models.detector.prediction import predict
from beam_pipeline.training.models.detector.training import train

__all__ = ["predict", "train"]
