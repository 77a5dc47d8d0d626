"""Finds the images of a data set that deserve a second look, mostly from its manifest."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_pipeline.config.tools import AuditOptions
from beam_pipeline.dataset import image_metrics, published
from beam_pipeline.dataset.manifest import DUPLICATE, LEAK, NEAR_DUPLICATE
from beam_pipeline.sample import tables
from beam_pipeline.storage.csv_file import write_csv
from beam_pipeline.tools import matches
from beam_pipeline.tools.audit import checks, embedded, neighbours
from beam_pipeline.tools.audit.checks import ODD_BOX, TINY, WRONG_LABEL, FlaggedRows
from beam_pipeline.tools.audit.rows import AuditRows
from beam_pipeline.tools.peek import ReadBudget

# A description of the images that have each issue. The most serious issue comes first.
ISSUES = {
    LEAK: "training copies of held-out images",
    WRONG_LABEL: "likely wrong labels",
    DUPLICATE: "extra copies of a file",
    NEAR_DUPLICATE: "copies that were resized, cropped or otherwise altered",
    image_metrics.BLANK: "images of one colour",
    image_metrics.BLURRY: "images with no sharp edge",
    image_metrics.DARK: "very dark images",
    image_metrics.BRIGHT: "very bright images",
    TINY: "images far smaller than most",
    image_metrics.ODD_SHAPE: "long and thin images",
    ODD_BOX: "images with a tiny, thin, repeated or impossible box",
}


class Suspect(NamedTuple):
    """One issue of one image, which is one line of the audit's CSV file.

    Attributes:
        id: The image's id.
        split: The image's split.
        issue: The name of the issue, such as "leak" or "blurry".
        score: How severe or how certain the issue is, from 0 to 1.
        other: The id of the image that this one is a copy of, or the class that its neighbours
            suggest. It is empty for other issues.
    """

    id: str
    split: str
    issue: str
    score: float
    other: str


@dataclass
class Audit:
    """The result of an audit.

    Attributes:
        images: The number of images that were audited.
        counts: The number of images with each issue.
        label_conflicts: How many of the wrong labels were found because a copy of the image has
            other labels.
        suspects: Each issue of each image. The most serious issues come first, and within an
            issue the highest scores.
        embedded: How many of the audited images were also compared by their embeddings.
        notes: What could not be compared by embeddings, and how to mend that.
    """

    images: int
    counts: dict[str, int]
    label_conflicts: int
    suspects: list[Suspect]
    embedded: int
    notes: list[str]

    def write(self, path: str) -> None:
        """Writes the suspects to a CSV file, which `update --exclude` accepts."""
        rows = [
            (suspect.id, suspect.split, suspect.issue, f"{suspect.score:.3f}", suspect.other)
            for suspect in self.suspects
        ]
        write_csv(path, [Suspect._fields, *rows])


def run_audit(options: AuditOptions) -> Audit:
    """Audits a data set, and returns the ranked suspects and their counts. It writes nothing."""
    folder = options.folder
    folders = [folder, options.against] if options.against else [folder]
    with published.one_version(folder):
        ids = None
        if options.where is not None:
            found = matches.find_some(folder, published.read_stats(folder), options.where, ["id"])
            ids = tables.values(found.rows["id"])
        rows = AuditRows.read(folders)
    return audit_rows(rows, options.features, ids)


def audit_rows(
    rows: AuditRows,
    features: str | None,
    ids: list[str] | None = None,
    budget: ReadBudget | None = None,
) -> Audit:
    """Runs every check on rows that are already read, and returns ranked suspects and counts.

    With `ids`, only those images are listed. They are still compared with all others, because a
    leak's original may lie anywhere. `budget` limits the bytes that are read of the shards.
    """
    is_listed = rows.is_audited
    if ids is not None:
        is_listed &= tables.is_in(rows.names["id"], ids)
    groups = checks.group_alike_images(rows)
    findings = embedded.examine(rows, groups, checks_labels=not features, budget=budget)
    results = [*checks.find_copies(rows, groups, findings.copies), *checks.find_flaws(rows)]
    has_conflict = np.zeros(len(groups), bool)
    for flagged in results:
        if flagged.issue == WRONG_LABEL:
            has_conflict[flagged.rows] = True
    if features:
        results.append(neighbours.find_wrong_labels(rows, features))
    elif findings.wrong_labels:
        results.append(findings.wrong_labels)

    # If two checks give an image the same issue, the first check's result is kept.
    by_issue: dict[str, dict[str, Suspect]] = {issue: {} for issue in ISSUES}
    for flagged in results:
        for suspect in itertools.compress(_suspects(flagged, rows), is_listed[flagged.rows]):
            by_issue[suspect.issue].setdefault(suspect.id, suspect)
    ranked: list[Suspect] = []
    for by_id in by_issue.values():
        ranked += sorted(by_id.values(), key=lambda suspect: (-suspect.score, suspect.id))
    return Audit(
        images=int(np.count_nonzero(is_listed)),
        counts={issue: len(by_id) for issue, by_id in by_issue.items()},
        label_conflicts=int(np.count_nonzero(has_conflict & is_listed)),
        suspects=ranked,
        embedded=int(np.count_nonzero(findings.is_embedded & is_listed)),
        notes=findings.notes,
    )


def _suspects(flagged: FlaggedRows, rows: AuditRows) -> Iterator[Suspect]:
    """Yields a `Suspect` for each row that a check flagged.

    Its `other` is the id of the original, or the likelier class, or empty.
    """
    if flagged.originals is not None:
        others = rows.values("id", flagged.originals)
    else:
        others = flagged.likelier_classes or [""] * len(flagged.rows)
    ids = rows.values("id", flagged.rows)
    splits = rows.values("split", flagged.rows)
    scores = flagged.scores.tolist()
    for image_id, split, score, other in zip(ids, splits, scores, others, strict=True):
        yield Suspect(
            id=image_id, split=split, issue=flagged.issue, score=round(score, 3), other=other
        )
