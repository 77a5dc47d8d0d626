"""One work unit to one part file."""

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple, Self

import pyarrow as pa

from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.write_stats import WriteStats, rejects_of
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.fetch import with_hashes
from beam_pipeline.encoding.parts import AddRecords, Dropped, Part, PartsFolder
from beam_pipeline.encoding.reuse import Reuse, encode_rows, with_changes
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Reject
from beam_pipeline.selection.units import UnitNumbers, WorkUnit, needs_hash


@dataclass(frozen=True)
class EncodeContext:
    """What all units of a run share."""

    spec: EncodeSpec
    parts: PartsFolder
    images: int
    source_bytes: int
    objects: int
    is_remote: bool
    # The next stage gives these. One says which of a unit's rows are dropped for what they show.
    # The other returns what it needs of the rows to find copies, given the unit's number.
    unwanted: Callable[[pa.Table], Dropped]
    to_compare: Callable[[pa.Table, int], pa.Table]
    reuse: Reuse | None = None
    # How many images need no work but copying.
    copied: int = 0

    def reusing(self, reuse: Reuse, copied: int) -> Self:
        """It gives each sample its source id."""
        spec = replace(self.spec, schema=replace(self.spec.schema, keep_source_ids=True))
        return replace(self, spec=spec, reuse=reuse, copied=copied)


class EncodedUnit(NamedTuple):
    part: Part
    totals: WriteStats
    # This is None for a unit of rows that are left out.
    to_compare: pa.Table | None
    rejects: list[Reject]
    reused: bool


def encode_unit(
    encoder: Encoder, context: EncodeContext, unit: WorkUnit, numbers: UnitNumbers
) -> EncodedUnit:
    spec, key = context.spec, unit.summary.key
    origin = [spec.digest, unit.summary.digest, numbers.first]
    if context.reuse:
        origin += [astuple(context.reuse), numbers.new_before]
    path = context.parts.path_of(*origin)
    fill = functools.partial(_fill, encoder, context, unit, numbers)
    footer, reused = context.parts.ensure(path, len(spec.options.size_names), fill)
    if unit.summary.is_left_out:
        return EncodedUnit(Part.of(path, key, footer), WriteStats(), None, [], reused)
    dropped = context.unwanted(footer.rows)
    rows = footer.rows_without(dropped)
    return EncodedUnit(
        part=Part.of(path, key, footer, dropped),
        totals=WriteStats.of(key[0], rows),
        to_compare=context.to_compare(rows, key[1]),
        rejects=rejects_of(rows),
        reused=reused,
    )


def _fill(
    encoder: Encoder, context: EncodeContext, unit: WorkUnit, numbers: UnitNumbers, add: AddRecords
) -> pa.Table:
    if unit.summary.is_left_out:
        rows = with_hashes(unit.rows, context.spec.fetching, needs_hash(unit.rows))
        return with_changes(rows, manifest.riding_along(rows, manifest.OLD))
    return encode_rows(encoder, unit.rows, add, numbers, context.reuse)
