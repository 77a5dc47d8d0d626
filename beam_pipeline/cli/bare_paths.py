"""`INPUT OUTPUT` without their flags."""

import os
import re

from beam_pipeline.dataset import layout
from beam_pipeline.errors import UsageError
from beam_pipeline.sample import image_formats


def take(others: list[str], arguments: list[str], values: dict, first: str = "input") -> list[str]:
    """Moves the paths from the arguments that are not our flags to `values`, and gives the rest."""
    if first in values:
        # Any that follow it are likelier the rest of a list, or of a shell's `*`.
        return others
    bare, rest = _sort_out(others)
    for path in bare:
        if re.fullmatch(r"\d+(x\d+)?", path) and path not in arguments[: _first_flag(arguments)]:
            raise UsageError(f"{path!r} belongs to no option. Separate a list with commas.")
    names = [first] if "output" in values else [first, "output"]
    if extra := bare[len(names) :]:
        raise UsageError(
            f"{extra[0]!r} belongs to no option. Give one folder to read and one to write, "
            "and separate a list with commas."
        )
    if bare[1:] and (image := _image_in(bare[1])):
        raise UsageError(
            f"{bare[1]} would be the output, but holds images such as {image}.\n"
            "Give one folder that has all of the input, or write --output if it is meant."
        )
    values.update(zip(names, bare, strict=False))
    return rest


def _first_flag(arguments: list[str]) -> int | None:
    return next((place for place, each in enumerate(arguments) if each.startswith("-")), None)


def _sort_out(others: list[str]) -> tuple[list[str], list[str]]:
    first = _first_flag(others)
    if first is None:
        return others, []
    from beam_pipeline.pipeline.runners import switches

    bare, rest, valueless, is_value = others[:first], list[str](), switches(), False
    for each in others[first:]:
        (rest if is_value or each.startswith("-") else bare).append(each)
        is_flag = each.startswith("--") and "=" not in each
        is_value = is_flag and not {each, f"--{each[2:].replace('-', '_')}"} & valueless
    return bare, rest


def _image_in(folder: str) -> str | None:
    """`photos/*` can be two folders, and the second must not be written to."""
    if not os.path.isdir(folder) or os.path.exists(os.path.join(folder, layout.COMMITS)):
        return None
    names = (name for _, _, files in os.walk(folder) for name in files)
    return next(filter(image_formats.has_image_name, names), None)
