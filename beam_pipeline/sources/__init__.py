"""Stage 1 of the pipeline, which turns an input into one manifest row for each image.

The work is a chain of tasks that any worker can run. An input passes through these folders in turn:

- `listing` finds the input's files.
- `containers` opens the archives and the record files among them.
- `layout` works out what the input's folders, files and columns mean.
- `formats` reads the annotations.
- `joining` matches the annotations to the image files.
"""
