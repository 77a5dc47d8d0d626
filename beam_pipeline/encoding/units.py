"""One work unit to one part file."""

from dataclasses import dataclass
from typing import NamedTuple

from beam_pipeline.dataset.commits import UnitDigests
from beam_pipeline.dataset.manifest import HashEntry
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.parts import Part, PartsFolder
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Reject
from beam_pipeline.sample.batches import Batch
from beam_pipeline.selection.units import WorkUnit, unversioned_digest


@dataclass(frozen=True)
class EncodeContext:
    """What all units of a run share."""

    spec: EncodeSpec
    parts: PartsFolder
    images: int
    source_bytes: int
    objects: int
    is_remote: bool


class EncodedUnit(NamedTuple):
    part: Part
    totals: WriteStats
    hashes: Batch
    rejects: list[Reject]
    digests: UnitDigests
    reused: bool


def encode_unit(
    encoder: Encoder, context: EncodeContext, unit: WorkUnit, first_number: int
) -> EncodedUnit:
    key, listed, samples = unit.summary.key, unit.summary.digest, unit.samples()
    path = context.parts.path_of(context.spec.digest, listed, first_number)
    sizes = len(context.spec.options.size_names)
    footer, reused = context.parts.ensure(path, sizes, encoder.encode(samples, first_number))
    rows = footer.rows()
    hashes = [
        HashEntry(row.sha256 or "", row.id, row.labels, key, number)
        for number, row in enumerate(rows)
        if row.is_written
    ]
    return EncodedUnit(
        Part.of(path, key, footer),
        WriteStats.of(key[0], rows),
        Batch.of(hashes),
        [row.as_reject() for row in rows if not row.is_written],
        UnitDigests(listed, unversioned_digest(samples), footer.contents),
        reused,
    )
