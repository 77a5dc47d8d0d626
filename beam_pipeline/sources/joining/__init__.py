"""Joins files and annotations into one row for each image, and checks how much was left out."""
