"""The options that an update takes over from its base."""

from typing import Any

from beam_pipeline.dataset.stats import Stats

_MOST_OBJECTS = 10_000


def with_recorded_options(given: dict[str, Any], base: Stats) -> dict[str, Any]:
    """Those that are given win. One that is given empty goes back to its default."""
    recorded = dict(base.options)
    if base.max_objects > _MOST_OBJECTS:
        recorded["max_objects"] = base.max_objects
    if "shard_size" in given:
        recorded.pop("num_shards", None)
    values = {name: value for name, value in (recorded | given).items() if value not in (None, "")}
    if not values.get("image_size") and "fit" not in given:
        values.pop("fit", None)
    return values
