"""Decodes, resizes and encodes the pixels of one image."""
