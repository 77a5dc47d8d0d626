"""Builds the commands that turn extracted files into a data set again."""

from typing import Any

from beam_pipeline import stops
from beam_pipeline.config.convert import Config
from beam_pipeline.config.tools import ExtractOptions
from beam_pipeline.dataset.stats import Stats

# The options that any extracted files need again.
_RECORD_OPTIONS = ("channels", "label_offset", "keep_category_ids", "target_column", "seed")
# The options that made the stored images out of the original files.
_PIXEL_OPTIONS = (
    *("image_size", "fit", "interpolation", "quality", "background", "color", "value_range"),
    *("bands", "transform", "max_pixels", "max_file_bytes"),
)
# The options that said how to read the old input. Extracted files already show their effect.
_INPUT_OPTIONS = (
    *("add", "where", "reader", "path_pattern", "table", "line_format", "image_root", "encoding"),
    *("class_masks", "mask_values", "class_names", "label_pattern", "label_separator"),
    *("image_column", "label_column", "caption_column", "split_column", "keep_columns"),
    *("box_columns", "box_format", "box_units"),
    *("rename_classes", "keep_classes", "drop_classes"),
)


def convert_back(
    options: ExtractOptions, stats: Stats, layout_flags: dict[str, Any], fold_count: int
) -> str:
    """Returns the command that converts the files to a new data set with the same contents.

    `layout_flags` say how to read the files, and `fold_count` how many folds they have.
    """
    flags = dict(layout_flags)
    if stats.image_format == "png":
        flags["image_format"] = "png"
    if stats.max_objects > Config.model_fields["max_objects"].default:
        flags["max_objects"] = stats.max_objects
    flags |= _recorded(stats, *_RECORD_OPTIONS)
    if options.from_sources:
        flags |= _recorded(stats, *_PIXEL_OPTIONS)
    if stats.accepted:
        flags["accept"] = stats.accepted
    if fold_count == stats.options.get("folds"):
        # Images that are added later then get a fold too.
        flags["folds"] = fold_count
    paths = {"input": options.output, "output": "NEW"}
    return str(stops.Command("convert", paths | flags, positional=tuple(paths)))


def update(options: ExtractOptions, stats: Stats, layout_flags: dict[str, Any]) -> str:
    """Returns the command that makes the original files the input of the extracted data set."""
    resets = {name: "" for name in _INPUT_OPTIONS if stats.options.get(name)}
    flags = {"base": options.folder, "input": options.output, **resets, **layout_flags}
    flags |= _recorded(stats, "transform")
    return str(stops.Command("update", flags, positional=("base",)))


def _recorded(stats: Stats, *names: str) -> dict[str, Any]:
    """Returns the recorded value of each of these options, unless it is the default."""
    defaults = Config(input="input", output="output").recorded
    return {
        name: stats.options[name]
        for name in names
        if stats.options.get(name) not in (None, defaults[name])
    }
