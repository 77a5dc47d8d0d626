"""Writes the files that hold whatever the output format cannot, for `convert` to read back.

`sources.formats.extracted` reads them. Each is written only if it has something to say.
"""

import json
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

from beam_pipeline import storage
from beam_pipeline.sample import Box
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.formats import extracted
from beam_pipeline.storage.csv_file import write_csv
from beam_pipeline.tools.extract.images import ExtractedImage, segmentation_of


class Table:
    """A collector of the rows of `columns.csv`, with ids, folds, groups and the kept columns."""

    def __init__(self, column_names: Sequence[str]) -> None:
        self._rows = [[*extracted.TABLE_COLUMNS, *column_names]]
        self._is_needed = bool(column_names)

    def add(self, path: str, image: ExtractedImage) -> None:
        """Adds the row of the image that is written to `path`."""
        fold = "" if split_named(image.split) else image.split
        source_id = "" if image.source_id is None else str(image.source_id)
        group = image.group or ""
        size = str(len(image.data))
        self._rows.append([path, image.id, fold, group, source_id, size, *image.cells])
        if path != image.id or fold or group:
            self._is_needed = True

    def write(self, folder: str, always: bool) -> None:
        """Writes the table, unless the paths already say all that it would and `always` is off."""
        if self._is_needed or always:
            write_csv(storage.join(folder, extracted.TABLE), self._rows)


class Details:
    """A collector of the lines of `details.jsonl`, which wait in a temporary file."""

    def __init__(self) -> None:
        self._lines = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, path: str, image: ExtractedImage, details: dict[str, Any]) -> None:
        """Adds the line of the image that is written to `path`, if there are any details."""
        if details:
            self._lines.write(_as_line({"file": path, "bytes": len(image.data), **details}))

    @property
    def has_lines(self) -> bool:
        """Returns whether any image has details."""
        return self._lines.tell() > 0

    def write(self, folder: str, header: dict[str, Any]) -> None:
        """Writes the header and the lines, if there is either, and closes the temporary file."""
        with self._lines:
            if not header and not self.has_lines:
                return
            self._lines.seek(0)
            with storage.writer(storage.join(folder, extracted.DETAILS)) as file:
                file.write(_as_line({extracted.DETAILS_KEY: extracted.DETAILS_VERSION, **header}))
                shutil.copyfileobj(self._lines, file)


def exact_object(instance: Box, line: str | None) -> dict[str, Any]:
    """Returns all that is known of an object, with the line of a label file that shows it."""
    details: dict[str, Any] = {"label": instance.label, "box": instance.box}
    optional = {
        "relative": instance.relative,
        "crowd": instance.crowd,
        "difficult": instance.difficult,
        "segmentation": instance.mask and segmentation_of(instance),
        "keypoints": instance.keypoints,
        "line": line,
    }
    if instance.area is not None:
        details["area"] = instance.area
    return details | {key: value for key, value in optional.items() if value}


def _as_line(item: dict[str, Any]) -> bytes:
    return json.dumps(item).encode() + b"\n"
