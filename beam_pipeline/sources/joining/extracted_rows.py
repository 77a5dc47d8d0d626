"""Gives samples back what `extract` wrote beside their files, without undoing any edit since."""

import posixpath
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping

from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Box, Sample
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.sources.rows import ExtractedRow, FileEntry
from beam_pipeline.sources.scan_result import Diagnostics


def match(
    rows: Iterable[ExtractedRow], files: Mapping[str, FileEntry], diagnostics: Diagnostics
) -> dict[str, list[ExtractedRow]]:
    """Returns the rows about each of the files that share a join key, by the file's address.

    A file that was moved to another folder, as when its class is corrected, is recognised by its
    name and its size. A row without a file causes a warning.
    """
    rows_by_uri = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.uri, row.origin)):
        rows_by_uri[row.uri].append(row)
    unnamed = [files[uri].file for uri in sorted(files) if uri not in rows_by_uri]
    for uri in [uri for uri in rows_by_uri if uri not in files]:
        first = rows_by_uri[uri][0]
        wanted = posixpath.basename(uri), first.size
        moved = [file for file in unnamed if (posixpath.basename(file.uri), file.size) == wanted]
        if moved:
            unnamed.remove(moved[0])
            rows_by_uri[moved[0].uri] = rows_by_uri.pop(uri)
        else:
            diagnostics.warnings.add(
                f"{first.origin} names files that are no longer there. If you renamed them, "
                "rename them there too, or their images lose what it holds."
            )
    return rows_by_uri


def restore(sample: Sample, rows: Iterable[ExtractedRow], options: SourceOptions) -> None:
    """Adds the rows to a sample. What the annotations or a --table say takes precedence."""
    for row in rows:
        sample.id = row.id or sample.id
        is_training = sample.split == TRAIN or not (sample.split or options.splits)
        if row.fold and is_training:
            sample.split = row.fold
        if sample.group is None:
            sample.group = row.group
        if sample.source_id is None:
            sample.source_id = row.source_id
        sample.columns = tuple(sorted((dict(row.columns) | dict(sample.columns)).items()))
        sample.labels = sample.labels or row.labels
        sample.captions = sample.captions or row.captions
        if row.objects:
            sample.objects = _restore_objects(sample.objects, row.objects)
        if row.lacks_class_mask and sample.problem and sample.problem[0] == "no_class_mask":
            sample.problem = None


def _restore_objects(
    read: tuple[Box, ...], extracted: Iterable[tuple[Box | None, Box]]
) -> tuple[Box, ...]:
    """Returns the objects that were read, each in its exact form if its shape is unchanged.

    An object that the format could not show at all is added again. New and changed ones come last.
    """
    indexes_by_shape: defaultdict[Box, deque[int]] = defaultdict(deque)
    for index, instance in enumerate(read):
        indexes_by_shape[instance._replace(label="")].append(index)
    unmatched = dict(enumerate(read))
    objects = []
    for shown, exact in extracted:
        if shown is None:
            objects.append(exact)
            continue
        indexes = indexes_by_shape[shown._replace(label="")]
        if indexes:
            objects.append(exact._replace(label=unmatched.pop(indexes.popleft()).label))
    return *objects, *unmatched.values()


def check_ids_differ(samples: Iterable[Sample]) -> None:
    """Raises DataError if a new file has the id that another file gets back."""
    samples = list(samples)
    for image_id, count in Counter(sample.id for sample in samples).items():
        if count > 1:
            first, second, *_ = sorted(sample.uri for sample in samples if sample.id == image_id)
            raise DataError(
                f"{first} and {second} would both have the id {image_id}, because of the table "
                "that `extract` wrote.\nRename the file that you added."
            )
