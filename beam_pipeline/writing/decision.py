"""Decides from the selected rows which data set a run should write, before any encoding."""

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
from beam_pipeline.sources.joining.warnings import input_warnings
from beam_pipeline.sources.scan_result import Diagnostics, ScanResult
from beam_pipeline.writing import auto_options, questions, validation
from beam_pipeline.writing.identity import WantedDataset
from beam_pipeline.writing.update import Update

_log = logging.getLogger(__name__)


@dataclass
class Measures:
    """The counts and samples that are collected from the rows after selection."""

    # A sample of the images, for estimating the size of the output.
    sampler: SizeSampler
    counts: SelectedCounts = field(default_factory=SelectedCounts)
    # A sample of the images and masks, for `auto_options`.
    survey: Survey = field(default_factory=Survey)

    @classmethod
    def seeded(cls, seed: int) -> Self:
        """Returns empty measures whose size sampler draws with this seed."""
        return cls(SizeSampler(seed))

    def add(self, rows: pa.Table) -> None:
        """Counts a table of selected rows, and offers them to both samples."""
        self.sampler.add(rows)
        self.counts.add(rows)
        self.survey.add(rows)

    def merge(self, other: Self) -> None:
        """Adds the measures that another worker has collected."""
        self.sampler.merge(other.sampler)
        self.counts.merge(other.counts)
        self.survey.merge(other.survey)


class Decision(NamedTuple):
    """The data set that a run should write, and the facts that it was derived from."""

    wanted: WantedDataset
    # None if the run has no base.
    update: Update | None
    scan_result: ScanResult
    measures: Measures
    resolved: auto_options.SurveyedOptions
    # The input's classes before any class edit. This is empty if there are no edits.
    classes_as_read: set[str]

    def ask(self) -> None:
        """Raises the first stop that shows before any image is encoded."""
        auto_options.ask_about_classes_and_masks(
            self.resolved,
            self.measures.survey,
            self.classes_as_read,
            self.wanted.spec.schema,
            self.scan_result,
        )
        questions.ask_before_encoding(self.wanted, self.scan_result)

    def announce(self) -> None:
        """Logs what was found. Raises DataError if reading gave warnings and --strict is set."""
        images = self.wanted.counts.images + self.wanted.counts.dropped.total()
        formats = " and ".join(sorted(self.scan_result.metadata.input_formats)) or "samples"
        classes = len(self.wanted.spec.schema.classes)
        _log.info("Found %s images and %d classes (%s).", f"{images:,}", classes, formats)
        validation.refuse_warnings(
            input_warnings(self.scan_result.diagnostics), self.wanted.options
        )


def make_decision(
    views: tuple[SelectionOptions, EncodeOptions, WriteOptions],
    stats: SampleStats,
    scan_result: ScanResult,
    measures: Measures,
    base: Base | None,
    edits: ClassEdits | None,
    exclusion: Exclusion | None,
) -> Decision:
    """Fixes the schema and the automatic options, and returns the run's decision.

    It adds the dropped rows and the warnings about class edits to `scan_result`, and sets
    `measures.counts.copied`. It raises a ShardwrightError if the input cannot be converted.
    """
    selection_options, encode_options, options = views
    base_stats = base.stats if base else None
    counts = measures.counts
    scan_result.add(Diagnostics(dropped=counts.dropped))
    if edits:
        input_classes = {*stats.classes_as_read, *scan_result.metadata.declared_classes}
        scan_result.add(Diagnostics(warnings=set(class_edits.warnings(input_classes, edits))))

    schema = decide_schema(stats, scan_result, selection_options, base_stats, edits)
    checks.check_input(stats, selection_options)
    checks.stop_if_input_is_doubtful(stats, scan_result, selection_options)
    resolved = auto_options.resolve(
        options, encode_options, measures.survey, schema, scan_result, base_stats
    )
    wanted = WantedDataset(
        options=resolved.options,
        spec=EncodeSpec.of(resolved.encode_options, schema, counts.images, options.unpacked),
        counts=counts,
        base=base,
        is_misread=resolved.is_misread,
        exclude_digest=exclusion.digest if exclusion else "",
    )
    update = Update.of(base, wanted) if base else None
    counts.copied = update.copied if update else 0
    return Decision(
        wanted=wanted,
        update=update,
        scan_result=scan_result,
        measures=measures,
        resolved=resolved,
        classes_as_read=stats.classes_as_read,
    )
