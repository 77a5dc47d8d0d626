"""Stops an update that would lose many images or annotations, unless the user accepts that.

A folder that is half synced, or a disk that is not mounted, looks just like a deliberate removal.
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

# An update stops if it loses more than this many images, and also more than this share of them.
_MAX_LOST_IMAGES = 10
_MAX_LOST_SHARE = 0.1

# The options that decide how each kind of annotation is read. If the user changes one of them,
# losing that kind counts as intended.
_OPTIONS_BY_KIND = {
    "labels": ("input_format", "reader", "path_pattern", "table", "label_column", "label_pattern"),
    "boxes": ("input_format", "reader", "line_format", "box_columns"),
    "captions": ("input_format", "reader", "table", "caption_column"),
}
# Keys of `Diagnostics.suspicious`. The braces take a kind of annotation.
_LEFT_INPUT = "left the input"
_LOST_KIND = "lost its {}"
_KEPT_KIND = "kept its {}"


def count_losses(rows: pa.Table) -> Diagnostics:
    """Returns counts of the base's images that are gone, or that keep or lose annotations."""
    diagnostics = Diagnostics()
    old = manifest.joined_rows(rows, OLD)
    is_pending = manifest.is_pending(rows)

    def count(key: str, ids: tables.Column) -> None:
        if len(ids):
            diagnostics.suspicious[key] += len(ids)
            diagnostics.examples[key] = min(tables.values(ids))

    was_written = is_pending & manifest.is_written(old)
    # An annotation or a link may still name an image whose file is not there.
    is_missing = was_written & tables.is_in(rows["reason"], [MISSING])
    has_left = is_missing | tables.is_in(rows["change"], [changes.REMOVED])
    count(_LEFT_INPUT, compute.coalesce(old["id"], rows["id"]).filter(has_left))

    had_kind = _has_annotations(old)
    has_kind = _has_annotations(rows)
    # Boxes that a flag has dropped are no loss.
    has_kind["boxes"] = tables.mask(rows["had_boxes"])
    for kind in _OPTIONS_BY_KIND:
        is_kept = is_pending & tables.is_known(old["id"]) & has_kind[kind]
        diagnostics.suspicious[_KEPT_KIND.format(kind)] = int(is_kept.sum())
        is_lost = was_written & ~tables.is_known(rows["reason"]) & had_kind[kind] & ~has_kind[kind]
        count(_LOST_KIND.format(kind), old["id"].filter(is_lost))
    return diagnostics


def _has_annotations(rows: pa.Table) -> dict[str, np.ndarray]:
    """Returns, for each kind of annotation, which rows have any."""
    return {
        "labels": manifest.list_lengths(rows["labels"]) > 0,
        "boxes": tables.numbers(rows["objects"]) > 0,
        "captions": tables.numbers(rows["captions"]) > 0,
    }


def check_removals(diagnostics: Diagnostics, base: Stats, options: WriteOptions) -> None:
    """Raises the `removals` stop if the sums of `count_losses` show a large, unaccepted loss."""
    if "removals" in options.accept:
        return
    counts = diagnostics.suspicious
    examples = diagnostics.examples
    removed = counts[_LEFT_INPUT]
    total = base.counts.written
    new_inputs = _new_inputs(base, options)
    source = options.input
    if options.recorded["where"]:
        source += f" where {options.recorded['where']}"
    problems = []
    if _is_many(removed, total) or (new_inputs and removed == total):
        problems.append(
            f"{removed:,} of the {total:,} images in {options.base} are not in {source}, "
            f"such as {examples[_LEFT_INPUT]}. The update would remove them."
        )
    for kind in _kinds_lost(counts, base, options):
        key = _LOST_KIND.format(kind)
        problems.append(
            f"{counts[key]:,} images in {options.base} have {kind}, and have none in "
            f"{options.input}, such as {examples[key]}. The update would remove their {kind}."
        )
    if not problems:
        return
    ways = [stops.accepting("removals", "If the removal is intended")]
    advice = "If files are still being copied, or a disk is not mounted, run it again afterwards."
    if new_inputs and removed:
        meaning = f"To keep the earlier input, and add {' and '.join(new_inputs)} to it"
        ways.insert(0, stops.Way(meaning, {"input": None, "add": new_inputs}))
        advice = "--input replaces the earlier input. --add reads both, so both must be there."
    raise stops.stop("\n".join([*problems, "Nothing was changed."]), *ways, advice=advice)


def _is_many(count: int, total: int) -> bool:
    return count > _MAX_LOST_IMAGES and count > _MAX_LOST_SHARE * total


def _new_inputs(base: Stats, options: WriteOptions) -> list[str]:
    """Returns this run's inputs that the base was not made from.

    An input that only moved together with its project has the same relative path, and is not new.
    """
    old_inputs = _as_list(base.options.get("input"))
    old_relative_paths = {base.relative_paths.get(path) for path in old_inputs} - {None}
    return [
        path
        for path in _as_list(options.recorded["input"])
        if path not in old_inputs and options.relative_paths.get(path) not in old_relative_paths
    ]


def _as_list(inputs: str | list[str] | None) -> list[str]:
    if isinstance(inputs, str):
        return [inputs]
    return list(inputs or ())


def _kinds_lost(counts: Counter[str], base: Stats, options: WriteOptions) -> list[str]:
    """Returns the kinds of annotation that many images lose, though no flag asks for that."""
    old_options = options.defaults | base.options
    included = set(options.include)
    if included & {"masks", "keypoints"}:
        included.add("boxes")
    if options.recorded["target_column"]:
        included -= {"labels", "boxes"}
    kinds = []
    for kind, flags in _OPTIONS_BY_KIND.items():
        is_intended = any(options.recorded[flag] != old_options[flag] for flag in flags)
        lost = counts[_LOST_KIND.format(kind)]
        kept = counts[_KEPT_KIND.format(kind)]
        if kind in included and not is_intended and _is_many(lost, lost + kept):
            kinds.append(kind)
    return kinds
