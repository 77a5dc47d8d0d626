"""Reads a data set without Beam or TensorFlow.

`records.open_dataset` is the public entry point. `training.load` builds on this package too.
"""
