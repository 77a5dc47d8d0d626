"""Whether a folder holds the very data set that a conversion would write.

Options are compared by name, and the selected rows with the folder's manifest.
"""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipeline import storage
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import changes, commits, manifest, manifest_files, migration, published
from beam_pipeline.dataset.commits import Commit
from beam_pipeline.dataset.manifest import DROPPED_BEFORE_READING, OLD, REJECTED, STORED
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.fetch import read_mask_digest, with_hashes
from beam_pipeline.encoding.reuse import encode_rows
from beam_pipeline.encoding.spec import EncodeSpec, library_versions
from beam_pipeline.errors import DataError, NotFoundError
from beam_pipeline.sample import hashing, tables
from beam_pipeline.selection import lineage
from beam_pipeline.selection.base import Base
from beam_pipeline.selection.units import SelectedCounts, UnitSummary
from beam_pipeline.writing import commit
from beam_pipeline.writing.overwrite import Difference, readable_stats

MISREAD = "in which an earlier version of Shardwright misread the depth or the bands of images"
_OTHER_IMAGES = "made from other images or annotations"
_IMAGES_TO_ENCODE_AT_ONCE = 200


def other_option(options: WriteOptions, stats: Stats | None, fit: str | None = None) -> str | None:
    """`fit` is the one that the run chose, as `stats.json` has it, if that is known yet."""
    wanted = dict(options.recorded)
    if (fit := wanted.pop("fit") or fit) and wanted["image_size"]:
        wanted["fit"] = fit
    recorded = options.defaults | (stats.options if stats else wanted)
    for flag, value in wanted.items():
        if recorded[flag] != value and flag == "transform_digest":
            return "made with another version of its --transform"
        if recorded[flag] != value:
            return f"made with --{flag} {json.dumps(recorded[flag])}, not {json.dumps(value)}"
    return None


class Candidate(NamedTuple):
    """A data set in the output that only its rows can tell from the wanted one."""

    folder: str
    stats: Stats
    commit: int


@dataclass(frozen=True)
class WantedDataset:
    options: WriteOptions
    spec: EncodeSpec
    counts: SelectedCounts
    base: Base | None = None
    # Whether the data set to compare with was made by a decoder that got these images wrong.
    is_misread: bool = False
    exclude_digest: str = ""

    def fingerprint(self, units: Sequence[UnitSummary]) -> str:
        """Returns a digest by which this version of the code knows a run of the same command."""
        settings = self.options.recorded, self.options.append, self.spec.digest
        return hashing.digest(settings, sorted(unit.digest for unit in units))

    def candidate(self) -> Candidate | None:
        """Returns the output's data set, if its rows must be read to compare it."""
        output, base = self.options.output, self.base
        # An update in place has met those rows already.
        if base and self.options.is_in_place and (base.stats.manifest or self._is_like_base()):
            return None
        last = commits.last(output)
        stats = last and not commit.is_unfinished(output, last) and readable_stats(output)
        if not (last and stats) or self._other_setting(stats) or self._has_other_counts(stats):
            return None
        if not published.files_present(output).keys() >= set(stats.manifest):
            stats.manifest = []
        return Candidate(output, stats, last.number)

    def difference(
        self, units: Sequence[UnitSummary], candidate: Candidate | None, same: int
    ) -> Difference:
        """Returns the test for the output. `same` is the sum of `count_same` for the candidate."""

        def of_folder(last: Commit, stats: Stats | None) -> str | None:
            if stats and (cause := self._other_setting(stats)):
                return cause
            if stats and self.options.is_in_place and self._is_like_base():
                return None
            if (
                stats
                and candidate
                and (candidate.commit, same) == (last.number, self.counts.images)
            ):
                return None
            # This is all that can be said of a folder that is unfinished or damaged.
            if last.fingerprint == self.fingerprint(units):
                return None
            return _OTHER_IMAGES if stats else "made from other images or options"

        return of_folder

    def _is_like_base(self) -> bool:
        assert self.base
        return self.counts.same == self.counts.images and not self._has_other_counts(
            self.base.stats
        )

    def _other_setting(self, stats: Stats) -> str | None:
        options, base = self.options, self.base
        if base and stats.is_appended and not options.append:
            return "made with --append"
        made_from = stats.base and (stats.base.folder, stats.base.commit)
        if base and not options.is_in_place and made_from != (base.folder, base.commit):
            return f"that is no update of {base.folder} as it is now"
        if cause := other_option(options, stats, self.spec.schema.fit):
            return cause
        if self.is_misread:
            return MISREAD
        if options.overwrite and not base and stats.remembered:
            return "that remembers images which have left its input"
        # A new decoder may read what was rejected. --overwrite asks for today's bytes.
        now = library_versions()
        before = migration.library_versions(stats, now)
        for name in sorted(now.keys() - {"shardwright"}):
            may_read_more = name not in before and "unsupported" in stats.rejects
            if may_read_more or (before.get(name) != now[name] and options.overwrite):
                return f"made without {name} {now[name]}"
        return None

    def _has_other_counts(self, stats: Stats) -> bool:
        """Compares what the whole input decides: the counts, and how classes are numbered."""
        dropped = {why: n for why, n in stats.drops.items() if why in DROPPED_BEFORE_READING}
        selected, schema = stats.counts.found - sum(dropped.values()), self.spec.schema
        if (selected, dropped) != (self.counts.images, self.counts.dropped):
            return True
        names = ["keypoint_names", "keypoint_mirrors"]
        is_copy = self.base and not self.options.is_in_place
        if not (is_copy and migration.may_lack_dropped_classes(stats)):
            names += ["classes", "object_ids"]
        return any(list(getattr(schema, name)) != getattr(stats, name) for name in names)


def partition(rows: pa.Table, images: int) -> Iterator[tuple[int, pa.Table]]:
    """Divides selected rows, or a candidate's, among buckets for `count_same`."""
    return tables.by_hash(manifest.without(rows, OLD), rows["id"], lineage.bucket_count(2 * images))


def rows_of(candidate: Candidate, piece: list[str]) -> Iterator[pa.Table]:
    """Yields as many as can be read: damage may be the very reason for the run."""
    columns = [name for name in manifest.SCHEMA.names if name != "records"]
    with contextlib.suppress(DataError, NotFoundError):
        for rows in manifest_files.read_manifest(*candidate[:2], columns, files=piece):
            yield lineage.as_old(rows.filter(manifest.was_selected(rows)))


def count_same(bucket: Iterable[pa.Table], wanted: WantedDataset) -> int:
    """Returns the number of selected rows, if the candidate has all of them, and otherwise 0.

    A `chmod` changes a file's version, as a disguised edit does. So such a file is read.
    """
    rows, old = lineage.new_and_old(bucket)
    old = tables.take(old, changes.by_id(old, rows))
    if not _are_listed_alike(rows, old, wanted).all():
        return 0
    rows, is_known = lineage.with_known_hashes(manifest.with_riding(rows, OLD, old))
    rows = with_hashes(rows, wanted.spec.fetching, ~is_known)
    rows = _with_masks_read(rows, old, wanted.spec)
    # An input that has no checksums was made without a transform, so its hashes say all.
    has_checksums = tables.is_known(manifest.riding_along(rows, STORED)["picture_checksums"])
    is_other = ~lineage.is_as_it_was(rows) | (lineage.has_other_images(rows) & has_checksums)
    # Where the old row says too little of its mask, or of its source, only the record can tell.
    is_doubtful = tables.mask(rows["has_class_mask"]) & ~tables.is_known(old["mask_digest"])
    is_doubtful |= ~tables.is_known(old["source"])
    if (is_other & ~is_doubtful).any() or not _encode_alike(rows.filter(is_other), wanted.spec):
        return 0
    return len(rows)


def _with_masks_read(rows: pa.Table, old: pa.Table, spec: EncodeSpec) -> pa.Table:
    """Gives a row its old `annotations_digest` if only the version of its mask's file differs."""
    digest = "annotations_digest"
    is_touched = tables.mask(rows["has_class_mask"]) & tables.is_known(old["mask_digest"])
    is_touched &= ~tables.are_equal(rows[digest], old[digest])
    read = functools.partial(read_mask_digest, options=spec.fetching)
    now = pa.array(storage.parallel_map(read, to_samples(rows.filter(is_touched))), pa.string())
    is_touched[is_touched] = tables.are_equal(now, old["mask_digest"].filter(is_touched))
    return tables.set_where(rows, is_touched, annotations_digest=old[digest])


def _are_listed_alike(rows: pa.Table, old: pa.Table, wanted: WantedDataset) -> np.ndarray:
    """A derived row has no group, and that of a reject has no split and no labels either."""

    def agree(name: str, old_name: str, if_known: str) -> np.ndarray:
        return tables.are_equal(rows[name], old[old_name]) | ~tables.is_known(old[if_known])

    is_alike = tables.is_known(old["id"]) & agree("group", "group", if_known="source")
    is_alike &= agree("split", "split", if_known="split") & agree(
        "labels", "labels", if_known="split"
    )
    if wanted.spec.schema.keep_source_ids and not wanted.base:
        is_alike &= agree("input_id", "source_id", if_known="source_id")
    return is_alike


def _encode_alike(rows: pa.Table, spec: EncodeSpec) -> bool:
    """Returns whether these rows give the records that their old rows describe."""
    with contextlib.closing(Encoder(spec, cores=1)) as encoder:
        for start in range(0, len(rows), _IMAGES_TO_ENCODE_AT_ONCE):
            some, digest = rows.slice(start, _IMAGES_TO_ENCODE_AT_ONCE), "stored_annotations_digest"
            old, new = tables.section(some, OLD), encode_rows(encoder, some)
            has_same_picture = tables.are_equal(old["picture_checksums"], new["picture_checksums"])
            has_same_record = tables.are_equal(old[digest], new[digest])
            has_same_record &= has_same_picture | tables.is_known(old["sha256"])
            is_alike = manifest.has_status(old, REJECTED) == manifest.has_status(new, REJECTED)
            is_alike &= ~changes.has_other_bytes(old, new)
            if not (is_alike & (has_same_record | ~manifest.is_written(old))).all():
                return False
    return True
