"""Implements `train`, `predict` and `evaluate` for a classifier."""

from beam_pipeline.training.models.classifier.prediction import evaluate, predict
from beam_pipeline.training.models.classifier.training import train

__all__ = ["evaluate", "predict", "train"]
