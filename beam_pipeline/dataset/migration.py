"""Handles every difference between data sets of formats 1 and 2 and those of the current format.

An older data set's folder is never changed. Instead, `upgraded` converts its rows to the current
schema as they are read. A folder of format 1 may have no manifest. Its rows then come from
`derived_rows`, as they do for any folder whose manifest is lost.
"""

import contextlib
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset import derived_rows, image_metrics, keys, manifest, sketches
from beam_pipeline.dataset.manifest import CLASS_DROPPED, EXCLUDED
from beam_pipeline.dataset.stats import FORMAT_VERSION, Stats
from beam_pipeline.errors import ShardwrightError
from beam_pipeline.sample import fast_json, tables

# Libraries that the earlier formats did not use. They read no image format that Pillow did not, and
# `has_unchecked_pixels` covers the pixels that they changed.
_LATER_LIBRARIES = "tifffile", "imagecodecs"


def is_needed(stats: Stats) -> bool:
    """Returns whether a data set has an earlier format version than the current one."""
    return stats.format_version < FORMAT_VERSION


def upgraded(rows: pa.Table, folder: str, stats: Stats, complete: Collection[str]) -> pa.Table:
    """Returns the rows of one manifest file with the current format's columns and meanings.

    If `complete` includes "sharpness", the images that seemed blurry are read from the shards and
    measured again.
    """
    if not is_needed(stats):
        return rows
    image_stats = [_parse_image_stats(text) for text in tables.values(rows["summands"])]
    # Start from all current columns, and overwrite them with those that the file has.
    current_columns = manifest.from_dicts(image_stats).select(manifest.SCHEMA.names)
    rows = tables.with_columns(current_columns, tables.with_prefix(rows, ""))
    rows = rows.drop_columns("summands")
    # An image of a dropped class was never assigned to a split, but was recorded under train.
    rows = tables.set_where(rows, tables.is_in(rows["reason"], [CLASS_DROPPED]), split=None)
    rows = tables.set_where(rows, tables.is_in(rows["reason"], [EXCLUDED]), excluded_as=rows["id"])
    if "sharpness" in complete and not stats.feature_map:
        # A damaged shard is ignored here. Any code that really needs the shard will report it.
        with contextlib.suppress(ShardwrightError):
            rows = _with_rechecked_sharpness(rows, folder, stats)
    return rows


def _parse_image_stats(text: str | None) -> dict[str, Any]:
    """Returns the current columns for the JSON in which older manifests kept an image's stats."""
    if not text:
        return {}
    counts, measures, moments = fast_json.loads(text)
    object_labels = []
    for key, count in counts.items():
        if key.startswith("object/"):
            object_labels += [key.removeprefix("object/")] * count
    if measures.get("objects"):
        counts[manifest.MOST_OBJECTS] = measures["objects"]
    return {
        "object_labels": object_labels,
        "stat_counts": counts,
        "stat_moments": list(itertools.chain.from_iterable(moments)),
    }


def _with_rechecked_sharpness(rows: pa.Table, folder: str, stats: Stats) -> pa.Table:
    """Returns the rows with the sharpness measured again for the images that seemed blurry.

    The earlier formats measured only along rows of pixels, which makes plain drawings seem blurry.
    """
    sharpness = rows["sharpness"].to_numpy().copy()
    blurry_indexes = np.flatnonzero(image_metrics.is_blurry(sharpness) & manifest.is_written(rows))
    records = derived_rows.records_of(rows.take(blurry_indexes), folder, stats, stats.largest_size)
    for index, record in zip(blurry_indexes, records, strict=True):
        pixels = derived_rows.pixels_of(record)
        sharpness[index] = sketches.recheck_sharpness(sharpness[index], pixels)
    return tables.with_columns(rows, {"sharpness": pa.array(sharpness, mask=np.isnan(sharpness))})


def has_unchecked_pixels(stats: Stats) -> bool:
    """Returns whether a data set was written with no check of bit depths, bands and mask values."""
    return is_needed(stats)


def has_other_group_rule(stats: Stats) -> bool:
    """Returns whether a data set is an older one with groups, which were then divided otherwise."""
    return is_needed(stats) and bool(stats.options.get("group_by"))


def may_lack_text_members(stats: Stats) -> bool:
    """Returns whether a data set is an older WebDataset, with no .txt for uncaptioned images."""
    return is_needed(stats) and stats.container == "webdataset"


def renamed_classes(stats: Stats, option: Any, renames: dict[str, str]) -> dict[str, str]:
    """Returns the renaming of classes that was applied when a data set was written.

    An earlier format recorded only the value of --rename_classes, which may be the path of a file.
    If that value equals this run's, this run's renaming is assumed. Any other path gives `{}`.

    Args:
        stats: The stats of the data set.
        option: This run's value of --rename_classes.
        renames: The new name of each class, as this run has read it from `option`.
    """
    if not is_needed(stats):
        return stats.renamed_classes
    recorded = stats.options.get("rename_classes") or {}
    if recorded == option:
        return renames
    return recorded if isinstance(recorded, dict) else {}


def may_lack_dropped_classes(stats: Stats) -> bool:
    """Returns whether a data set is an older update, in which a dropped class lost its number."""
    return is_needed(stats) and stats.base is not None


def user_columns(stats: Stats) -> list[str]:
    """Returns the keys of the user's columns that are in the records but not in the manifest."""
    if stats.manifest and not is_needed(stats):
        return []
    return [key for key in stats.features if key.startswith(keys.COLUMN_PREFIX)]


def library_versions(stats: Stats, installed: dict[str, str]) -> dict[str, str]:
    """Returns the library versions that a data set counts as having been written with.

    For the libraries that an earlier format did not use, the `installed` versions are assumed.
    """
    later_libraries = _LATER_LIBRARIES if is_needed(stats) else ()
    return {name: installed[name] for name in later_libraries} | stats.versions
