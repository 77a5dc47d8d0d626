"""Finds left and right in the names of classes and keypoints, which mirroring would swap."""

import re
from collections.abc import Sequence

# This splits "turn_left", "LeftArrow", "LEye" and "KEEP RIGHT" into their words.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")
_OPPOSITE_INITIAL = {"l": "r", "r": "l"}
_OPPOSITE_SIDE = {"left": "right", "right": "left"}


def _words(name: str) -> list[str]:
    """Returns the words of a name in lower case, as in ["left", "eye"] for "leftEye"."""
    return [word.lower() for word in _WORD.findall(name)]


def mirror_indices(names: Sequence[str]) -> list[int]:
    """Returns, for each name, the index of the same name with left and right swapped.

    A name that has no such counterpart gets its own index.
    """
    index_by_name = {"".join(_words(name)): index for index, name in enumerate(names)}
    mirrors = []
    for index, name in enumerate(names):
        plain = "".join(_words(name))
        swapped = "".join(_OPPOSITE_INITIAL.get(word, word) for word in _words(name))
        swapped = re.sub("left|right", lambda side: _OPPOSITE_SIDE[side[0]], swapped)
        if swapped == plain:
            mirrors.append(index)
        else:
            mirrors.append(index_by_name.get(swapped, index))
    return mirrors


def left_and_right(names: Sequence[str]) -> tuple[str, str] | None:
    """Returns two names that refer to opposite sides, or None if there are no such names."""
    for index, mirror in enumerate(mirror_indices(names)):
        if mirror != index:
            return names[index], names[mirror]
    # People do not always word a pair alike, as in "left turn" and "turn right ahead".
    on_the_left = [name for name in names if "left" in _words(name)]
    on_the_right = [name for name in names if "right" in _words(name) and name not in on_the_left]
    if on_the_left and on_the_right:
        return on_the_left[0], on_the_right[0]
    return None
