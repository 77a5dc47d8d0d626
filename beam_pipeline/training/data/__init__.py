"""Reads data sets and loose image files for the trainer, and implements `load`."""
