"""Adds the steps that drop copies, and that keep copies in one split.

    FindLinks     searches buckets of perceptual hashes for near-duplicates
    FinalSplits   decides on one worker which rows are dropped, and which move to another split
    MoveRecords   applies that to each unit's part, without touching the part's file

The steps are added only if the run assigns splits or drops copies.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from apache_beam.pvalue import PCollection

from beam_pipeline.config.views import SelectionOptions
from beam_pipeline.curation import copies, final_splits
from beam_pipeline.curation.final_splits import Decisions
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.encoding.parts import Dropped
from beam_pipeline.pipeline import steps
from beam_pipeline.pipeline.encode import Conversion, rows_to_list
from beam_pipeline.pipeline.steps import Outputs, SideInput
from beam_pipeline.sample import tables
from beam_pipeline.selection.units import UnitKey, UnitNumbers

# The rows go on to the lists in tables of this size.
_ROWS_AT_ONCE = 100_000


class Curated(NamedTuple):
    """The outputs of `curate`."""

    # The `parts` and the `totals`, as `EncodeUnits` yields them in a run without these steps.
    kept: steps.Results
    # The values for `lists.make_list`, which have the final splits.
    to_list: PCollection
    # The one `final_splits.SplitSummary`, or none if nothing was encoded.
    split_summary: PCollection


class _UnitChanges(NamedTuple):
    """What happens to the rows of one unit. The keys are the rows' indices in the unit."""

    dropped: Dropped
    # The new split, and the unit there that the record follows.
    moved: dict[int, UnitKey]


def curate(
    encoded: steps.Results, conversion: SideInput, numbers: SideInput, options: SelectionOptions
) -> Curated:
    """Adds the three steps after `EncodeUnits`. `numbers` has the `UnitNumbers` of each unit."""
    linked = steps.for_each_key(encoded["hashes"], "FindLinks", _find_links, tags=["links"])
    decided = steps.for_each_key(
        encoded["to_curate"],
        "FinalSplits",
        _decide,
        steps.all_values(linked["links"]),
        conversion,
        numbers,
        options,
        tags=["changes", "to_list", "split_summary"],
    )
    kept = steps.for_each_key(
        [encoded["parts"], decided["changes"]],
        "MoveRecords",
        _apply_changes,
        conversion,
        tags=["parts"],
        sums={"totals": WriteStats},
    )
    return Curated(kept, decided["to_list"], decided["split_summary"])


def _find_links(key: tuple[int, int], bucket: Iterable[pa.Table]) -> Outputs:
    """Yields under `links` the pairs that connect one bucket's near-duplicates."""
    yield "links", copies.find_links(key, bucket)


def _decide(
    _: int,
    pieces: Iterable[pa.Table],
    links: Iterable[np.ndarray],
    conversion: Conversion,
    numbers: Mapping[UnitKey, UnitNumbers],
    options: SelectionOptions,
) -> Outputs:
    """Decides the drops and the final splits of all rows.

    It yields the `_UnitChanges` under `changes`, keyed by unit, the rows for the lists under
    `to_list`, and the `SplitSummary` under `split_summary`.
    """
    # Each piece is one unit's rows, so sorting the pieces sorts the rows.
    rows = tables.concat(sorted(pieces, key=lambda piece: piece["number"][0].as_py()))
    wanted = conversion.wanted
    decisions = final_splits.decide(
        rows, links, wanted.options.curation, options, conversion.divides_training, wanted.base
    )
    yield "split_summary", decisions.split_summary
    for key, changes in _changes_by_unit(decisions, numbers, wanted.options.append):
        yield "changes", key, changes
    had_record = tables.mask(rows["written"])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        piece = slice(start, start + _ROWS_AT_ONCE)
        yield from rows_to_list(decisions.rows[piece].filter(had_record[piece]), conversion)


def _changes_by_unit(
    decisions: Decisions, numbers: Mapping[UnitKey, UnitNumbers], appends: bool
) -> Iterator[tuple[UnitKey, _UnitChanges]]:
    """Yields the key and the changes of each unit that has any.

    A moved record lies as far into its new split as it lay into its old one, which keeps the new
    split shuffled. With --append it goes to the end, so that the base's shards stay whole.
    """
    keys = sorted(numbers, key=lambda key: numbers[key].first)
    firsts = np.array([numbers[key].first for key in keys])
    unit_counts: Counter[str] = Counter()
    for split, index in keys:
        unit_counts[split] = max(unit_counts[split], index + 1)

    changed = np.union1d(decisions.moved, np.array(list(decisions.drops), int))
    has_moved = np.isin(changed, decisions.moved)
    row_numbers = decisions.rows["number"].take(changed).to_numpy()
    new_splits = tables.values(decisions.rows["split"].take(changed))
    for unit, members in tables.group_rows(np.searchsorted(firsts, row_numbers, "right") - 1):
        old_split, old_index = keys[unit]
        progress = 1 if appends else (old_index + 0.5) / unit_counts[old_split]
        changes = _UnitChanges(dropped={}, moved={})
        for member in members.tolist():
            row = int(row_numbers[member] - firsts[unit])
            if changed[member] in decisions.drops:
                changes.dropped[row] = decisions.drops[changed[member]]
            if has_moved[member]:
                split = new_splits[member]
                changes.moved[row] = (split, math.floor(progress * unit_counts[split]))
        yield keys[unit], changes


def _apply_changes(_: UnitKey, values: Iterable[Any], conversion: Conversion) -> Outputs:
    """Yields a unit's `parts`, keyed by split, and their `totals`.

    `values` holds the unit's `(part, totals)`, and its `_UnitChanges` if it has any.
    """
    changes = None
    part: Part
    for value in values:
        if isinstance(value, _UnitChanges):
            changes = value
        else:
            part, totals = value
    if not changes:
        yield "parts", part.key[0], part
        yield "totals", totals
        return
    with conversion.transaction.watching_for_conflict():
        pieces = part.divide(changes.dropped, changes.moved)
    for piece, rows in pieces:
        split, _index = piece.key
        yield "parts", split, piece
        yield "totals", WriteStats.of(split, rows)
