"""Implements `train`, `predict` and `evaluate` for a detector, which is a RetinaNet."""

from beam_pipeline.training.models.detector.evaluation import evaluate
from beam_pipeline.training.models.detector.prediction import predict
from beam_pipeline.training.models.detector.training import train

__all__ = ["evaluate", "predict", "train"]
