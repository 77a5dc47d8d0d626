"""Finds the cropped, tilted and recoloured copies that the embeddings of an update's base show.

Dropping a distinct image loses data, so the embeddings only propose a pair. It counts if the stored
images, laid over each other, differ in nothing but their overall colour.
"""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.curation import altered, copies, embeddings, near, nearest, stored_pairs
from beam_pipeline.curation.embeddings import Embeddings
from beam_pipeline.dataset import manifest, manifest_files
from beam_pipeline.dataset.manifest import LEAK, NEAR_DUPLICATE
from beam_pipeline.errors import UsageError
from beam_pipeline.sample import tables
from beam_pipeline.selection.base import Base

_log = logging.getLogger(__name__)

# The stored images of a pair are compared if its doubt is under this.
_MOST_DOUBT = 0.9
_NO_PAIRS = np.zeros((2, 0), np.int64)


def find_pairs(base: Base, mode: str, rows: pa.Table, alike: np.ndarray) -> np.ndarray:
    """Returns the pairs of written rows that are altered copies, with the shape (2, pairs).

    Args:
        base: The data set that the run updates. Its files are matched to `rows` by their content.
        mode: The value of --duplicates.
        rows: The rows of the whole run, as `compared.to_compare` gives them.
        alike: The sets of rows that are known to be copies by their hashes.

    Raises:
        UsageError: The base is so large that the search needs an extra, which is not installed.
    """
    if mode not in ("drop_near", "drop_leaks") or not base.stats.manifest:
        return _NO_PAIRS
    has_embeddings = embeddings.column_of(base.stats) is not None
    if not (has_embeddings or base.stats.drops.keys() & {NEAR_DUPLICATE, LEAK}):
        return _NO_PAIRS
    hashes = tables.set_where(rows, ~tables.mask(rows["written"]), sha256=None)["sha256"]
    old = tables.concat(_base_rows(base, ["id", "status", "sha256", "detail"]))
    # The row in this run of each of the base's files, or -1.
    matches = tables.find(old["sha256"], hashes)
    classes = near.class_hashes(rows)

    remembered = matches[_remembered_pairs(old)]
    remembered = remembered[:, (remembered >= 0).all(axis=0)]
    pairs = [remembered]
    if has_embeddings:
        is_present = manifest.is_written(old) & (matches >= 0)
        ids = old["id"].filter(is_present)
        is_held_out = copies.split_ranks(rows["split"]) < copies.TRAINING
        search = _Search(base, ids, matches[is_present], alike)
        candidates = search.candidates()
        first, second = search.rows[candidates]
        is_of_use = ~near.classes_differ(classes[first], classes[second])
        if mode == "drop_leaks":
            has_held_out = np.isin(alike, alike[is_held_out])
            is_of_use &= has_held_out[first] != has_held_out[second]
        pairs.append(search.rows[search.confirmed(candidates[:, is_of_use])])
        is_covered = np.isin(alike, alike[np.append(search.embedded_rows, remembered)])
        _warn_of_missing(base, mode, int((tables.mask(rows["written"]) & ~is_covered).sum()))
    found = np.concatenate(pairs, axis=1)
    return found[:, ~near.classes_differ(*classes[found])]


def _base_rows(base: Base, columns: list[str]) -> Iterator[pa.Table]:
    for rows in manifest_files.read_manifest(base.folder, base.stats, columns):
        yield rows.select(columns)


def _remembered_pairs(old: pa.Table) -> np.ndarray:
    """Returns the indices of the altered copies that the base has dropped, and of their originals.

    A dropped image loses its embedding, so without this it would return in the next update.
    """
    prefix = f"{copies.ALTERED_COPY} "
    was_dropped = manifest.has_status(old, manifest.DROPPED)
    was_dropped &= tables.mask(compute.starts_with(old["detail"], prefix))
    kept_ids = compute.utf8_slice_codeunits(old["detail"].filter(was_dropped), len(prefix))
    written_ids = tables.set_where(old, ~manifest.is_written(old), id=None)["id"]
    pairs = np.stack([np.flatnonzero(was_dropped), tables.find(kept_ids, written_ids)])
    return pairs[:, pairs[1] >= 0]


class _Search:
    """A search among some written images of the base, which have these ids and rows in the run."""

    def __init__(self, base: Base, ids: tables.Column, rows: np.ndarray, alike: np.ndarray) -> None:
        self._base = base
        self._ids = ids
        self._sets = alike[rows]
        self.rows = rows
        self.embedded_rows = rows[:0]

    def candidates(self) -> np.ndarray:
        """Returns the pairs that the embeddings propose, as indices of the ids."""
        base = self._base
        count = len(self.rows)
        colours = np.zeros((count, *near.COLOURS_SHAPE), np.uint8)
        is_usable = np.zeros(count, bool)
        for rows in _base_rows(base, ["id", "status", *near.COLUMNS]):
            rows = rows.filter(manifest.is_written(rows))
            hashes = near.PerceptualHashes.of(rows)
            indices = tables.find(rows["id"], self._ids)
            colours[indices[indices >= 0]] = hashes.colours[indices >= 0]
            is_usable[indices[indices >= 0]] = hashes.is_usable[indices >= 0]

        vectors = Embeddings(count, base.stats.attached[embeddings.COLUMN].shape[-1])
        vectors.load(base.folder, base.stats, self._ids, np.arange(count))
        self.embedded_rows = self.rows[vectors.is_known]
        searched = altered.one_of_each(self._sets, vectors.is_known & is_usable, self._ids)
        if not nearest.can_search(len(searched)):
            raise UsageError(
                f"Searching the {len(searched):,} embeddings of {base.folder} for copies needs the "
                f"search extra.\n{nearest.INSTALL_INDEX}"
            )
        neighbours = nearest.search(vectors, searched)
        del vectors
        return altered.find_candidates(neighbours, colours, _MOST_DOUBT).pairs

    def confirmed(self, pairs: np.ndarray) -> np.ndarray:
        """Returns those of the pairs whose stored images are the same."""
        base = self._base
        first_ids, second_ids = (tables.values(self._ids.take(side)) for side in pairs)
        images = stored_pairs.locate(base.folder, base.stats, first_ids + second_ids)
        stored = [(images[a], images[b]) for a, b in zip(first_ids, second_ids, strict=True)]
        # The update may be one that repairs a lost shard.
        readable = [
            index
            for index, pair in enumerate(stored)
            if all(image.shard in base.versions for image in pair)
        ]
        overlays = stored_pairs.overlays([stored[index] for index in readable])
        is_copy = np.zeros(len(stored), bool)
        is_copy[readable] = [overlay.is_same_image for overlay in overlays]
        return pairs[:, is_copy]


def _warn_of_missing(base: Base, mode: str, count: int) -> None:
    if count:
        _log.warning(
            "Images that have no embedding yet, so that --duplicates %s compared only their "
            "hashes: %s. To drop their cropped, tilted and recoloured copies too, attach the "
            "column %r again, and then repeat the update.",
            mode,
            f"{count:,}",
            embeddings.COLUMN,
        )
