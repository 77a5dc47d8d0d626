"""Encodes one work unit into one part file."""

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple, Self

import pyarrow as pa

from beam_pipeline.dataset import changes, manifest
from beam_pipeline.dataset.write_stats import WriteStats, rejects_of
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.fetch import with_hashes
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.encoding.parts import AddRecords, Dropped, PartsFolder
from beam_pipeline.encoding.reuse import Reuse, encode_rows, with_changes
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Reject, tables
from beam_pipeline.selection.units import UnitNumbers, WorkUnit, needs_hash


@dataclass(frozen=True)
class EncodeContext:
    """The settings and totals that all units of a run share."""

    spec: EncodeSpec
    parts: PartsFolder
    # Totals over all units that are to be encoded. They decide between threads and processes.
    images: int
    source_bytes: int
    objects: int
    is_remote: bool
    # These two functions come from `curation`, which this stage may not import.
    # Returns which of a unit's encoded rows to drop for their quality.
    unwanted: Callable[[pa.Table], Dropped]
    # Returns the columns that the search for copies needs. It takes a unit's rows after encoding,
    # its rows before, and its first number.
    to_compare: Callable[[pa.Table, pa.Table, int], pa.Table]
    # None unless the run updates a base.
    reuse: Reuse | None = None
    # How many images need no work but copying.
    copied: int = 0

    def reusing(self, reuse: Reuse, copied: int) -> Self:
        """Returns the context for an update of a base.

        Its schema keeps the samples' source ids, because `encode_rows` then assigns them.
        """
        schema = replace(self.spec.schema, keep_source_ids=True)
        spec = replace(self.spec, schema=schema)
        return replace(self, spec=spec, reuse=reuse, copied=copied)


class EncodedUnit(NamedTuple):
    """The result of encoding one work unit."""

    part: Part
    totals: WriteStats
    # The input for the search for copies.
    to_compare: pa.Table
    rejects: list[Reject]
    # Whether the part file existed already, from an earlier run or attempt.
    reused: bool


def encode_unit(
    encoder: Encoder, context: EncodeContext, unit: WorkUnit, numbers: UnitNumbers
) -> EncodedUnit:
    """Writes a unit's part file unless it exists, and returns its summary as an `EncodedUnit`.

    The part, the totals and the rows to compare reflect the quality filters.
    """
    spec = context.spec
    key = unit.summary.key
    split, _ = key
    # All that the part's bytes depend on.
    origin = [spec.digest, unit.summary.digest, numbers.first]
    if context.reuse:
        origin += [astuple(context.reuse), numbers.new_before]
    path = context.parts.path_of(*origin)
    fill = functools.partial(_fill_part, encoder, context, unit, numbers)
    footer, reused = context.parts.ensure(path, len(spec.options.size_names), fill)
    if unit.summary.is_left_out:
        return EncodedUnit(
            part=Part.of(path, key, footer),
            totals=WriteStats(),
            to_compare=context.to_compare(footer.rows, unit.rows, numbers.first),
            rejects=[],
            reused=reused,
        )
    dropped = context.unwanted(footer.rows)
    rows = footer.rows_with_dropped(dropped)
    return EncodedUnit(
        part=Part.of(path, key, footer, dropped),
        totals=WriteStats.of(split, rows),
        to_compare=context.to_compare(rows, unit.rows, numbers.first),
        rejects=rejects_of(rows),
        reused=reused,
    )


def _fill_part(
    encoder: Encoder, context: EncodeContext, unit: WorkUnit, numbers: UnitNumbers, add: AddRecords
) -> pa.Table:
    if unit.summary.is_left_out:
        rows = with_hashes(unit.rows, context.spec.fetching, needs_hash(unit.rows))
        old = manifest.joined_rows(rows, manifest.OLD)
        # With its perceptual hash, an image that is left out still draws new copies to its split.
        hashes = {name: old[name] for name in manifest.HASH_COLUMNS}
        rows = tables.set_where(rows, changes.is_same_file(old, rows), **hashes)
        return with_changes(rows, old)
    return encode_rows(encoder, unit.rows, add, numbers, context.reuse)
