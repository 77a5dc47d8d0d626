"""The options that a run takes over from its base, or from inputs that are data sets."""

from typing import Any

from beam_pipeline.config import relative_paths
from beam_pipeline.config.values import split_inputs, split_list
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.stats import Stats

_MOST_OBJECTS = 10_000
# Not even an edited `stats.json` chooses where a run writes, or what it replaces.
_NEVER = {"transform_digest", "output", "overwrite"}
_OF_RECORDS = ["image_size", "fit", "interpolation", "image_format", "quality", "channels"]
_OF_RECORDS += ["layout", "label_offset", "keep_category_ids", "seed"]


def with_recorded_options(given: dict[str, Any], base: Stats) -> dict[str, Any]:
    """Those that are given win. One that is given empty goes back to its default."""
    recorded = {name: value for name, value in base.options.items() if name not in _NEVER}
    if base.max_objects > _MOST_OBJECTS:
        recorded["max_objects"] = base.max_objects
    if given.get("container", "tfrecord") != "tfrecord":
        recorded.pop("index", None)
    if "shard_size" in given:
        recorded.pop("num_shards", None)
    values = {name: value for name, value in (recorded | given).items() if value not in (None, "")}
    if not values.get("image_size") and "fit" not in given:
        values.pop("fit", None)
    return values


def with_options_of_base(given: dict[str, Any], base: Stats, folder: str) -> dict[str, Any]:
    """Returns the options of an update of the data set in `folder`.

    `--add` and `--accept` extend what the base recorded, where other flags replace it.
    """
    recorded = relative_paths.found_from(folder, base.options, base.relative_paths)
    recorded["accept"] = base.accepted
    given = dict(given)
    for name in ("add", "accept"):
        if value := given.get(name):
            more = split_inputs(value) if name == "add" else split_list(value)
            given[name] = [*recorded.get(name, ()), *more]
    return with_recorded_options(given, base.model_copy(update={"options": recorded}))


def with_options_of_inputs(given: dict[str, Any], inputs: list[Stats]) -> dict[str, Any]:
    """Data sets that are converted stay as they are, where they agree and nothing else is given."""
    first, *others = (each.options for each in inputs)
    shared = {
        n: first[n] for n in _OF_RECORDS if n in first and all(o.get(n) == first[n] for o in others)
    }
    if "layout" not in given and not set(given).isdisjoint(
        ("channels", "image_format", "fit", "container")
    ):
        shared.pop("layout", None)
    if "channels" in given:
        shared.pop("image_format", None)
    kinds = {"labels", "boxes", "captions"} | {k for each in inputs for k in _held(each)}
    made_with = {"include": sorted(kinds), **shared}
    made = inputs[0].model_copy(
        update={"options": made_with, "max_objects": max(each.max_objects for each in inputs)}
    )
    return with_recorded_options(given, made)


def _held(stats: Stats) -> list[str]:
    return ["masks"] * (keys.OBJECT_MASK in stats.features) + ["keypoints"] * bool(
        stats.keypoint_names
    )
