"""Applies --exclude. It comes after the splits, so that all other images keep theirs."""

import bisect
import difflib
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from beam_pipeline import stops, storage
from beam_pipeline.config import relative_paths
from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.sample.batches import Batch, Same
from beam_pipeline.selection.base import Base
from beam_pipeline.sources.findings import Diagnostics
from beam_pipeline.sources.formats import id_lists

EXCLUDED = "excluded"
_NEIGHBOURS = 3


class Exclusion(NamedTuple):
    # By their `_key`.
    listed: dict[str, str]
    # Those that stay out because the base left them out.
    earlier: frozenset[str] = frozenset()
    # Whether the base was made with the same file. Its images may have been deleted since.
    is_familiar: bool = False


def _key(image_id: str) -> str:
    return image_id if image_id.isascii() else unicodedata.normalize("NFC", image_id)


def padded_ids(samples: Batch) -> list[str]:
    """Returns the ids that start or end with white space."""
    return [name for name in samples["id"] if name != name.strip()]


def read_exclusion(
    options: SelectionOptions, padded: Iterable[str], base: Base | None = None
) -> Exclusion:
    """Reads the --exclude file. `padded` are all of the input's `padded_ids`.

    An audit cannot list what is left out already, so its file adds to the base's exclusions.
    """
    path = str(options.exclude)
    is_familiar = base is not None and _is_recorded(path, base)
    is_gone = is_familiar and not storage.stat(path)
    ids = [] if is_gone else id_lists.read_ids(path, options.encoding)
    listed = {_key(each): each for each in id_lists.as_meant(ids, set(padded))}
    if not (base and (is_gone or id_lists.has_column(path, "issue", options.encoding))):
        return Exclusion(listed, is_familiar=is_familiar)
    from beam_pipeline.dataset import manifest_files  # Worker processes are spared pyarrow.

    tables = (
        manifest_files.read_manifest(base.folder, base.stats, ["id", "reason"])
        if base.stats.manifest
        else ()
    )
    rows = (row for table in tables for row in zip(*table.to_pydict().values(), strict=True))
    earlier = frozenset(_key(name) for name, reason in rows if reason == EXCLUDED)
    return Exclusion(listed, earlier, is_familiar)


def _is_recorded(path: str, base: Base) -> bool:
    """Returns whether the base names this file, perhaps at the place where its project was."""
    recorded = base.stats.options.get("exclude")
    if recorded == path:
        return True
    recorded_way = base.stats.relative_paths.get(recorded or "")
    return recorded_way in relative_paths.seen_from(base.folder, [path]).values()


def apply(batch: Batch, exclusion: Exclusion) -> tuple[Batch, Batch, Diagnostics]:
    """Those that stay, those that are dropped, and the count."""
    is_out = [key in exclusion.listed or key in exclusion.earlier for key in map(_key, batch["id"])]
    kept, lost = (
        [row for row, out in enumerate(is_out) if out == wanted] for wanted in (False, True)
    )
    dropped = batch.take(lost).with_columns(reason=Same(EXCLUDED))
    return (
        batch.take(kept) if lost else batch,
        dropped,
        Diagnostics(dropped=+Counter({EXCLUDED: len(lost)})),
    )


def check_matches(
    exclusion: Exclusion,
    dropped: Iterable[Batch],
    batches: Iterable[Batch],
    options: SelectionOptions,
) -> Diagnostics:
    """Warns of listed ids that no image has, and stops if that is true of all in a new list.

    `batches` are gone through only if an id matches nothing.
    """
    path = options.exclude
    found = {_key(name) for batch in dropped for name in batch["id"]}
    if not (absent := [name for key, name in exclusion.listed.items() if key not in found]):
        return Diagnostics()
    near = [name for batch in batches for name in _nearest(absent[0], batch["id"])]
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
