"""Stages the files of an attached column, so that they hold exactly the values that still apply.

`attach` and `update` both end here. They offer files whose rows may be stale, repeated or renamed.
A file whose rows are all right is kept without being read, and the rest are written again.
"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.dataset import attached, image_keys, layout
from beam_pipeline.dataset.attached import KEY, FileReader
from beam_pipeline.dataset.attached_list import AttachedColumn, ValueFile
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.errors import ChangedError
from beam_pipeline.sample import hashing, tables
from beam_pipeline.writing.transaction import Transaction

_log = logging.getLogger(__name__)

# Files below this size are merged, into files that end once their values pass the second size.
_SMALL_BYTES = 4 * 2**20
_FILE_BYTES = 32 * 2**20


class Offer(NamedTuple):
    """Files of a column that may have values for the data set that is being published."""

    folder: str
    column: AttachedColumn
    # Whether readers may be using the files, so that they must not be merged.
    is_in_use: bool = False
    # If the images came from this folder and have new ids and keys: a table of those, beside the
    # `old_id` of each.
    successors: pa.Table | None = None


class Settled(NamedTuple):
    """A column as it will be published, with its staged files in the same order."""

    column: AttachedColumn
    staged: list[StagedFile]


class _OfferedFile(NamedTuple):
    reader: FileReader
    offer: Offer


class _Piece(NamedTuple):
    """Some values on their way into a file, and the indices of their images."""

    images: np.ndarray
    values: np.ndarray


def stage_values(
    transaction: Transaction, name: str, rows: pa.Table, values: np.ndarray
) -> ValueFile:
    """Writes a work file with a value for each of these rows, which have an id and a key."""
    data = attached.to_parquet(name, rows["id"], rows[KEY], values)
    staged = transaction.stage(layout.ATTACHED, data)
    return ValueFile(
        path=staged.path,
        count=len(rows),
        bytes=staged.size,
        crc32c=staged.crc32c,
        hash_sum=attached.hash_sum(rows["id"], values),
    )


def open_files(name: str, offer: Offer) -> list[FileReader]:
    """Returns a reader for each of a column's files, except those that have been deleted."""
    column = offer.column
    readers = [FileReader(offer.folder, name, column, file) for file in column.files]
    entries = storage.parallel_map(lambda reader: storage.stat(reader.path), readers)
    return list(itertools.compress(readers, entries))


def settle(
    transaction: Transaction,
    name: str,
    wanted: AttachedColumn,
    offers: Sequence[Offer],
    images: pa.Table,
) -> Settled:
    """Returns the `wanted` column with files that hold every offered value that applies.

    `images` has the id and the key of each written image. Where several offers have a value for an
    image, the first one counts.
    """
    files = _open_offers(name, offers)
    if not files:
        return Settled(wanted.model_copy(update={"files": []}), [])
    stored = list(storage.parallel_map(lambda file: file.reader.index(), files))
    offered = [_translated(rows, file.offer) for rows, file in zip(stored, files, strict=True)]
    chosen = _match(images, pa.concat_tables(offered))
    chosen_rows = tables.take(pa.concat_tables(stored), chosen)
    is_exact = tables.are_equal(chosen_rows["id"], images["id"])
    is_exact &= tables.are_equal(chosen_rows[KEY], images[KEY])

    starts = np.cumsum([0, *map(len, stored)])
    file_indexes = np.searchsorted(starts, chosen, "right") - 1
    to_keep = []
    to_copy = []
    # Files are taken in the order of their first images, which keeps neighbours together.
    for index, image_indexes in sorted(tables.group_rows(file_indexes), key=lambda g: g[1].min()):
        if index < 0:
            continue
        reader, offer = files[index]
        is_whole = is_exact[image_indexes].sum() == reader.file.count
        is_small = reader.file.bytes < _SMALL_BYTES and not offer.is_in_use
        if is_whole and reader.column.dtype == wanted.dtype and not is_small:
            to_keep.append(reader)
            # Copies of the file's images may still need its values.
            image_indexes = image_indexes[~is_exact[image_indexes]]
        if len(image_indexes):
            to_copy.append((reader, image_indexes, chosen[image_indexes] - starts[index]))

    def read_piece(work: tuple[FileReader, np.ndarray, np.ndarray]) -> _Piece:
        reader, image_indexes, rows = work
        return _Piece(image_indexes, reader.values()[rows].astype(wanted.numpy_dtype, copy=False))

    results = list(storage.parallel_map(lambda reader: _keep(transaction, reader), to_keep))
    for piece in _merged(map(read_piece, to_copy)):
        results.append(stage_values(transaction, name, images.take(piece.images), piece.values))
    return _named(transaction, name, wanted, results)


def _open_offers(name: str, offers: Sequence[Offer]) -> list[_OfferedFile]:
    files = []
    all_readers = storage.parallel_map(lambda offer: open_files(name, offer), offers)
    for offer, readers in zip(offers, all_readers, strict=True):
        files += [_OfferedFile(reader, offer) for reader in readers]
        if len(readers) < len(offer.column.files):
            _log.warning("Files of the column %r were missing from %s.", name, offer.folder)
    return files


def _translated(rows: pa.Table, offer: Offer) -> pa.Table:
    """Returns the id and the key that each of a file's rows has in the new data set."""
    if offer.successors is None:
        return rows
    indexes = tables.find(rows["id"], offer.successors["old_id"])
    return tables.take(offer.successors.select(["id", KEY]), indexes)


def _match(images: pa.Table, offered: pa.Table) -> np.ndarray:
    """Returns each image's row among the offered ones, or -1.

    An image takes the value that was made for its id and contents. Failing that, it takes one that
    was made for its key under another id.
    """

    def identify(rows: pa.Table) -> tables.Column:
        return tables.as_key(rows["id"], image_keys.contents_of(rows[KEY]))

    by_id = tables.find(identify(images), identify(offered))
    return np.where(by_id >= 0, by_id, tables.find(images[KEY], offered[KEY]))


def _merged(pieces: Iterator[_Piece]) -> Iterator[_Piece]:
    """Yields the same values in pieces of about `_FILE_BYTES`."""
    waiting: list[_Piece] = []
    size = 0
    for piece in pieces:
        waiting.append(piece)
        size += sum(map(len, piece.values)) if piece.values.dtype == object else piece.values.nbytes
        size += 64 * len(piece.images)  # For the ids and the keys.
        if size >= _FILE_BYTES:
            yield _Piece(*map(np.concatenate, zip(*waiting, strict=True)))
            waiting = []
            size = 0
    if waiting:
        yield _Piece(*map(np.concatenate, zip(*waiting, strict=True)))


def _keep(transaction: Transaction, reader: FileReader) -> ValueFile:
    """Returns a file as it lies in the output. One from another folder is linked or copied."""
    file = reader.file
    if storage.real_path(reader.folder) == storage.real_path(transaction.output):
        return file
    entry = storage.stat(reader.path)
    if not entry:
        raise ChangedError.at(reader.path)
    path = transaction.adopt(file.path, reader.path, entry.version)
    if not path:
        path = transaction.stage(layout.ATTACHED, storage.read(reader.path)).path
    return file.model_copy(update={"path": path})


def _named(
    transaction: Transaction, name: str, wanted: AttachedColumn, files: list[ValueFile]
) -> Settled:
    """Gives each work file the name under which it will be published."""
    published = []
    staged = []
    for file in files:
        path = file.path
        if path.startswith(f"{layout.WORK}/"):
            digest = hashing.digest(file.hash_sum, file.crc32c)
            path = layout.value_path(name, transaction.number, digest)
        published.append(file.model_copy(update={"path": path}))
        staged.append(StagedFile(name=path, path=file.path, size=file.bytes, crc32c=file.crc32c))
    return Settled(wanted.model_copy(update={"files": published}), staged)
