"""All that sets data sets of formats 1 and 2 apart from today's. Their folders are never changed.

`upgraded` brings their rows to today's schema as they are read. A folder of format 1 may have no
manifest, and then gets `derived_rows`, as any folder does that has lost its own.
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

# They read no format that Pillow did not. `has_unchecked_pixels` covers what they changed.
_LATER_LIBRARIES = "tifffile", "imagecodecs"


def is_needed(stats: Stats) -> bool:
    return stats.format_version < FORMAT_VERSION


def upgraded(rows: pa.Table, folder: str, stats: Stats, complete: Collection[str]) -> pa.Table:
    """Returns the rows of one file of a manifest with today's columns and meanings."""
    if not is_needed(stats):
        return rows
    added = manifest.from_dicts([_from_summands(text) for text in tables.values(rows["summands"])])
    rows = tables.with_columns(added.select(manifest.SCHEMA.names), tables.with_prefix(rows, ""))
    rows = rows.drop_columns("summands")
    # Such an image had never been dealt to a split, and was recorded under train.
    rows = tables.set_where(rows, tables.is_in(rows["reason"], [CLASS_DROPPED]), split=None)
    rows = tables.set_where(rows, tables.is_in(rows["reason"], [EXCLUDED]), excluded_as=rows["id"])
    if "sharpness" in complete and not stats.feature_map:
        # Whoever needs the shards will report their damage.
        with contextlib.suppress(ShardwrightError):
            rows = _with_second_look(rows, folder, stats)
    return rows


def _from_summands(text: str | None) -> dict[str, Any]:
    """One column of JSON held what an image adds to `stats.json`."""
    if not text:
        return {}
    counts, measures, moments = fast_json.loads(text)
    boxes = {k.removeprefix("object/"): n for k, n in counts.items() if k.startswith("object/")}
    if measures.get("objects"):
        counts[manifest.MOST_OBJECTS] = measures["objects"]
    return {
        "object_labels": [name for name, count in boxes.items() for _ in range(count)],
        "stat_counts": counts,
        "stat_moments": list(itertools.chain.from_iterable(moments)),
    }


def _with_second_look(rows: pa.Table, folder: str, stats: Stats) -> pa.Table:
    """Sharpness was measured along rows alone, which takes plain drawings for blurry."""
    sharpness = rows["sharpness"].to_numpy().copy()
    blurry = np.flatnonzero(image_metrics.is_blurry(sharpness) & manifest.is_written(rows))
    records = derived_rows.records_of(rows.take(blurry), folder, stats, stats.largest_size)
    for row, record in zip(blurry, records, strict=True):
        sharpness[row] = sketches.second_look(sharpness[row], derived_rows.pixels_of(record))
    return tables.with_columns(rows, {"sharpness": pa.array(sharpness, mask=np.isnan(sharpness))})


def has_unchecked_pixels(stats: Stats) -> bool:
    """Returns whether a data set was written with no check of depths, bands and mask values."""
    return is_needed(stats)


def may_lack_text_members(stats: Stats) -> bool:
    """Returns whether a data set is a WebDataset whose images without a caption have no .txt."""
    return is_needed(stats) and stats.container == "webdataset"


def renamed_classes(stats: Stats, option: Any, renames: dict[str, str]) -> dict[str, str]:
    """Returns how a data set's classes were renamed. The others are this run's --rename_classes.

    An earlier format has only the option, which may be the path of a file.
    """
    if not is_needed(stats):
        return stats.renamed_classes
    recorded = stats.options.get("rename_classes") or {}
    if recorded == option:
        return renames
    return recorded if isinstance(recorded, dict) else {}


def may_lack_dropped_classes(stats: Stats) -> bool:
    """Returns whether a data set is an update in which a dropped class gave up its number."""
    return is_needed(stats) and stats.base is not None


def user_columns(stats: Stats) -> list[str]:
    """Returns the keys of the kept columns that only a data set's records hold."""
    lacks_them = is_needed(stats) or not stats.manifest
    return [key for key in stats.features if lacks_them and key.startswith(keys.COLUMN_PREFIX)]


def library_versions(stats: Stats, installed: dict[str, str]) -> dict[str, str]:
    """Returns the versions that a data set counts as having been written with."""
    later = _LATER_LIBRARIES if is_needed(stats) else ()
    return {name: installed[name] for name in later} | stats.versions
