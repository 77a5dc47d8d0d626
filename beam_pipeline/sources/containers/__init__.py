"""Reads inputs that hold many images in one file: archives, and files of records."""
