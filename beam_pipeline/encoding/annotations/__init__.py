"""Boxes, masks and keypoints on their way from an annotation's coordinates to a record."""
