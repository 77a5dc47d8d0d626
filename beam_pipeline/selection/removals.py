"""Counts what an update would lose: images that have left the input, and their annotations.

A folder that is half synced, or a disk that is not mounted, looks just like a deliberate removal.
So an update that loses much stops, unless the user accepts it.
"""

from collections import Counter

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import stops
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import changes, manifest
from beam_pipeline.dataset.manifest import MISSING, OLD
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import tables
from beam_pipeline.sources.scan_result import Diagnostics

# An update stops if it loses more than this many images, and more than this share of them.
_MOST_IMAGES, _LARGEST_SHARE = 10, 0.1

# For each kind of annotation, these are the options whose change asks for its removal.
_KINDS = {
    "labels": ("input_format", "label_column", "label_pattern"),
    "boxes": ("input_format", "box_columns"),
    "captions": ("input_format", "caption_column"),
}
# Keys of `Diagnostics.suspicious`.
_LEFT, _LOST, _KEPT = "left the input", "lost its {}", "kept its {}"


def count_losses(rows: pa.Table) -> Diagnostics:
    """Counts the base's images that are gone, and those that keep or lose their annotations."""
    found, old, is_pending = (
        Diagnostics(),
        manifest.riding_along(rows, OLD),
        manifest.is_pending(rows),
    )

    def count(key: str, ids: tables.Column) -> None:
        if len(ids):
            found.suspicious[key] += len(ids)
            found.examples[key] = min(tables.values(ids))

    was_written = is_pending & manifest.is_written(old)
    # An annotation or a link may still name an image whose file is not there.
    is_missing = was_written & tables.is_in(rows["reason"], [MISSING])
    has_left = is_missing | tables.is_in(rows["change"], [changes.REMOVED])
    count(_LEFT, compute.coalesce(old["id"], rows["id"]).filter(has_left))
    had, has = _annotated(old), _annotated(rows)
    # Boxes that a flag has dropped are no loss.
    has["boxes"] = tables.mask(rows["had_boxes"])
    for kind in _KINDS:
        is_kept = is_pending & tables.is_known(old["id"]) & has[kind]
        found.suspicious[_KEPT.format(kind)] = int(is_kept.sum())
        is_lost = was_written & ~tables.is_known(rows["reason"]) & had[kind] & ~has[kind]
        count(_LOST.format(kind), old["id"].filter(is_lost))
    return found


def _annotated(rows: pa.Table) -> dict[str, np.ndarray]:
    return {
        "labels": manifest.list_lengths(rows["labels"]) > 0,
        "boxes": tables.numbers(rows["objects"]) > 0,
        "captions": tables.numbers(rows["captions"]) > 0,
    }


def check_removals(diagnostics: Diagnostics, base: Stats, options: WriteOptions) -> None:
    """Stops an update that would lose many of the base's images, or their annotations."""
    if "removals" in options.accept:
        return
    counts, examples = diagnostics.suspicious, diagnostics.examples
    left, total = counts[_LEFT], base.counts.written
    new_inputs = _new_inputs(base, options)
    seen = []
    if _is_many(left, total) or (new_inputs and left == total):
        seen.append(
            f"{left:,} of the {total:,} images in {options.base} are not in {options.input}, "
            f"such as {examples[_LEFT]}. The update would remove them."
        )
    for kind in _kinds_lost(counts, base, options):
        key = _LOST.format(kind)
        seen.append(
            f"{counts[key]:,} images in {options.base} have {kind}, and have none in "
            f"{options.input}, such as {examples[key]}. The update would remove their {kind}."
        )
    if not seen:
        return
    ways = [stops.accepting("removals", "If the removal is intended")]
    advice = "If files are still being copied, or a disk is not mounted, run it again afterwards."
    if new_inputs and left:
        meaning = f"To keep the earlier input, and add {' and '.join(new_inputs)} to it"
        ways.insert(0, stops.Way(meaning, {"input": None, "add": new_inputs}))
        advice = "--input replaces the earlier input. --add reads both, so both must be there."
    raise stops.stop("\n".join([*seen, "Nothing was changed."]), *ways, advice=advice)


def _is_many(count: int, total: int) -> bool:
    return count > _MOST_IMAGES and count > _LARGEST_SHARE * total


def _new_inputs(base: Stats, options: WriteOptions) -> list[str]:
    """Returns the inputs that --input names in place of the base's.

    One that has only moved with its project is not new.
    """
    earlier = _as_list(base.options.get("input"))
    ways = {base.relative_paths.get(path) for path in earlier} - {None}
    return [
        path
        for path in _as_list(options.recorded["input"])
        if path not in earlier and options.relative_paths.get(path) not in ways
    ]


def _as_list(inputs: str | list[str] | None) -> list[str]:
    return [inputs] if isinstance(inputs, str) else list(inputs or ())


def _kinds_lost(counts: Counter[str], base: Stats, options: WriteOptions) -> list[str]:
    """Returns the kinds of annotation that many images lose, though no flag asks for that."""
    earlier = options.defaults | base.options
    included = set(options.include)
    if included & {"masks", "keypoints"}:
        included.add("boxes")
    kinds = []
    for kind, flags in _KINDS.items():
        is_asked_for = any(options.recorded[flag] != earlier[flag] for flag in flags)
        lost, kept = counts[_LOST.format(kind)], counts[_KEPT.format(kind)]
        if kind in included and not is_asked_for and _is_many(lost, lost + kept):
            kinds.append(kind)
    return kinds
