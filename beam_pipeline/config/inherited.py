"""Merges the user's options with those of a base, or of inputs that are data sets."""

from typing import Any

from beam_pipeline.config import relative_paths
from beam_pipeline.config.values import split_inputs, split_list
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.output_layouts import LAYOUTS
from beam_pipeline.dataset.stats import Stats

# The default of --max_objects. A data set that holds more objects in one image raises the limit.
_DEFAULT_MAX_OBJECTS = 10_000
# Even an edited `stats.json` must not choose where a run writes, or what it replaces.
_NEVER_INHERITED = {"transform_digest", "output", "overwrite"}
# The options that a conversion inherits from inputs that are data sets.
_RECORD_OPTIONS = [
    "image_size",
    "fit",
    "interpolation",
    "image_format",
    "quality",
    "channels",
    "layout",
    "label_offset",
    "keep_category_ids",
    "target_column",
    "seed",
]
# A layout whose records do not describe their images allows only some values of these options.
_IMAGE_FORM_OPTIONS = {"channels", "image_format", "fit"}


def with_recorded_options(given: dict[str, Any], base: Stats) -> dict[str, Any]:
    """Returns the options that `base` recorded, overridden by the `given` options.

    An option that is given as None or "" is left out, so it goes back to its default. A recorded
    option is also left out if it would conflict with a given option.
    """
    recorded = {name: value for name, value in base.options.items() if name not in _NEVER_INHERITED}
    if base.max_objects > _DEFAULT_MAX_OBJECTS:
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
    """Returns the options for an update of the data set in `folder`, whose stats are `base`.

    `--add` and `--accept` extend the recorded value. Any other flag replaces the recorded value.
    """
    recorded = relative_paths.relocate(folder, base.options, base.relative_paths)
    recorded["accept"] = base.accepted
    given = dict(given)
    if given.get("add"):
        given["add"] = [*recorded.get("add", ()), *split_inputs(given["add"])]
    if given.get("accept"):
        given["accept"] = [*recorded["accept"], *split_list(given["accept"])]
    return with_recorded_options(given, base.model_copy(update={"options": recorded}))


def with_options_of_inputs(given: dict[str, Any], inputs: list[Stats]) -> dict[str, Any]:
    """Returns the options for converting inputs that are all data sets.

    The records keep their form by default: an option is inherited if all inputs agree on it and
    the user did not give it, and every kind of annotation that an input holds is included.
    """
    shared = _shared_record_options(inputs)
    if _may_contradict(given, shared.get("layout")):
        del shared["layout"]
    if "channels" in given:
        shared.pop("image_format", None)
    options = {"include": _annotation_kinds(inputs), **shared}
    if given.get("target_column"):
        del options["include"]
    max_objects = max(stats.max_objects for stats in inputs)
    combined = inputs[0].model_copy(update={"options": options, "max_objects": max_objects})
    return with_recorded_options(given, combined)


def _may_contradict(given: dict[str, Any], layout_name: str | None) -> bool:
    """Returns whether the given options may ask for something that a layout cannot hold."""
    if layout_name not in LAYOUTS:
        return False
    layout = LAYOUTS[layout_name]
    container = given.get("container")
    if container and layout.containers and container not in layout.containers:
        return True
    return not layout.is_complete and not _IMAGE_FORM_OPTIONS.isdisjoint(given)


def _shared_record_options(inputs: list[Stats]) -> dict[str, Any]:
    """Returns the record options that have the same value in all of these data sets."""
    first, *others = [stats.options for stats in inputs]
    shared = {}
    for name in _RECORD_OPTIONS:
        if name in first and all(options.get(name) == first[name] for options in others):
            shared[name] = first[name]
    return shared


def _annotation_kinds(inputs: list[Stats]) -> list[str]:
    """Returns the default kinds of `--include`, plus masks and keypoints if any input has them."""
    kinds = {"labels", "boxes", "captions"}
    for stats in inputs:
        if keys.OBJECT_MASK in stats.features:
            kinds.add("masks")
        if stats.keypoint_names:
            kinds.add("keypoints")
    return sorted(kinds)
