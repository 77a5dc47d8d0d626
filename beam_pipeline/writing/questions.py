"""The stops that need the whole picture of a run. `plan` makes the same checks."""

from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sources.findings import Findings
from beam_pipeline.writing.identity import WantedDataset
from beam_pipeline.writing.update import Update


def ask_before_encoding(wanted: WantedDataset, findings: Findings, update: Update | None) -> None:
    """Raises the first stop that shows before any image is read."""


def ask_before_publishing(stats: Stats, options: WriteOptions) -> None:
    """Raises the first stop that shows only in the finished data set's counts."""
