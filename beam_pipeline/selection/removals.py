"""Counts what an update would lose: images that have left the input, and their annotations.

A folder that is half synced, or a disk that is not mounted, looks just like a deliberate removal.
So an update that loses much stops, unless the user accepts it.
"""

import itertools
from collections import Counter
from collections.abc import Iterable

from beam_pipeline import stops
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample.batches import Batch
from beam_pipeline.selection.base import BaseRow
from beam_pipeline.sources.findings import Diagnostics

# An update stops if it loses more than this many images, and more than this share of them.
_MOST_IMAGES, _LARGEST_SHARE = 10, 0.1

# For each kind of annotation: its field in a sample and in a manifest row, and the options whose
# change asks for its removal.
_KINDS = {
    "labels": ("labels", ("input_format", "label_column", "label_pattern")),
    "boxes": ("objects", ("input_format", "box_columns")),
    "captions": ("captions", ("input_format", "caption_column")),
}
# A column that says whether a sample had boxes before any class was dropped.
_HAD_BOXES = "had_boxes"
# Keys of `Diagnostics.suspicious`.
_LEFT, _LOST, _KEPT = "left the input", "lost its {}", "kept its {}"


def before_class_edits(samples: Batch) -> Batch:
    """Marks the samples that have boxes, since those that a flag drops are no loss."""
    return samples.with_columns(**{_HAD_BOXES: list(map(bool, samples["objects"]))})


def count_left(packed_rows: Iterable[bytes]) -> Diagnostics:
    """Counts the written images among rows of the base that no file matches any more."""
    found = Diagnostics()
    for packed in packed_rows:
        row = BaseRow.unpack(packed).row
        if row.is_written:
            found.count(found.suspicious, _LEFT, row.id)
    return found


def count_lost_annotations(samples: Batch) -> Diagnostics:
    """Counts, for each kind of annotation, the base's images that keep it and that lose it."""
    found = Diagnostics()
    has_now = {kind: samples[field] for kind, (field, _) in _KINDS.items()}
    if _HAD_BOXES in samples:
        has_now["boxes"] = samples[_HAD_BOXES]
    own, is_same, problems = samples["own"], samples["is_same"], samples["problem"]
    known = [number for number, packed in enumerate(own) if packed]
    for kind, values in has_now.items():
        found.suspicious[_KEPT.format(kind)] = sum(map(bool, itertools.compress(values, own)))
    for number in known:
        if is_same[number]:
            continue
        row = BaseRow.unpack(own[number]).row
        if not row.is_written:
            continue
        if problems[number]:
            # An annotation or a link still names the image, but its file is not there.
            if problems[number][0] == "missing":
                found.count(found.suspicious, _LEFT, row.id)
            continue
        for kind, (field, _) in _KINDS.items():
            if getattr(row, field) and not has_now[kind][number]:
                found.count(found.suspicious, _LOST.format(kind), row.id)
    return found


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
    for kind, (_, flags) in _KINDS.items():
        is_asked_for = any(options.recorded[flag] != earlier[flag] for flag in flags)
        lost, kept = counts[_LOST.format(kind)], counts[_KEPT.format(kind)]
        if kind in included and not is_asked_for and _is_many(lost, lost + kept):
            kinds.append(kind)
    return kinds
