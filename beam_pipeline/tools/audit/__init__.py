"""Finds the images of a data set that deserve a second look, from its manifest."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_pipeline.dataset import image_metrics
from beam_pipeline.dataset.manifest import DUPLICATE, LEAK, NEAR_DUPLICATE
from beam_pipeline.storage.csv_file import write_csv
from beam_pipeline.tools.audit import checks, neighbours
from beam_pipeline.tools.audit.checks import ODD_BOX, TINY, WRONG_LABEL, Found
from beam_pipeline.tools.audit.rows import AGAINST, AuditRows

# The gravest first.
ISSUES = {
    LEAK: "training copies of held-out images",
    WRONG_LABEL: "likely wrong labels",
    DUPLICATE: "extra copies of a file",
    NEAR_DUPLICATE: "re-saved or resized copies",
    image_metrics.BLANK: "of one colour",
    image_metrics.BLURRY: "with no sharp edge",
    image_metrics.DARK: "with nothing light",
    image_metrics.BRIGHT: "with nothing dark",
    TINY: "far smaller than most",
    image_metrics.ODD_SHAPE: "long and thin",
    ODD_BOX: "with a box that is a speck, a sliver, a repeat or impossible",
}


class Suspect(NamedTuple):
    id: str
    split: str
    issue: str
    score: float
    # The twin's id, or the likelier class.
    other: str


@dataclass
class Audit:
    images: int
    # How many have each issue.
    counts: dict[str, int]
    # Those of the wrong labels that differ from a twin's.
    label_conflicts: int
    # The worst first, within each issue.
    suspects: list[Suspect]

    def write(self, path: str) -> None:
        rows = ((*each[:3], f"{each.score:.3f}", each.other) for each in self.suspects)
        write_csv(path, [Suspect._fields, *rows])


def run_audit(folder: str, against: str | None = None, features: str | None = None) -> Audit:
    return audit_of(AuditRows.read([folder, *filter(None, [against])]), features)


def audit_of(rows: AuditRows, features: str | None) -> Audit:
    found = [*checks.copies(rows), *checks.flaws(rows)]
    conflicts = sum(len(each.rows) for each in found if each.issue == WRONG_LABEL)
    found += [neighbours.wrong_labels(rows, features)] if features else []
    by_issue: dict[str, dict[str, Suspect]] = {issue: {} for issue in ISSUES}
    for suspect in (suspect for each in found for suspect in _suspects(each, rows)):
        by_issue[suspect.issue].setdefault(suspect.id, suspect)
    ranked = (sorted(each.values(), key=lambda s: (-s.score, s.id)) for each in by_issue.values())
    return Audit(
        int(np.count_nonzero(rows.numbers["split_rank"] != AGAINST)),
        {issue: len(each) for issue, each in by_issue.items()},
        conflicts,
        [suspect for each in ranked for suspect in each],
    )


def _suspects(found: Found, rows: AuditRows) -> Iterator[Suspect]:
    others = found.classes or [""] * len(found.rows)
    others = others if found.twins is None else rows.values("id", found.twins)
    columns = rows.values("id", found.rows), rows.values("split", found.rows), found.scores.tolist()
    for name, split, score, other in zip(*columns, others, strict=True):
        yield Suspect(name, split, found.issue, round(score, 3), other)
