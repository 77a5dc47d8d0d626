"""Brings files and annotations together as one row for each image, and judges what was lost."""
