"""All that a run decides from its rows, before it looks at its output or encodes an image."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import pyarrow as pa

from beam_pipeline.config.views import EncodeOptions, SelectionOptions, WriteOptions
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.encoding.survey import Survey
from beam_pipeline.sample.class_edits import ClassEdits
from beam_pipeline.selection import checks, class_edits
from beam_pipeline.selection.base import Base
from beam_pipeline.selection.exclusion import Exclusion
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.selection.schema import decide_schema
from beam_pipeline.selection.size_sampler import SizeSampler
from beam_pipeline.selection.units import SelectedCounts
from beam_pipeline.sources.joining.warnings import of_reading
from beam_pipeline.sources.scan_result import Diagnostics, ScanResult
from beam_pipeline.writing import questions, settle, validation
from beam_pipeline.writing.identity import WantedDataset
from beam_pipeline.writing.update import Update

_log = logging.getLogger(__name__)


@dataclass
class Measures:
    """What is gathered from the rows once all are selected."""

    sampler: SizeSampler
    counts: SelectedCounts = field(default_factory=SelectedCounts)
    survey: Survey = field(default_factory=Survey)

    @classmethod
    def seeded(cls, seed: int) -> Self:
        return cls(SizeSampler(seed))

    def add(self, rows: pa.Table) -> None:
        for each in (self.sampler, self.counts, self.survey):
            each.add(rows)

    def merge(self, other: Self) -> None:
        self.sampler.merge(other.sampler)
        self.counts.merge(other.counts)
        self.survey.merge(other.survey)


class Decision(NamedTuple):
    wanted: WantedDataset
    update: Update | None
    scan_result: ScanResult
    measures: Measures
    settled: settle.Settled
    classes_as_read: set[str]

    def ask(self) -> None:
        """Raises the first stop that shows before any image is encoded."""
        schema, scan_result = self.wanted.spec.schema, self.scan_result
        settle.ask(self.settled, self.measures.survey, self.classes_as_read, schema, scan_result)
        questions.ask_before_encoding(self.wanted, scan_result)

    def announce(self) -> None:
        """Says what was found, and raises DataError if --strict forbids going on."""
        found = self.wanted.counts.images + self.wanted.counts.dropped.total()
        formats = " and ".join(sorted(self.scan_result.metadata.input_formats)) or "samples"
        classes = len(self.wanted.spec.schema.classes)
        _log.info("Found %s images and %d classes (%s).", f"{found:,}", classes, formats)
        validation.refuse_warnings(of_reading(self.scan_result.diagnostics), self.wanted.options)


def decide(
    views: tuple[SelectionOptions, EncodeOptions, WriteOptions],
    stats: SampleStats,
    scan_result: ScanResult,
    measures: Measures,
    base: Base | None,
    edits: ClassEdits | None,
    exclusion: Exclusion | None,
) -> Decision:
    selection, stored, options = views
    old, counts = base.stats if base else None, measures.counts
    scan_result.add(Diagnostics(dropped=counts.dropped))
    if edits:
        seen = {*stats.classes_as_read, *scan_result.metadata.declared_classes}
        scan_result.add(Diagnostics(warnings=set(class_edits.warnings(seen, edits))))
    schema = decide_schema(stats, scan_result, selection, old, edits)
    checks.check_input(stats, selection)
    checks.check_notices(stats, scan_result, selection)
    settled = settle.settle(options, stored, measures.survey, schema, scan_result, old)
    wanted = WantedDataset(
        options=settled.options,
        spec=EncodeSpec.of(settled.stored, schema, counts.images, options.unpacked),
        counts=counts,
        base=base,
        is_misread=settled.is_misread,
        exclude_digest=exclusion.digest if exclusion else "",
    )
    update = Update.of(base, wanted) if base else None
    counts.copied = update.copied if update else 0
    return Decision(wanted, update, scan_result, measures, settled, stats.classes_as_read)
