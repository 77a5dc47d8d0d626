"""Matches the rows of --table to images, and adds what they say to the images' samples."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable

from beam_pipeline.errors import DataError
from beam_pipeline.sample import Sample
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, folded, key_of


class TableRow(AnnotationRow):
    """A row of a --table. It adds to an image that is written anyway, and never adds an image.

    Its `uri` stays as the table spells it, and must match the end of an image's path, apart from
    `old_root`. Its `folder_split` is the split that the table is named for.
    """

    __slots__ = ()

    @property
    def place(self) -> str:
        """Returns the table and the line, for a message."""
        return f"{self.origin}, line {self.line}"


def shared_ending(name: str, uri: str) -> int:
    """Returns how many parts at the end of two paths agree. Their file names are taken to agree."""
    count = 1
    folders = (reversed(paths.parts(folded(path))[:-1]) for path in (name, uri))
    for folder, other in zip(*folders, strict=False):
        if folder != other:
            break
        count += 1
    return count


def match(
    rows: Iterable[TableRow], splits: dict[str, str | None], written: Collection[str]
) -> dict[str, list[TableRow]]:
    """Returns the rows about each image, and under "" those about none.

    `splits` maps each file with the rows' join key to the split of its folders. Of those files,
    only the `written` ones become records. Raises DataError if a row may mean several of them.
    """
    uris_by_ending = defaultdict(list)
    for uri in sorted(splits):
        parts = paths.parts(uri)
        for start in range(len(parts)):
            uris_by_ending[key_of("/".join(parts[start:]))].append(uri)

    rows_by_uri = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.origin, row.line)):
        ending = "/".join(paths.parts(row.uri)).removeprefix(f"{row.old_root}/")
        candidates = uris_by_ending.get(key_of(ending), [])
        if len(candidates) > 1:
            candidates = _closest(row, candidates, splits, written)
        if len(candidates) > 1 and candidates[0] in written:
            raise DataError(
                f"{row.place}: {row.uri} may be {candidates[0]} or {candidates[1]}.\n"
                "Write the images' folders in the table too."
            )
        rows_by_uri[candidates[0] if candidates else ""].append(row)
    return rows_by_uri


def _closest(
    row: TableRow, uris: list[str], splits: dict[str, str | None], written: Collection[str]
) -> list[str]:
    """Returns those of the files that fit a row best, by their paths and then by their splits."""
    split = row.split or row.folder_split
    scores = {
        uri: (
            shared_ending(row.uri, uri),
            bool(split) and splits[uri] == split,
            uri in written,
            posixpath.basename(uri) == posixpath.basename(row.uri),
        )
        for uri in uris
    }
    best = max(scores.values())
    return [uri for uri in uris if scores[uri] == best]


def add_split(sample: Sample, rows: list[TableRow]) -> None:
    """Gives a sample the split of its rows. Raises DataError if two rows disagree.

    A split in a column replaces the sample's own. A table's name counts only where there is none.
    """
    row_by_split = {row.split: row for row in rows if row.split}
    if not row_by_split and not sample.split:
        row_by_split = {row.folder_split: row for row in rows if row.folder_split}
    if len(row_by_split) > 1:
        (first, first_row), (second, second_row), *_ = row_by_split.items()
        raise DataError(
            f"{first_row.place} puts {sample.id} in {first}, and {second_row.place} puts it in "
            f"{second}.\nCorrect one of them, or choose a column with --split_column."
        )
    sample.split = next(iter(row_by_split), sample.split)


def check_labels_agree(image_id: str, rows: Iterable[AnnotationRow]) -> None:
    """Raises DataError if two files give an image different labels."""
    labels_by_file: defaultdict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.labels and row.origin:
            labels_by_file[row.origin].update(row.labels)
    file_by_labels = {", ".join(sorted(labels)): path for path, labels in labels_by_file.items()}
    if len(file_by_labels) > 1:
        (first, first_file), (second, second_file), *_ = file_by_labels.items()
        raise DataError(
            f"{first_file} labels {image_id} as {first}, and {second_file} labels it as {second}.\n"
            "Correct one of them, or name a column that only one has with --label_column."
        )
