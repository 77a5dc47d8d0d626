"""Holds the training loop, which every kind of model shares."""
