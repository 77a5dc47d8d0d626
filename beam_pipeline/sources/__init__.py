"""Stage 1: from an input to a row for each image, as a chain of tasks that any worker can run.

An input passes through these folders in turn:

- `listing` finds its files.
- `containers` opens the archives and the files of records among them.
- `layout` works out what its folders, files and columns mean.
- `formats` reads its annotations.
- `joining` brings files and annotations together.
"""
