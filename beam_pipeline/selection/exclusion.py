"""Applies --exclude. It comes after the splits, so that all other images keep theirs.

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

_NEIGHBOURS = 3


@dataclass
class Exclusion:
    """What a run leaves out. Each id is spelt as its `_key`."""

    # This has the ids in the file, each with its spelling there.
    listed: dict[str, str]
    # These are the listed ids, and any that stay out because the base left them out.
    wanted: set[str]
    # This says whether the base was made with the same file. Its images may be gone by now.
    is_familiar: bool = False
    # This has the wanted id for the hash of each image that the base knows under one. For an image
    # that the base has not hashed, it has its source.
    by_file: dict[str, str] = field(default_factory=dict)
    # Each of these ids has found its image, and so does not apply to another that takes its name.
    bound: set[str] = field(default_factory=set)

    @property
    def digest(self) -> str:
        return hashing.digest(sorted(self.listed))


def _key(image_id: str) -> str:
    return image_id if image_id.isascii() else unicodedata.normalize("NFC", image_id)


def _keys(ids: tables.Column) -> list[str]:
    return [_key(name or "") for name in tables.values(ids)]


def read_exclusion(
    options: SelectionOptions, padded: Collection[str], base: Base | None
) -> Exclusion:
    """Reads the --exclude file. `padded` are the input's ids with white space around them.

    An audit cannot list what is left out already, so its file adds to the base's exclusions.
    """
    path = str(options.exclude)
    is_familiar = base is not None and _is_recorded(path, base)
    is_gone = is_familiar and not storage.stat(path)
    ids = [] if is_gone else id_lists.read_ids(path, options.encoding)
    listed = {_key(each): each for each in id_lists.as_meant(ids, padded)}
    exclusion = Exclusion(listed, set(listed), is_familiar)
    if base:
        adds_to_base = is_gone or id_lists.has_column(path, "issue", options.encoding)
        _recall(
            exclusion, base, adds_to_base, is_gone or exclusion.digest == base.stats.exclude_digest
        )
    return exclusion


def _recall(exclusion: Exclusion, base: Base, adds_to_base: bool, is_unchanged: bool) -> None:
    """Adds what the base knows of the wanted ids."""
    columns = ["id", "status", "excluded_as", "sha256", "source"]
    named, earlier = [], []
    for rows in manifest_files.read_manifest(base.folder, base.stats, columns):
        is_listed = np.array([key in exclusion.listed for key in _keys(rows["id"])], bool)
        named += tables.dicts(rows.filter(is_listed & ~manifest.has_status(rows, REMOVED)))
        earlier += tables.dicts(rows.filter(tables.is_known(rows["excluded_as"])))
    found = {_key(row["excluded_as"]) for row in earlier}
    if adds_to_base:
        exclusion.wanted |= found
    exclusion.bound = {
        key for key in found & exclusion.wanted if is_unchanged or key not in exclusion.listed
    }
    pairs = [(row, _key(row["excluded_as"])) for row in earlier]
    pairs += [(row, _key(row["id"])) for row in named if _key(row["id"]) not in exclusion.bound]
    for row, key in pairs:
        if key in exclusion.wanted and (row["sha256"] or row["source"]):
            exclusion.by_file.setdefault(row["sha256"] or row["source"], key)


def _is_recorded(path: str, base: Base) -> bool:
    """Returns whether the base names this file, perhaps at the place where its project was."""
    recorded = base.stats.options.get("exclude")
    if recorded == path:
        return True
    recorded_way = base.stats.relative_paths.get(recorded or "")
    return recorded_way in relative_paths.seen_from(base.folder, [path]).values()


def apply(rows: pa.Table, exclusion: Exclusion) -> tuple[pa.Table, set[str]]:
    """Returns the rows with the excluded ones dropped, and the wanted ids that found an image."""
    old, wanted, by_file = manifest.riding_along(rows, OLD), exclusion.wanted, exclusion.by_file
    is_known = tables.is_known(old["id"])
    # An audit lists the extra copies of a file, and the copy that was written must stay.
    may_be_a_copy = ~is_known | tables.is_in(old["reason"], (DUPLICATE, NEAR_DUPLICATE, LEAK))
    ids, earlier = _keys(rows["id"]), _keys(old["excluded_as"])
    hashes, sources = tables.values(rows["sha256"]), tables.values(rows["source"])
    entries: list[str | None] = [None] * len(rows)
    is_present, found = ~manifest.has_status(rows, REMOVED), set()
    for row in np.flatnonzero(is_present).tolist():
        if earlier[row] in wanted:
            entries[row] = earlier[row]
        elif ids[row] in wanted and not (is_known[row] and ids[row] in exclusion.bound):
            entries[row] = ids[row]
        elif may_be_a_copy[row]:
            entries[row] = by_file.get(hashes[row]) or by_file.get(sources[row])
        found |= wanted & {entries[row], ids[row]}
    rows = tables.set_where(rows, is_present, excluded_as=tables.array(entries, pa.string()))
    is_out = manifest.is_pending(rows) & tables.is_known(rows["excluded_as"])
    return tables.set_where(rows, is_out, status=DROPPED, reason=EXCLUDED, detail=None), found


def check_matches(
    exclusion: Exclusion, found: set[str], ids: Iterable[pa.Table], options: SelectionOptions
) -> Diagnostics:
    """Warns of listed ids that no image has, and stops if that is true of all in a new list.

    `ids` are gone through only if an id matches nothing.
    """
    path = options.exclude
    if not (absent := [name for key, name in exclusion.listed.items() if key not in found]):
        return Diagnostics()
    near = [name for rows in ids for name in _nearest(absent[0], tables.values(rows["id"]))]
    hint = "".join(f" The nearest is {each}." for each in _nearest(absent[0], near))
    matches_nothing = len(absent) == len(exclusion.listed) and not exclusion.is_familiar
    if matches_nothing and "unmatched_ids" not in options.accept:
        raise stops.stop(
            f"No id in {path} is an image of {options.input}, so nothing would be left out. The "
            f"first is {absent[0]}.{hint}",
            stops.accepting("unmatched_ids", "If those images are not in the input"),
            advice="An id is an image's path within the input, as the manifest has it.",
        )
    return Diagnostics(
        warnings={f"Ids in {path} that no image has: {len(absent):,}, such as {absent[0]}.{hint}"}
    )


def _nearest(wanted: str, names: Iterable[str]) -> list[str]:
    """One, or none. Of many, only those that sort beside it or hold its stem are compared."""
    ids, stem = sorted(names), posixpath.splitext(posixpath.basename(wanted))[0].lower()
    place, alike = bisect.bisect(ids, wanted), [name for name in ids if stem in name.lower()][:100]
    around = ids if len(ids) < 200 else ids[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
    return difflib.get_close_matches(wanted, {*alike, *around}, 1, 0)
