"""Assigns whole groups of images to splits or folds, before any image is read.

One worker gets the group and the classes of every image, and `clusters.assign` does the rest.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.manifest import OLD
from beam_pipeline.sample import hashing, tables
from beam_pipeline.selection import clusters, components, uneven
from beam_pipeline.selection.clusters import NONE
from beam_pipeline.selection.rules import Partition
from beam_pipeline.selection.thresholds import Ranked, Thresholds
from beam_pipeline.sources.scan_result import DIVIDED_GROUP, Diagnostics


class GroupPartition(NamedTuple):
    """A rule that does the work of a `Partition` for an input that has groups.

    It has the same three steps. Its `Thresholds` list, for each split, the keys of its groups.
    """

    rule: Partition

    def rank(self, rows: pa.Table) -> Ranked:
        """Describes each row that the rule divides, or that ties its group to a split."""
        rule = self.rule
        is_divided = rule.applies_to(rows)
        is_pending = manifest.is_pending(rows)
        has_group = tables.is_known(rows["group"])
        pins = rule.pinned_targets(rows["pinned"])
        # An image that is left out still remembers its group's split.
        is_remembered = has_group & ~is_pending & tables.is_known(pins)
        # Folds divide only train, so no image may follow its group into another split.
        is_stated = has_group & is_pending & ~is_divided & rule.makes_splits

        by_group = compute.binary_join_element_wise("group", rows["group"], " ")
        by_id = compute.binary_join_element_wise("image", rows["id"], " ")
        names = tables.as_bytes(compute.coalesce(by_group, by_id))
        columns = {name: rows[name] for name in ("group", "labels", "object_labels")}
        columns |= {
            "row": np.arange(len(rows)),
            "key": hashing.positions(rule.purpose, rule.seed, names),
            "split": compute.if_else(is_stated, rows["split"], pins),
            "is_divided": is_divided,
            "is_remembered": is_remembered,
            "was_written": manifest.is_written(manifest.joined_rows(rows, OLD)),
        }
        return Ranked(rows, pa.table(columns).filter(is_divided | is_remembered | is_stated))

    def choose(
        self, bucket: Iterable[pa.Table], source: str, accept: tuple[str, ...]
    ) -> tuple[Thresholds, Diagnostics]:
        """Returns the keys of each split's groups, and a count of the groups that the base divided.

        `bucket` holds the `ranks` of all rows. It raises a stop if a group of the input `source` is
        too large for the shares.
        """
        # Sorting makes the result independent of the order in which the rows arrived.
        rows = tables.concat(bucket).sort_by("key")
        splits, names = clusters.split_indices(rows["split"], self.rule.shares)
        keys = rows["key"].to_numpy()
        _, groups = np.unique(keys, return_inverse=True)
        is_divided = tables.mask(rows["is_divided"])
        is_remembered = tables.mask(rows["is_remembered"])
        images = clusters.Images(
            splits=splits,
            is_fixed=(splits != NONE) & ~is_remembered,
            is_remembered=is_remembered,
            is_counted=is_divided,
            is_optional=np.zeros(len(rows), bool),
            groups=groups,
            copies=np.full(len(rows), NONE),
            keys=keys,
            classes=manifest.classes_of(rows),
        )
        result = clusters.assign(images, np.array(list(self.rule.shares.values())))
        if uneven.is_too_large(result) and uneven.STOP_NAME not in accept:
            [group] = tables.values(rows["group"].take(result.largest[:1]))
            raise uneven.group_stop(result, names, group, source)

        chosen = Thresholds()
        is_unpinned = is_divided & (splits == NONE)
        for split, indices in tables.group_rows(result.splits[is_unpinned]):
            chosen[names[split]] = np.unique(keys[is_unpinned][indices])
        old_splits = np.where(is_divided & tables.mask(rows["was_written"]), splits, NONE)
        return chosen, _count_divided(rows, groups, old_splits)

    def apply(self, ranked: Ranked, chosen: Thresholds) -> pa.Table:
        """Returns the rows, with each that the rule divides in its pinned or its group's split."""
        ranks = ranked.ranks.filter(ranked.ranks["is_divided"])
        keys = ranks["key"].to_numpy()
        for split, split_keys in chosen.items():
            positions = np.minimum(np.searchsorted(split_keys, keys), len(split_keys) - 1)
            is_unpinned = ~tables.is_known(ranks["split"])
            ranks = tables.set_where(
                ranks, is_unpinned & (split_keys[positions] == keys), split=split
            )
        rank_of_row = np.full(len(ranked.rows), -1)
        rank_of_row[ranks["row"].to_numpy()] = np.arange(len(ranks))
        splits = tables.take(ranks.select(["split"]), rank_of_row)["split"]
        return tables.set_where(ranked.rows, rank_of_row >= 0, split=splits)


def _count_divided(rows: pa.Table, groups: np.ndarray, splits: np.ndarray) -> Diagnostics:
    """Returns diagnostics that count the groups whose images keep different splits from the base.

    That happens if an image joins another group, or if the base was made without the groups.
    """
    roots = components.first_with_same(groups)
    divided = np.unique(roots[clusters.is_divided(roots, splits)])
    diagnostics = Diagnostics()
    for group in tables.values(rows["group"].take(divided)):
        diagnostics.count(diagnostics.suspicious, DIVIDED_GROUP, group)
    return diagnostics
