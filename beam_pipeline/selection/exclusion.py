"""Applies --exclude. It runs after the splits, so that all other images keep theirs.

An id in the list leaves out the image that has it. In an update, it also leaves out that image
under any other id, and its copies. A row's `excluded_as` is the id in the list that applies to it.
"""

import bisect
import difflib
import posixpath
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from beam_pipeline import stops, storage
from beam_pipeline.config import relative_paths
from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.dataset import manifest, manifest_files
from beam_pipeline.dataset.manifest import (
    DROPPED,
    DUPLICATE,
    EXCLUDED,
    LEAK,
    NEAR_DUPLICATE,
    OLD,
    REMOVED,
)
from beam_pipeline.sample import hashing, tables
from beam_pipeline.selection.base import Base
from beam_pipeline.sources.formats import id_lists
from beam_pipeline.sources.scan_result import Diagnostics

# To suggest an id in place of an unknown one, fewer ids than this are all compared with it.
_TOO_MANY_TO_COMPARE = 200
# Otherwise the candidates are its neighbours on each side in sorted order, and ids with its stem.
_NEIGHBOURS = 3
_MAX_IDS_WITH_STEM = 100


@dataclass
class Exclusion:
    """The images that a run leaves out. Ids are in Unicode's NFC form, unless stated otherwise."""

    # The ids in the --exclude file, each mapped to its spelling there.
    listed: dict[str, str]
    # The ids to exclude: the listed ones, and any that stay out because the base left them out.
    ids: set[str]
    # Whether the base was made with the same file. If so, the listed images may be gone by now.
    is_file_of_base: bool = False
    # For each image that the base knows under one of `ids`: that id, by the image's hash. If the
    # base has not hashed the image, the key is its source path.
    id_by_file: dict[str, str] = field(default_factory=dict)
    # The ids that have found their image, and so do not apply to another that takes its name.
    resolved_ids: set[str] = field(default_factory=set)

    @property
    def digest(self) -> str:
        """Returns a hash of the listed ids, whatever their order."""
        return hashing.digest(sorted(self.listed))


def _normalise(image_id: str) -> str:
    """Returns the id in Unicode's composed form (NFC)."""
    return image_id if image_id.isascii() else unicodedata.normalize("NFC", image_id)


def _normalise_column(ids: tables.Column) -> list[str]:
    return [_normalise(image_id or "") for image_id in tables.values(ids)]


def read_exclusion(
    options: SelectionOptions, padded_ids: Collection[str], base: Base | None
) -> Exclusion:
    """Returns the ids in the --exclude file, with what the base knows about those images.

    `padded_ids` are the input's ids that have white space around them. The list normally replaces
    the base's exclusions. They stay if the base's own file has been deleted, or if the file comes
    from `audit`, which cannot list what is left out already.
    """
    path = str(options.exclude)
    is_file_of_base = base is not None and _is_recorded(path, base)
    is_deleted = is_file_of_base and not storage.stat(path)
    ids = [] if is_deleted else id_lists.read_ids(path, options.encoding)
    listed = {
        _normalise(image_id): image_id
        for image_id in id_lists.strip_unless_existing(ids, padded_ids)
    }
    exclusion = Exclusion(listed=listed, ids=set(listed), is_file_of_base=is_file_of_base)
    if base:
        adds_to_base = is_deleted or id_lists.has_column(path, "issue", options.encoding)
        is_unchanged = is_deleted or exclusion.digest == base.stats.exclude_digest
        _add_from_base(exclusion, base, adds_to_base, is_unchanged)
    return exclusion


def _add_from_base(
    exclusion: Exclusion, base: Base, adds_to_base: bool, is_unchanged: bool
) -> None:
    """Fills in `id_by_file` and `resolved_ids` from the base's manifest.

    With `adds_to_base`, the ids that the base excluded join `ids`. `is_unchanged` says that the
    base was made with the same list.
    """
    columns = ["id", "status", "excluded_as", "sha256", "source"]
    listed_rows = []
    excluded_rows = []
    for rows in manifest_files.read_manifest(base.folder, base.stats, columns):
        ids = _normalise_column(rows["id"])
        is_listed = np.array([image_id in exclusion.listed for image_id in ids], bool)
        listed_rows += tables.dicts(rows.filter(is_listed & ~manifest.has_status(rows, REMOVED)))
        excluded_rows += tables.dicts(rows.filter(tables.is_known(rows["excluded_as"])))

    excluded_in_base = {_normalise(row["excluded_as"]) for row in excluded_rows}
    if adds_to_base:
        exclusion.ids |= excluded_in_base
    exclusion.resolved_ids = excluded_in_base & exclusion.ids
    if not is_unchanged:
        # An id in a changed list means the image that has that id today.
        exclusion.resolved_ids.difference_update(exclusion.listed)

    rows_with_ids = [(row, _normalise(row["excluded_as"])) for row in excluded_rows]
    for row in listed_rows:
        image_id = _normalise(row["id"])
        if image_id not in exclusion.resolved_ids:
            rows_with_ids.append((row, image_id))
    for row, image_id in rows_with_ids:
        file_key = row["sha256"] or row["source"]
        if file_key and image_id in exclusion.ids:
            exclusion.id_by_file.setdefault(file_key, image_id)


def _is_recorded(path: str, base: Base) -> bool:
    """Returns whether the base was made with this --exclude file, even if its project has moved."""
    recorded_path = base.stats.options.get("exclude")
    if recorded_path == path:
        return True
    recorded_relative_path = base.stats.relative_paths.get(recorded_path or "")
    return (
        recorded_relative_path in relative_paths.relative_to_data_set(base.folder, [path]).values()
    )


def apply(rows: pa.Table, exclusion: Exclusion) -> tuple[pa.Table, set[str]]:
    """Returns the rows with the excluded ones dropped, and the ids that matched an image."""
    old = manifest.joined_rows(rows, OLD)
    is_in_base = tables.is_known(old["id"])
    # An audit lists the extra copies of a file, and the copy that was written must stay.
    may_be_a_copy = ~is_in_base | tables.is_in(old["reason"], (DUPLICATE, NEAR_DUPLICATE, LEAK))
    is_present = ~manifest.has_status(rows, REMOVED)
    ids = _normalise_column(rows["id"])
    old_excluded_as = _normalise_column(old["excluded_as"])
    hashes = tables.values(rows["sha256"])
    sources = tables.values(rows["source"])
    id_by_file = exclusion.id_by_file

    excluded_as: list[str | None] = [None] * len(rows)
    matched_ids = set()
    for index in np.flatnonzero(is_present).tolist():
        image_id = ids[index]
        means_another_image = image_id in exclusion.resolved_ids and is_in_base[index]
        if old_excluded_as[index] in exclusion.ids:
            excluded_as[index] = old_excluded_as[index]
        elif image_id in exclusion.ids and not means_another_image:
            excluded_as[index] = image_id
        elif may_be_a_copy[index]:
            excluded_as[index] = id_by_file.get(hashes[index]) or id_by_file.get(sources[index])
        matched_ids |= exclusion.ids & {excluded_as[index], image_id}

    rows = tables.set_where(rows, is_present, excluded_as=tables.array(excluded_as, pa.string()))
    is_excluded = manifest.is_pending(rows) & tables.is_known(rows["excluded_as"])
    rows = tables.set_where(rows, is_excluded, status=DROPPED, reason=EXCLUDED, detail=None)
    return rows, matched_ids


def check_matches(
    exclusion: Exclusion,
    matched_ids: set[str],
    input_ids: Iterable[pa.Table],
    options: SelectionOptions,
) -> Diagnostics:
    """Returns a warning about listed ids that no image has, if there are any.

    If no id of a new list matches, it raises the `unmatched_ids` stop instead. `input_ids` are read
    only to suggest the nearest id to one that matches nothing.
    """
    unmatched = [spelling for key, spelling in exclusion.listed.items() if key not in matched_ids]
    if not unmatched:
        return Diagnostics()
    example = unmatched[0]
    candidates = []
    for rows in input_ids:
        candidate = _nearest_id(example, tables.values(rows["id"]))
        if candidate is not None:
            candidates.append(candidate)
    nearest = _nearest_id(example, candidates)
    hint = "" if nearest is None else f" The nearest is {nearest}."

    path = options.exclude
    matches_nothing = len(unmatched) == len(exclusion.listed) and not exclusion.is_file_of_base
    if matches_nothing and "unmatched_ids" not in options.accept:
        raise stops.stop(
            f"No id in {path} is an image of {options.input}, so nothing would be left out. The "
            f"first is {example}.{hint}",
            stops.accepting("unmatched_ids", "If those images are not in the input"),
            advice="An id is an image's path within the input, as the manifest has it.",
        )
    warning = f"Ids in {path} that no image has: {len(unmatched):,}, such as {example}.{hint}"
    return Diagnostics(warnings={warning})


def _nearest_id(unknown_id: str, ids: Iterable[str]) -> str | None:
    """Returns the id that looks most like `unknown_id`, or None if there are no ids."""
    sorted_ids = sorted(ids)
    if len(sorted_ids) < _TOO_MANY_TO_COMPARE:
        candidates = set(sorted_ids)
    else:
        index = bisect.bisect(sorted_ids, unknown_id)
        neighbours = sorted_ids[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS]
        stem = posixpath.splitext(posixpath.basename(unknown_id))[0].lower()
        with_stem = [image_id for image_id in sorted_ids if stem in image_id.lower()]
        candidates = {*with_stem[:_MAX_IDS_WITH_STEM], *neighbours}
    closest = difflib.get_close_matches(unknown_id, candidates, n=1, cutoff=0)
    return closest[0] if closest else None
