"""One work unit to one part file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from beam_pipeline.dataset import looks
from beam_pipeline.dataset.changes import ADDED
from beam_pipeline.dataset.commits import UnitDigests
from beam_pipeline.dataset.looks import useful_pixels
from beam_pipeline.dataset.manifest import REJECTED, HashEntry, ManifestRow
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding import carried
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.parts import Dropped, Footer, Part, PartsFolder
from beam_pipeline.encoding.reuse import Reuse
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Reject
from beam_pipeline.sample.batches import Batch
from beam_pipeline.selection.units import UnitNumbers, WorkUnit, unversioned_digest


@dataclass(frozen=True)
class EncodeContext:
    """What all units of a run share."""

    spec: EncodeSpec
    parts: PartsFolder
    images: int
    source_bytes: int
    objects: int
    is_remote: bool
    reuse: Reuse | None = None
    # How many images need no work but copying.
    copied: int = 0
    # Which of a unit's rows are dropped for what they show; and whether to pass on their looks.
    unwanted: Callable[[list[ManifestRow]], Dropped] | None = None
    compares_looks: bool = False

    def reusing(self, reuse: Reuse, copied: int) -> Self:
        """It gives each sample its source id."""
        spec = replace(self.spec, schema=replace(self.spec.schema, keep_source_ids=True))
        return replace(self, spec=spec, reuse=reuse, copied=copied)


class EncodedUnit(NamedTuple):
    part: Part
    totals: WriteStats
    hashes: Batch
    rejects: list[Reject]
    digests: UnitDigests
    reused: bool


def encode_unit(
    encoder: Encoder, context: EncodeContext, unit: WorkUnit, numbers: UnitNumbers
) -> EncodedUnit:
    key, listed, samples = unit.summary.key, unit.summary.digest, unit.samples()
    spec, reuse = context.spec, context.reuse
    origin = [spec.digest, listed, numbers.first]
    if reuse:
        origin.append(reuse.digest(unit, numbers))
        items = reuse.encode(encoder, spec.options, unit, numbers)
    else:
        items = carried.encode(encoder, spec, unit, numbers.first)
    path = context.parts.path_of(*origin)
    footer, reused = context.parts.ensure(path, len(spec.options.size_names), items)
    dropped = context.unwanted(footer.rows()) if context.unwanted else {}
    dropped = _without_sharp_drawings(dropped, footer, encoder, context, unit)
    rows = footer.without(dropped).rows()
    hashes = [
        HashEntry(
            row.sha256 or "",
            row.id,
            row.labels,
            key,
            number,
            row.change == ADDED,
            useful_pixels(row.source_width or 0, row.source_height or 0, row.sharpness),
            *_comparable_looks(row) if context.compares_looks else (),
        )
        for number, row in enumerate(rows)
        if row.is_written
    ]
    return EncodedUnit(
        Part.of(path, key, footer, dropped),
        WriteStats.of(key[0], rows),
        Batch.of(hashes),
        [row.as_reject() for row in rows if row.status == REJECTED],
        UnitDigests(listed, unversioned_digest(samples), footer.contents),
        reused,
    )


def _without_sharp_drawings(
    dropped: Dropped, footer: Footer, encoder: Encoder, context: EncodeContext, unit: WorkUnit
) -> Dropped:
    """Measures an image again before it is dropped on the word of an older manifest."""
    blurry = [number for number, (reason, _) in dropped.items() if reason == looks.BLURRY]
    if not blurry or not context.unwanted:
        return dropped
    rows, samples = footer.rows(), unit.samples()
    doubted = [n for n in blurry if looks.needs_second_look(rows[n].sharpness, rows[n].summands)]
    measured = encoder.encode([samples[number] for number in doubted])
    for number, item in zip(doubted, measured, strict=True):
        if item.row.is_written and not looks.is_blurry(item.row.sharpness):
            del dropped[number]
            row = rows[number]._replace(sharpness=item.row.sharpness)
            for reason in context.unwanted([row]).values():
                dropped[number] = reason
    return dropped


def _comparable_looks(row: ManifestRow) -> tuple[str | None, str | None]:
    """The hash of a blank picture is noise."""
    is_blank = row.lightest is None or looks.is_blank(row.darkest, row.lightest)
    return (None, None) if is_blank else (row.phash, row.colours)
