"""A module for each kind of model, with a `train` and a `predict`."""
