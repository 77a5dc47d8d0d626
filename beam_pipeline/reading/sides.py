"""Finds left and right in the names of classes and keypoints, which a mirror would swap."""

import re
from collections.abc import Sequence

# This splits "turn_left", "LeftArrow", "LEye" and "KEEP RIGHT" into their words.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")
_INITIALS = {"l": "r", "r": "l"}
_SIDES = {"left": "right", "right": "left"}


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def mirror_places(names: Sequence[str]) -> list[int]:
    """Returns, for each name, the place of the name for the other side, or else its own place."""
    places = {"".join(_words(name)): place for place, name in enumerate(names)}
    mirrors = []
    for place, name in enumerate(names):
        plain = "".join(_words(name))
        swapped = "".join(_INITIALS.get(word, word) for word in _words(name))
        swapped = re.sub("left|right", lambda side: _SIDES[side[0]], swapped)
        if swapped == plain:
            mirrors.append(place)
        else:
            mirrors.append(places.get(swapped, place))
    return mirrors


def left_and_right(names: Sequence[str]) -> tuple[str, str] | None:
    """Returns two names that differ by side, if there are any."""
    for place, mirror in enumerate(mirror_places(names)):
        if mirror != place:
            return names[place], names[mirror]
    # People do not always word a pair alike, as in "left turn" and "turn right ahead".
    on_the_left = [name for name in names if "left" in _words(name)]
    on_the_right = [name for name in names if "right" in _words(name) and name not in on_the_left]
    if on_the_left and on_the_right:
        return on_the_left[0], on_the_right[0]
    return None
