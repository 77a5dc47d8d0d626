"""Holds a module for each kind of model, each with a `train` and a `predict` function."""
