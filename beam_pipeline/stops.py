"""The one way in which a run stops to ask, where it would otherwise guess or lose data.

Code that finds the problem calls `stop` with what it saw and the ways on. It does not know the
user's command, so each way is first written as `shardwright ... --flag value`. `completing`, which
surrounds every command and API call, then puts the user's own arguments in place of the dots.
The ways travel inside the message, because only text comes back from a worker in another process.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from beam_pipeline.errors import DataError

# What `--accept` takes. docs/stops.md describes each. Data sets record them, so none may go.
NAMES = (
    *("removals", "unmatched_ids", "column_clash"),
    *("similar_classes", "placeholder_class", "unknown_classes", "fractional_classes"),
    *("several_labels", "missing_annotations", "unannotated_images", "unannotated_split"),
    *("unlisted_images", "missing_images", "unread_annotations", "unread_list", "unread_shapes"),
    *("overlapping_splits", "swapped_corners", "unrelated_masks"),
    *("transparency", "first_page", "clipped_values"),
    *("loose_images", "repeated_files", "every_image", "split_names", "missing_shards"),
    *("all_configurations", "worker_credentials"),
    *("preparation", "training_images", "unscored", "lower_score"),
)
# `--accept` settles other stops for a data set's whole life. These are about one run alone.
ASKED_EACH_TIME = ("removals",)

_INCOMPLETE = "    shardwright ..."
_WITHOUT = "(without)"
# These flags are given once for each value. Other lists are one value with commas.
REPEATABLE = ("input", "add")


# The value of each flag, by its name. None takes a flag away, and a list repeats it.
Flags = Mapping[str, str | list[str] | None]


class StopError(DataError):
    """A run stopped to ask. The message says what it saw, and has a command for each way on."""


class Way(NamedTuple):
    """One way on from a stop."""

    # What the user would be choosing, such as "To remove them".
    meaning: str
    # `accept` and `add` extend what the user gave. Any other flag replaces it.
    flags: Flags


def accepting(name: str, meaning: str) -> Way:
    """Returns the way on that overrules the stop of this name."""
    return Way(meaning, {"accept": name})


def stop(seen: str, *ways: Way, advice: str = "") -> StopError:
    """Returns the error to raise. `advice` follows the ways, for what no flag can do."""
    lines = [_as_prose(seen)]
    for way in ways:
        lines.append(f"  {_on_one_line(way.meaning)}:")
        words = [f"{_WITHOUT} --{name}" for name, value in way.flags.items() if value is None]
        for name, value in way.flags.items():
            for each in _as_list(value) if value is not None else ():
                words.append(f"--{name}={shlex.quote(_on_one_line(each))}")
        lines.append(" ".join([_INCOMPLETE, *words]))
    if advice:
        lines.append(_as_prose(advice))
    return StopError(completed("\n".join(lines)))


def _as_prose(text: str) -> str:
    """A file name with a line break in it must not pass for a command of ours."""
    return re.sub(r"\n\s*(?=shardwright )", r"\\n", text)


def _on_one_line(text: str) -> str:
    return text.replace("\n", "\\n")


class Command(NamedTuple):
    """A command as the user gave it, on the command line or as a call in Python."""

    # Such as "convert" or "train classifier".
    name: str
    options: Mapping[str, Any]
    # The options that stand first and without their flag, in order.
    positional: tuple[str, ...] = ()
    beam_flags: tuple[str, ...] = ()

    def with_flags(self, flags: Flags) -> "Command":
        """Returns the command with the flags of a `Way`."""
        options = {**self.options, **flags}
        for name in ("accept", "add"):
            if flags.get(name) and self.options.get(name):
                options[name] = [*_as_list(self.options[name]), *_as_list(flags[name])]
        return self._replace(options=options)

    def as_typed(self) -> "Command":
        """Returns the same command with nothing but text in it, which JSON can hold."""
        options: dict[str, Any] = {}
        for name, value in self.options.items():
            if name in REPEATABLE and isinstance(value, list | tuple):
                options[name] = [_spelled(name, each) for each in value]
            elif value is None or value is True:
                options[name] = value
            else:
                options[name] = _spelled(name, value)
        return self._replace(options=options)

    def __str__(self) -> str:
        options = {name: value for name, value in self.options.items() if value is not None}
        words = ["shardwright", *self.name.split()]
        for name in self.positional:
            if name not in options or _spelled(name, options[name]).startswith("-"):
                break
            words.append(_spelled(name, options.pop(name)))
        for name, value in options.items():
            for each in _as_list(value) if name in REPEATABLE else [value]:
                words += _flag(name, each)
        return shlex.join([*words, *self.beam_flags])


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _flag(name: str, value: Any) -> list[str]:
    if value is True:
        return [f"--{name}"]
    text = _spelled(name, value)
    if not text or text.startswith("-"):
        return [f"--{name}={text}"]
    return [f"--{name}", text]


def _spelled(name: str, value: Any) -> str:
    """Returns a value that was given in Python as it would be typed."""
    if isinstance(value, Mapping):
        sign = ":" if name == "splits" else "="
        return ",".join(f"{key}{sign}{each}" for key, each in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__code__"):
        return f"{value.__code__.co_filename}:{value.__name__}"
    return str(value)


_command: ContextVar[Command | None] = ContextVar("command", default=None)
# A remote worker serves one job, on threads that share no context.
_command_of_job: Command | None = None


def current_command() -> Command | None:
    """Returns the command that is running, if that is known here."""
    return _command.get() or _command_of_job


def set_command(command: Command) -> None:
    """Names the running command, until the surrounding `completing` block ends."""
    _command.set(command)


def set_command_of_job(command: Command) -> None:
    """Names the command for a whole worker process."""
    global _command_of_job
    _command_of_job = command


@contextlib.contextmanager
def completing(command: Command | None = None) -> Iterator[None]:
    """Completes the commands of a stop that is raised inside. An outer block's command wins."""
    token = _command.set(_command.get() or command)
    try:
        yield
    except StopError as error:
        raise StopError(completed(error.message)) from None
    finally:
        _command.reset(token)


def completed(message: str) -> str:
    """Returns a stop's message with the running command's arguments in place of the dots."""
    command = current_command()
    if command is None:
        return message
    lines = message.split("\n")
    for number, line in enumerate(lines):
        if line.startswith(_INCOMPLETE):
            flags = _parse_flags(line.removeprefix(_INCOMPLETE))
            lines[number] = f"    {command.with_flags(flags)}"
    return "\n".join(lines)


def _parse_flags(text: str) -> Flags:
    flags: dict[str, Any] = {}
    for word in shlex.split(text):
        if word == _WITHOUT:
            continue
        name, equals, value = word.removeprefix("--").partition("=")
        if not equals:
            flags[name] = None
        elif name in flags:
            flags[name] = [*_as_list(flags[name]), value]
        else:
            flags[name] = value
    return flags
