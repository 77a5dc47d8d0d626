"""The audit's checks that use the `embedding` column: altered copies, and wrong labels."""

import shlex
from typing import NamedTuple

import numpy as np

from beam_pipeline.curation import altered, embeddings, nearest, stored_pairs
from beam_pipeline.curation.embeddings import Embeddings
from beam_pipeline.dataset import attached, published
from beam_pipeline.dataset.attached_list import AttachedColumn
from beam_pipeline.tools.audit import neighbours
from beam_pipeline.tools.audit.checks import AlteredCopies, FlaggedRows
from beam_pipeline.tools.audit.rows import AuditRows
from beam_pipeline.tools.peek import ReadBudget

# A pair with less doubt than the first of these is listed, and one with more than the last is not.
# Between them the stored images decide. For a pair that is not read, the middle one does.
_SURE = 0.5
_LIKELY = 0.8
_POSSIBLE = 1.5
_MOST_PAIRS_TO_READ = 3000
# The labelled images get a search of their own if they are less than this share of all.
_LEAST_VOTING_SHARE = 0.8


class Findings(NamedTuple):
    """What the embeddings show."""

    # Which rows have an embedding that was used.
    is_embedded: np.ndarray
    copies: AlteredCopies | None
    wrong_labels: FlaggedRows | None
    # What could not be checked, each with the way to mend that.
    notes: list[str]


def examine(
    rows: AuditRows, groups: np.ndarray, checks_labels: bool, budget: ReadBudget | None
) -> Findings:
    """Searches the embeddings, if the audited data set has any.

    `groups` has the sets of copies that the hashes have found, and one image stands for each.
    At most half of `budget` is spent on stored images.
    """
    notes: list[str] = []
    is_embedded = np.zeros(len(groups), bool)
    vectors = _load(rows, notes)
    if vectors is None:
        return Findings(is_embedded, copies=None, wrong_labels=None, notes=notes)
    hashes = rows.perceptual_hashes
    searched = altered.one_of_each(groups, vectors.is_known & hashes.is_usable, rows.names["id"])
    if not nearest.can_search(len(searched)):
        notes.append(
            f"The embeddings were not used, because searching {len(searched):,} of them needs an "
            f"extra. Run: {nearest.INSTALL_INDEX}"
        )
        return Findings(is_embedded, copies=None, wrong_labels=None, notes=notes)

    is_embedded = vectors.is_known
    found = nearest.search(vectors, searched)
    wrong_labels = None
    if checks_labels:
        classes = neighbours.Classes.of(rows)
        voters = searched[classes.codes[searched] >= 0]
        if len(voters) >= _LEAST_VOTING_SHARE * len(searched):
            wrong_labels = neighbours.vote(found, classes)
        else:
            wrong_labels = neighbours.vote(nearest.search(vectors, voters), classes)
    # They are the largest thing in memory.
    del vectors
    candidates = altered.find_candidates(found, hashes.colours, _POSSIBLE)
    copies = _choose(rows, groups, candidates, budget)
    return Findings(is_embedded, copies=copies, wrong_labels=wrong_labels, notes=notes)


def _load(rows: AuditRows, notes: list[str]) -> Embeddings | None:
    """Returns the embeddings of all rows that have one, and adds a note on those that have none."""
    folder, stats = rows.data_sets[0]
    column = embeddings.column_of(stats)
    if column is None:
        for other, other_stats in rows.data_sets[1:]:
            other_column = embeddings.column_of(other_stats)
            if other_column:
                notes.append(_incomparable_note(folder, other, other_column))
        return None

    vectors = Embeddings(len(rows.names), column.shape[-1])
    start = 0
    for set_folder, set_stats in rows.data_sets:
        indices = np.arange(start, start + set_stats.counts.written)
        ids = rows.names["id"].slice(start, len(indices))
        start += len(indices)
        set_column = embeddings.column_of(set_stats)
        if set_column is None or not _are_comparable(column, set_column):
            notes.append(_incomparable_note(set_folder, folder, column))
            continue
        vectors.load(set_folder, set_stats, ids, indices)
        missing = np.count_nonzero(~vectors.is_known[indices])
        unusable = missing - (len(indices) - set_column.count)
        if missing > unusable:
            notes.append(
                f"Images of {set_folder} that have no embedding, and were compared only by their "
                f"hashes: {missing - unusable:,}. Run: "
                f"{attached.fill_command(set_folder, set_column)}"
            )
        if unusable:
            notes.append(
                f"Images of {set_folder} whose embedding is all zeros or not finite, and that were "
                f"compared only by their hashes: {unusable:,}."
            )
    return vectors


def _are_comparable(first: AttachedColumn, second: AttachedColumn) -> bool:
    """Returns whether two columns may come from one model. Only a backbone's name says so."""
    if first.source.kind == second.source.kind == "backbone":
        return first.source.name == second.source.name and first.shape == second.shape
    return first.shape == second.shape


def _incomparable_note(folder: str, model_folder: str, column: AttachedColumn) -> str:
    """Returns the note for a folder that lacks embeddings like `column` of `model_folder`."""
    command = attached.fill_command(folder, column)
    if column.source.kind == "table":
        command = shlex.join(["shardwright", "attach", folder, "--table", "FILE"])
    return (
        f"{folder} has no embeddings like those of {model_folder}, so the two were compared only "
        f"by their hashes. Run: {command}"
    )


def _choose(
    rows: AuditRows, groups: np.ndarray, candidates: altered.Candidates, budget: ReadBudget | None
) -> AlteredCopies:
    """Returns the candidates that are to be listed."""
    has_audited = np.isin(groups, groups[rows.is_audited])
    is_of_use = has_audited[candidates.pairs].any(axis=0)
    pairs = candidates.pairs[:, is_of_use]
    doubts = candidates.doubts[is_of_use]

    is_copy = doubts < _LIKELY
    to_read = np.flatnonzero(doubts >= _SURE)[:_MOST_PAIRS_TO_READ]
    stored = _locate(rows, pairs[:, to_read])
    if budget:
        costs = np.cumsum([0, *(first.length + second.length for first, second in stored)])
        stored = stored[: np.searchsorted(costs, budget.left // 2, "right") - 1]
        budget.take(int(costs[len(stored)]))
    with published.one_version(rows.data_sets[0][0]):
        verdicts = [overlay.is_same_scene for overlay in stored_pairs.overlays(stored)]
    is_copy[to_read[: len(stored)]] = verdicts
    # A copy that only its embedding shows ranks below those that the hashes show.
    scores = 0.8 - 0.4 * doubts[is_copy].astype(np.float64)
    return AlteredCopies(pairs[:, is_copy], scores)


def _locate(rows: AuditRows, pairs: np.ndarray) -> list[list[stored_pairs.ImageLocation]]:
    """Returns where the two images of each pair of rows are stored."""
    image_by_row = {}
    wanted = np.unique(pairs)
    is_audited = rows.is_audited[wanted]
    for (folder, stats), is_in_set in zip(rows.data_sets, [is_audited, ~is_audited], strict=False):
        ids = rows.values("id", wanted[is_in_set])
        images = stored_pairs.locate(folder, stats, ids)
        for row, image_id in zip(wanted[is_in_set].tolist(), ids, strict=True):
            if image_id not in images:
                raise published.replaced_error(folder)
            image_by_row[row] = images[image_id]
    return [[image_by_row[row] for row in pair] for pair in pairs.T.tolist()]
