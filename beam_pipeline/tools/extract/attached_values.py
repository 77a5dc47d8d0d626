"""Writes the extracted images' attached columns, in the form in which a data set stores them.

`convert` carries them into the new data set, as it does those of a base. So each value gets the key
that its image will have there, and an image that is edited in between gets no stale value.
"""

import hashlib
import io
import math

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import attached, image_keys, layout, manifest
from beam_pipeline.dataset.attached_list import AttachedColumn, AttachedList, ValueFile
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import tables
from beam_pipeline.storage import crc
from beam_pipeline.tools.extract.images import ExtractedImage

# A file holds about this many bytes of numbers, and at most this many rows.
_FILE_BYTES = 32 * 2**20
_FILE_ROWS = 100_000


class AttachedValues:
    """A collector of the extracted images, which then writes their attached values.

    With `are_originals`, the images keep their hashes when they are converted back.
    """

    def __init__(self, folder: str, stats: Stats, are_originals: bool) -> None:
        self._folder = folder
        self._stats = stats
        self._are_originals = are_originals
        self._ids: list[str] = []
        # The manifest's values for each image, after it is converted back without resizing.
        self._hashes: dict[str, list[str]] = {"sha256": [], "picture_checksums": []}

    def add(self, image: ExtractedImage) -> ExtractedImage:
        """Notes an image, and returns it."""
        if not self._stats.attached:
            return image
        self._ids.append(image.id)
        if not self._are_originals:
            self._hashes["sha256"].append(hashlib.sha256(image.data).hexdigest())
            checksums = manifest.picture_checksums([layout.ORIGINAL], [image.data])
            self._hashes["picture_checksums"].append(checksums)
        return image

    def write(self, output: str) -> None:
        """Writes the files of each column and then their list, if there are any columns."""
        if not self._stats.attached:
            return
        columns = {
            name: column.model_copy(update={"files": self._write_column(output, name, column)})
            for name, column in self._stats.attached.items()
        }
        listing = AttachedList(columns=columns).to_json()
        storage.write(storage.join(output, layout.ATTACHED_LIST), listing)

    def _write_column(self, output: str, name: str, column: AttachedColumn) -> list[ValueFile]:
        values = attached.Values(self._folder, self._stats, name)
        rows = self._keyed_rows(column)
        positions = values.find(rows["id"])
        # In the order of the positions, each row group is read once.
        order = np.argsort(positions)[np.count_nonzero(positions < 0) :]
        value_bytes = np.dtype(column.numpy_dtype).itemsize * math.prod(column.shape)
        rows_per_file = min(_FILE_ROWS, 1 + _FILE_BYTES // value_bytes)
        files: list[ValueFile] = []
        for start in range(0, len(order), rows_per_file):
            chosen = order[start : start + rows_per_file]
            ids = rows["id"].take(chosen)
            some_values = values.take(positions[chosen])
            data = attached.to_parquet(name, ids, rows[attached.KEY].take(chosen), some_values)
            path = layout.value_path(name, 0, f"{len(files):05d}")
            storage.write(storage.join(output, path), data)
            file = ValueFile(
                path=path,
                count=len(chosen),
                bytes=len(data),
                crc32c=crc.checksum_of(io.BytesIO(data)),
                hash_sum=attached.hash_sum(ids, some_values),
            )
            files.append(file)
        return files

    def _keyed_rows(self, column: AttachedColumn) -> pa.Table:
        """Returns the id of each extracted image, and its key in the new data set."""
        known = {"id": self._ids} if self._are_originals else {"id": self._ids, **self._hashes}
        images = pa.table({name: tables.array(cells, pa.string()) for name, cells in known.items()})

        def as_converted_back(rows: pa.Table) -> pa.Table:
            indexes = tables.find(rows["id"], images["id"])
            found = images.take(indexes[indexes >= 0])
            changes = {name: found[name] for name in found.column_names}
            return tables.with_columns(rows.filter(indexes >= 0), changes)

        pieces = image_keys.read_rows(
            self._folder, self._stats, column.source, edit=as_converted_back
        )
        return pa.concat_tables(pieces)
