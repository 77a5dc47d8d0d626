"""Finds out whether a folder already holds the very data set that a conversion would write.

The options and the counts are compared with the folder's `stats.json`. If they agree, the folder is
a *candidate*, and the selected rows are compared with its manifest.
"""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline import storage
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.curation import embeddings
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
from beam_pipeline.selection.uneven import SIMILAR_IMAGES
from beam_pipeline.selection.units import SelectedCounts, UnitSummary
from beam_pipeline.writing import commit
from beam_pipeline.writing.overwrite import Difference, readable_stats

# Like every description of a difference, this completes "The folder holds a data set ...".
MISREAD = "in which an earlier version of Shardwright misread the depth or the bands of images"
_IMAGES_TO_ENCODE_AT_ONCE = 200
# A column of the candidate's rows, which holds `migration.has_other_group_rule`.
_HAS_OTHER_GROUP_RULE = "has_other_group_rule"


def describe_changed_option(
    options: WriteOptions, stats: Stats | None, fit: str | None = None
) -> str | None:
    """Returns a text about the first option that differs from its value in `stats`.

    The result reads like "made with --quality 90, not 95". It is None if all options agree, or if
    there are no stats. `fit` is the fit that the run has chosen for itself, if that is known yet.
    """
    wanted = dict(options.recorded)
    # The fit is compared only if it is known and images are resized.
    fit = wanted.pop("fit") or fit
    if fit and wanted["image_size"]:
        wanted["fit"] = fit
    recorded = options.defaults | (stats.options if stats else wanted)
    for flag, value in wanted.items():
        if recorded[flag] == value:
            continue
        if flag == "transform_digest":
            return "made with another version of its --transform"
        return f"made with --{flag} {json.dumps(recorded[flag])}, not {json.dumps(value)}"
    return None


class Candidate(NamedTuple):
    """A data set in the output that has the wanted options and counts, but perhaps other rows."""

    folder: str
    stats: Stats
    # The number of the commit that published it.
    commit: int


@dataclass(frozen=True)
class WantedDataset:
    """The data set that a run would write, as far as it is known before encoding."""

    options: WriteOptions
    spec: EncodeSpec
    counts: SelectedCounts
    base: Base | None = None
    # Whether the data set to compare with was made by a decoder that got these images wrong.
    is_misread: bool = False
    # A digest of the list that --exclude names, for `stats.json`.
    exclude_digest: str = ""

    def fingerprint(self, units: Sequence[UnitSummary]) -> str:
        """Returns a digest of the settings and the rows, by which a run recognizes a repeat.

        Fingerprints can be compared only within one version of the code.
        """
        settings = self.options.recorded, self.options.append, self.spec.digest
        return hashing.digest(settings, sorted(unit.digest for unit in units))

    def candidate(self) -> Candidate | None:
        """Returns the output's data set if its rows must be read to compare it, or else None."""
        output = self.options.output
        base = self.base
        # An update in place has already joined its rows with those of the output.
        if base and self.options.is_in_place and (base.stats.manifest or self._equals_base()):
            return None
        last = commits.last(output)
        if not last or commit.is_unfinished(output, last):
            return None
        stats = readable_stats(output)
        if not stats or self._describe_changed_setting(stats) or self._has_other_counts(stats):
            return None
        present = published.files_present(output)
        if not present.keys() >= set(stats.manifest):
            # The manifest is incomplete, so the rows will be derived from the records.
            stats.manifest = []
        return Candidate(output, stats, last.number)

    def difference(
        self, units: Sequence[UnitSummary], candidate: Candidate | None, matching_rows: int
    ) -> Difference:
        """Returns a function that says how the output's data set differs from this one.

        `matching_rows` is the sum of `count_matching_rows` over all buckets of the candidate.
        """

        def describe_difference(last: Commit, stats: Stats | None) -> str | None:
            """Returns how the output's data set differs, or None if it is the wanted one."""
            if stats:
                changed_setting = self._describe_changed_setting(stats)
                if changed_setting:
                    return changed_setting
                if self.options.is_in_place and self._equals_base():
                    return None
                is_still_there = candidate and candidate.commit == last.number
                if is_still_there and matching_rows == self.counts.images:
                    return None
            # A folder that is unfinished or damaged can be recognized only by its fingerprint.
            if last.fingerprint == self.fingerprint(units):
                return None
            if stats:
                return "made from other images or annotations"
            return "made from other images or options"

        return describe_difference

    def _equals_base(self) -> bool:
        """Returns whether every image is as the base has it, and the base has no others."""
        assert self.base
        if self.counts.same != self.counts.images:
            return False
        return not self._has_other_counts(self.base.stats)

    def _describe_changed_setting(self, stats: Stats) -> str | None:
        """Describes the first difference in options, base or libraries, or returns None."""
        options = self.options
        base = self.base
        if base and stats.is_appended and not options.append:
            return "made with --append"
        made_from = (stats.base.folder, stats.base.commit) if stats.base else None
        if base and not options.is_in_place:
            base_version = base.folder, commits.of_shards(base.folder, base.commit)
            if made_from != base_version:
                return f"that is no update of {base.folder} as it is now"
        changed_option = describe_changed_option(options, stats, self.spec.schema.fit)
        if changed_option:
            return changed_option
        to_search = base and embeddings.version_to_search(base.stats, options.curation)
        if to_search and not (stats.base and stats.base.searched_embeddings == to_search):
            return "whose copies were dropped without the embeddings that its base has now"
        if self.is_misread:
            return MISREAD
        if options.overwrite and not base and stats.remembered:
            return "that remembers images which have left its input"
        if options.curation.assigns_splits and not base:
            if options.overwrite and not stats.clusters:
                return "whose splits were made without keeping copies together"
            if SIMILAR_IMAGES in stats.accepted and SIMILAR_IMAGES not in options.accept:
                return f"made with --accept {SIMILAR_IMAGES}"
            if SIMILAR_IMAGES in options.accept and SIMILAR_IMAGES not in stats.accepted:
                return f"made without --accept {SIMILAR_IMAGES}"

        installed = library_versions()
        recorded = migration.library_versions(stats, installed)
        for name in sorted(installed.keys() - {"shardwright"}):
            # A decoder that was not installed then may read the files that were rejected.
            may_read_more = name not in recorded and "unsupported" in stats.rejects
            # --overwrite asks for the bytes that the installed version would write.
            wants_new_bytes = options.overwrite and recorded.get(name) != installed[name]
            if may_read_more or wants_new_bytes:
                return f"made without {name} {installed[name]}"
        return None

    def _has_other_counts(self, stats: Stats) -> bool:
        """Returns whether the data set has other counts, or numbers classes or keypoints otherwise.

        These depend on the whole input, so a comparison of single rows would miss them.
        """
        dropped = {
            reason: count
            for reason, count in stats.drops.items()
            if reason in DROPPED_BEFORE_READING
        }
        selected = stats.counts.found - sum(dropped.values())
        if selected != self.counts.images or dropped != self.counts.dropped:
            return True
        fields = ["keypoint_names", "keypoint_mirrors"]
        updates_to_other_folder = self.base and not self.options.is_in_place
        if not (updates_to_other_folder and migration.may_lack_dropped_classes(stats)):
            fields += ["classes", "object_ids"]
        schema = self.spec.schema
        return any(list(getattr(schema, field)) != getattr(stats, field) for field in fields)


def partition(rows: pa.Table, images: int) -> Iterator[tuple[int, pa.Table]]:
    """Yields `(bucket, rows)` pairs, divided by a hash of the id, for `count_matching_rows`.

    `rows` are selected rows, or a candidate's. Their joined old rows are left out.
    """
    # Each image has two rows: the selected one and the candidate's.
    bucket_count = lineage.bucket_count(2 * images)
    return tables.partition_by_hash(
        manifest.without_joined_rows(rows, OLD), rows["id"], bucket_count
    )


def read_candidate_rows(candidate: Candidate, piece: list[str]) -> Iterator[pa.Table]:
    """Yields the selected rows in one piece of the candidate's manifest, marked as old rows.

    It stops silently at a damaged or missing file, because repairing that may be the very purpose
    of the run.
    """
    columns = [name for name in manifest.SCHEMA.names if name != "records"]
    with contextlib.suppress(DataError, NotFoundError):
        for rows in manifest_files.read_manifest(
            candidate.folder, candidate.stats, columns, files=piece
        ):
            rows = rows.filter(manifest.was_selected(rows))
            has_other_rule = np.full(len(rows), migration.has_other_group_rule(candidate.stats))
            yield lineage.mark_as_old(rows.append_column(_HAS_OTHER_GROUP_RULE, [has_other_rule]))


def count_matching_rows(bucket: Iterable[pa.Table], wanted: WantedDataset) -> int:
    """Returns the number of selected rows in a bucket if the candidate has them all, or else 0.

    A file whose version has changed is read and hashed, because a mere `chmod` changes the version
    just as an edit does.
    """
    rows, old = lineage.split_new_and_old(bucket)
    old = tables.take(old, changes.by_id(old, rows))
    if not _have_same_metadata(rows, old, wanted).all():
        return 0
    rows, has_hash = lineage.with_known_hashes(manifest.with_joined_rows(rows, OLD, old))
    rows = with_hashes(rows, wanted.spec.fetching, ~has_hash)
    rows = _with_touched_masks_checked(rows, old, wanted.spec)

    # An input data set without image checksums was made without a transform, so the hashes of its
    # sources are enough to compare it.
    has_checksums = tables.is_known(manifest.joined_rows(rows, STORED)["picture_checksums"])
    differs = ~lineage.matches_old_row(rows) | (lineage.has_other_images(rows) & has_checksums)
    # An old row may lack the digest of its mask, or the path of its source. It can then seem to
    # differ when it does not, and only encoding the image again can tell.
    is_doubtful = tables.mask(rows["has_class_mask"]) & ~tables.is_known(old["mask_digest"])
    is_doubtful |= ~tables.is_known(old["source"])
    if (differs & ~is_doubtful).any():
        return 0
    if not _encode_to_same_records(rows.filter(differs), wanted.spec):
        return 0
    return len(rows)


def _with_touched_masks_checked(rows: pa.Table, old: pa.Table, spec: EncodeSpec) -> pa.Table:
    """Gives a row its old `annotations_digest` if its mask file has a new version but old bytes."""
    is_touched = tables.mask(rows["has_class_mask"]) & tables.is_known(old["mask_digest"])
    is_touched &= ~tables.are_equal(rows["annotations_digest"], old["annotations_digest"])
    read_digest = functools.partial(read_mask_digest, options=spec.fetching)
    touched_samples = to_samples(rows.filter(is_touched))
    new_digests = pa.array(storage.parallel_map(read_digest, touched_samples), pa.string())
    has_old_bytes = is_touched.copy()
    has_old_bytes[is_touched] = tables.are_equal(new_digests, old["mask_digest"].filter(is_touched))
    return tables.set_where(rows, has_old_bytes, annotations_digest=old["annotations_digest"])


def _have_same_metadata(rows: pa.Table, old: pa.Table, wanted: WantedDataset) -> np.ndarray:
    """Returns which rows have an old row with the same group, split, labels and source id.

    A value is compared only if the old row can know it. A row that was derived from a record has
    no group, and the derived row of a reject has no split and no labels either.
    """

    def agree(name: str, old_name: str, if_known: str) -> np.ndarray:
        return tables.are_equal(rows[name], old[old_name]) | ~tables.is_known(old[if_known])

    is_same = tables.is_known(old["id"]) & agree("group", "group", if_known="source")
    is_same &= _have_same_split(rows, old, wanted) | ~tables.is_known(old["split"])
    is_same &= agree("labels", "labels", if_known="split")
    if wanted.spec.schema.keep_source_ids and not wanted.base:
        is_same &= agree("input_id", "source_id", if_known="source_id")
    return is_same


def _have_same_split(rows: pa.Table, old: pa.Table, wanted: WantedDataset) -> np.ndarray:
    """Returns which rows have the split that their old rows had before any copies were known."""
    is_same = tables.are_equal(rows["split"], old["split"])
    if not wanted.options.curation.assigns_splits or _HAS_OTHER_GROUP_RULE not in old.column_names:
        return is_same
    provisional = compute.coalesce(old["moved_from"], old["split"])
    was_assigned_alike = tables.are_equal(rows["split"], provisional)
    was_assigned_alike |= tables.mask(old[_HAS_OTHER_GROUP_RULE])
    is_stated = tables.are_equal(rows["split"], rows["stated_split"])
    return np.where(is_stated, is_same, was_assigned_alike)


def _encode_to_same_records(rows: pa.Table, spec: EncodeSpec) -> bool:
    """Encodes the rows, and returns whether all give the records that their old rows describe."""
    with contextlib.closing(Encoder(spec, cores=1)) as encoder:
        for start in range(0, len(rows), _IMAGES_TO_ENCODE_AT_ONCE):
            batch = rows.slice(start, _IMAGES_TO_ENCODE_AT_ONCE)
            old = tables.select_prefixed(batch, OLD)
            new = encode_rows(encoder, batch)
            has_same_image = tables.are_equal(old["picture_checksums"], new["picture_checksums"])
            has_same_record = tables.are_equal(
                old["stored_annotations_digest"], new["stored_annotations_digest"]
            )
            # If the old row has its source's hash, `has_other_bytes` below compares the image.
            has_same_record &= has_same_image | tables.is_known(old["sha256"])
            is_same = manifest.has_status(old, REJECTED) == manifest.has_status(new, REJECTED)
            is_same &= ~changes.has_other_bytes(old, new)
            is_same &= has_same_record | ~manifest.is_written(old)
            if not is_same.all():
                return False
    return True
