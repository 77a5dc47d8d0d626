"""Reads the `INPUT OUTPUT` paths that are given without their flags."""

import os
import re

from beam_pipeline.dataset import layout
from beam_pipeline.errors import UsageError
from beam_pipeline.sample import image_formats


def take(others: list[str], arguments: list[str], values: dict, first: str = "input") -> list[str]:
    """Moves the bare paths from `others` into `values`, and returns the rest, which is for Beam.

    Args:
        others: The arguments that are not Shardwright's own flags or their values.
        arguments: The whole command line, in order.
        values: The values of Shardwright's own flags. The paths are added to it.
        first: The option that the first bare path stands for. The second path is the output.

    Raises:
        UsageError: If there are too many paths, or a path is likely a mistake.
    """
    if first in values:
        # Bare words after that flag are more likely the rest of a list, or of a shell's `*`.
        return others
    paths, beam_flags = split_paths_from_flags(others)
    before_any_flag = arguments[: _index_of_first_flag(arguments)]
    for path in paths:
        # This catches the second size in `--image_size 192 224`.
        looks_like_size = re.fullmatch(r"\d+(x\d+)?", path)
        if looks_like_size and path not in before_any_flag:
            raise UsageError(f"{path!r} belongs to no option. Separate a list with commas.")

    names = [first] if "output" in values else [first, "output"]
    if len(paths) > len(names):
        raise UsageError(
            f"{paths[len(names)]!r} belongs to no option. Give one folder to read and one to "
            "write, and separate a list with commas."
        )
    if len(paths) > 1:
        _refuse_output_with_images(paths[1])
    values.update(zip(names, paths, strict=False))
    return beam_flags


def _index_of_first_flag(arguments: list[str]) -> int | None:
    for index, argument in enumerate(arguments):
        if argument.startswith("-"):
            return index
    return None


def split_paths_from_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns the bare paths, and Beam's flags with their values."""
    first_flag = _index_of_first_flag(arguments)
    if first_flag is None:
        return arguments, []
    from beam_pipeline.pipeline.runners import switches

    flags_without_value = switches()
    paths = arguments[:first_flag]
    beam_flags = []
    expects_value = False
    for argument in arguments[first_flag:]:
        if expects_value or argument.startswith("-"):
            beam_flags.append(argument)
        else:
            paths.append(argument)
        if argument.startswith("--") and "=" not in argument:
            spellings = {argument, "--" + argument[2:].replace("-", "_")}
            expects_value = spellings.isdisjoint(flags_without_value)
        else:
            expects_value = False
    return paths, beam_flags


def _refuse_output_with_images(folder: str) -> None:
    """Raises UsageError if the local folder holds images and is not a data set.

    A shell can expand `photos/*` to two class folders, and the second must not become the output.
    """
    if not os.path.isdir(folder) or os.path.exists(os.path.join(folder, layout.COMMITS)):
        return
    for _, _, file_names in os.walk(folder):
        for name in file_names:
            if image_formats.has_image_name(name):
                raise UsageError(
                    f"{folder} would be the output, but holds images such as {name}.\n"
                    "Give one folder that has all of the input. If you do mean to write there, "
                    "name the folder with --output."
                )
