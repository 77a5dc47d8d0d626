"""Exports a trained model for LiteRT, MediaPipe or TensorFlow Serving."""
