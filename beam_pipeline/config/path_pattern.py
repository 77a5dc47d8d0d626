"""The syntax of --path_pattern, which says what each part of an image's path means."""

import functools
import re
import unicodedata
from typing import Any, NamedTuple

SPLIT = "split"
LABEL = "label"

# A token is `**` with its slash, `*`, a name in braces, or one literal character.
_TOKEN = re.compile(r"\*\*/?|\*|\{[^{}/]*\}|.", re.DOTALL)
# In `{split}{label}`, only the word itself shows where the split's name ends.
_SPLIT_WORDS = r"(?i:training|train|validation|valid|val|testing|test|dev|eval|fold[0-9]+)"


class PathPattern(NamedTuple):
    """A compiled pattern, with a group of its regular expression for each name in braces."""

    regex: re.Pattern[str]
    names: tuple[str, ...]

    def match(self, path: str) -> dict[str, str] | None:
        """Returns the value of each name in a relative path, or None if the path does not match.

        The values of a repeated name are joined with slashes. They are in Unicode's composed form,
        so that a folder that was named on macOS gives the same class as any other.
        """
        match = self.regex.fullmatch(unicodedata.normalize("NFC", path))
        if not match:
            return None
        values: dict[str, str] = {}
        for name, value in zip(self.names, match.groups(), strict=True):
            values[name] = f"{values[name]}/{value}" if name in values else value
        return values


@functools.lru_cache(maxsize=64)
def compile_pattern(pattern: str) -> PathPattern:
    """Returns the compiled form of a pattern. Raises ValueError if the pattern is not valid."""
    if not pattern or pattern.startswith("/") or pattern.endswith("/") or "://" in pattern:
        raise ValueError("give the path of an image inside the input, such as 'data/{label}/*'")
    if any("**" in part and part != "**" for part in pattern.split("/")):
        raise ValueError("** stands for whole folders, so it must stand alone between slashes")

    tokens = _TOKEN.findall(unicodedata.normalize("NFC", pattern))
    parts = []
    names = []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        if token == "**/":
            parts.append("(?:[^/]+/)*")
        elif token == "**":
            parts.append(".+")
        elif token == "*":
            parts.append("[^/]*")
        elif token in ("{", "}"):
            raise ValueError("a brace has no partner; write a name as in {label}")
        elif token.startswith("{"):
            name = token[1:-1]
            if not name.isidentifier():
                raise ValueError(f"{token} is no name; use letters, digits and _")
            if name in names and name != LABEL:
                raise ValueError(f"{token} occurs twice, which only {{label}} may")
            names.append(name)
            needs_word = name == SPLIT and following.startswith(("{", "*"))
            parts.append(f"({_SPLIT_WORDS})" if needs_word else "([^/]+?)")
        else:
            parts.append(re.escape(token))
    return PathPattern(re.compile("".join(parts), re.DOTALL), tuple(names))


def parse_path_patterns(value: Any) -> tuple[str, ...]:
    """Returns the patterns in a value of --path_pattern. Raises ValueError for an invalid one."""
    if not value:
        return ()
    given = value if isinstance(value, list | tuple) else [value]
    patterns = tuple(str(pattern).removeprefix("./") for pattern in given)
    for pattern in patterns:
        compile_pattern(pattern)
    return patterns


def literal(name: str) -> str:
    """Returns a pattern for a folder's name. Characters with a special meaning become `*`."""
    return re.sub(r"[*{}]+", "*", name)


def names_in(patterns: tuple[str, ...]) -> set[str]:
    """Returns all the names that these patterns have in braces."""
    return {name for pattern in patterns for name in compile_pattern(pattern).names}
