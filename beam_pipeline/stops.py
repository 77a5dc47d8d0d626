"""Stops a run to ask the user, where the run would otherwise guess or lose data.

Code that finds such a problem raises `stop(...)`, with a description of the problem and the ways
to continue. That code does not know the user's command, so each way is first written as the
placeholder `shardwright ... --flag=value`. The `completing` block, which surrounds every command
and API call, then puts the user's own arguments in place of the dots.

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

# The names that `--accept` takes, which docs/troubleshooting.md describes. Data sets record the
# accepted names, so no name may ever be removed.
NAMES = (
    "removals",
    "unmatched_ids",
    "column_clash",
    "similar_classes",
    "placeholder_class",
    "unknown_classes",
    "fractional_classes",
    "several_labels",
    "missing_annotations",
    "unannotated_images",
    "unannotated_split",
    "unlisted_images",
    "missing_images",
    "unread_annotations",
    "unread_list",
    "unread_shapes",
    "overlapping_splits",
    "swapped_corners",
    "unrelated_masks",
    "transparency",
    "first_page",
    "clipped_values",
    "loose_images",
    "repeated_files",
    "every_image",
    "split_names",
    "missing_shards",
    "all_configurations",
    "worker_credentials",
    "preparation",
    "training_images",
    "unscored",
    "lower_score",
    "class_folders",
    "uneven_splits",
    "similar_images",
)
# Accepting one of these stops holds for one run. Any other stop stays accepted in later updates.
ASKED_EACH_TIME = ("removals",)

# The start of a line whose command still lacks the user's arguments.
_PLACEHOLDER = "    shardwright ..."
# In such a line, this word stands before a flag that must be removed from the user's command.
_WITHOUT = "(without)"
# These flags are given once for each value. Other lists are one value with commas.
REPEATABLE = ("input", "add", "table", "path_pattern")


# The value of each flag, by its name. None removes the flag, and a list repeats it.
Flags = Mapping[str, str | list[str] | None]


class StopError(DataError):
    """A run stopped to ask the user.

    The message describes the problem, and has a command for each way to continue.
    """


class Way(NamedTuple):
    """One way to continue after a stop: a description and the flags that it changes."""

    # What the user would be choosing, such as "To remove them".
    meaning: str
    # `accept` and `add` extend the user's value. Any other flag replaces the user's value.
    flags: Flags


def accepting(name: str, meaning: str) -> Way:
    """Returns the way to continue that overrules the stop `name` with `--accept`."""
    return Way(meaning, {"accept": name})


def stop(seen: str, *ways: Way, advice: str = "") -> StopError:
    """Returns the error that stops a run, for the caller to raise.

    Args:
        seen: A description of the problem.
        *ways: The ways to continue. The message shows a command for each.
        advice: Text that follows the ways, for a fix that no flag can make.
    """
    lines = [_escape_fake_commands(seen)]
    for way in ways:
        lines.append(f"  {_escape_newlines(way.meaning)}:")
        lines.append(_placeholder_line(way.flags))
    if advice:
        lines.append(_escape_fake_commands(advice))
    return StopError(complete_commands("\n".join(lines)))


def _placeholder_line(flags: Flags) -> str:
    """Returns a way's command without the user's arguments. `_parse_flags` reads the flags back."""
    removals = []
    settings = []
    for name, value in flags.items():
        if value is None:
            removals.append(f"{_WITHOUT} --{name}")
            continue
        for item in _as_list(value):
            settings.append(f"--{name}={shlex.quote(_escape_newlines(item))}")
    return " ".join([_PLACEHOLDER, *removals, *settings])


def _escape_fake_commands(text: str) -> str:
    """Escapes line breaks before "shardwright", so that a file name cannot pose as a command."""
    return re.sub(r"\n\s*(?=shardwright )", r"\\n", text)


def _escape_newlines(text: str) -> str:
    return text.replace("\n", "\\n")


class Command(NamedTuple):
    """A command as the user gave it, on the command line or as a call in Python."""

    # Such as "convert" or "train classifier".
    name: str
    options: Mapping[str, Any]
    # The names of the options that are written first and without their flag, in order.
    positional: tuple[str, ...] = ()
    beam_flags: tuple[str, ...] = ()

    def with_flags(self, flags: Flags) -> "Command":
        """Returns a copy of the command with the flags of a `Way` applied."""
        options = {**self.options, **flags}
        for name in ("accept", "add"):
            if flags.get(name) and self.options.get(name):
                options[name] = [*_as_list(self.options[name]), *_as_list(flags[name])]
        return self._replace(options=options)

    def as_typed(self) -> "Command":
        """Returns a copy whose values are written as on a command line, which JSON can hold."""
        options: dict[str, Any] = {}
        for name, value in self.options.items():
            if name in REPEATABLE and isinstance(value, list | tuple):
                options[name] = [_format_value(name, item) for item in value]
            elif value is None or value is True:
                options[name] = value
            else:
                options[name] = _format_value(name, value)
        return self._replace(options=options)

    def __str__(self) -> str:
        """Returns the command line, quoted for a shell."""
        options = {name: value for name, value in self.options.items() if value is not None}
        words = ["shardwright", *self.name.split()]
        for name in self.positional:
            # A value that starts with a dash needs its flag, and so do all values after it.
            if name not in options or _format_value(name, options[name]).startswith("-"):
                break
            words.append(_format_value(name, options.pop(name)))
        for name, value in options.items():
            items = _as_list(value) if name in REPEATABLE else [value]
            for item in items:
                words += _flag_words(name, item)
        return shlex.join([*words, *self.beam_flags])


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _flag_words(name: str, value: Any) -> list[str]:
    if value is True:
        return [f"--{name}"]
    text = _format_value(name, value)
    if not text or text.startswith("-"):
        return [f"--{name}={text}"]
    return [f"--{name}", text]


def _format_value(name: str, value: Any) -> str:
    """Returns a Python value as it would be typed on the command line."""
    if isinstance(value, Mapping):
        separator = ":" if name == "splits" else "="
        return ",".join(f"{key}{separator}{item}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__code__"):
        return f"{value.__code__.co_filename}:{value.__name__}"
    return str(value)


_command: ContextVar[Command | None] = ContextVar("command", default=None)
# A remote worker's threads share no context. The worker serves one job, so a global is enough.
_command_of_job: Command | None = None


def current_command() -> Command | None:
    """Returns the command that is running, or None if this thread or process does not know it."""
    return _command.get() or _command_of_job


def set_command(command: Command) -> None:
    """Records the running command, until the surrounding `completing` block ends."""
    _command.set(command)


def set_command_of_job(command: Command) -> None:
    """Records the job's command for all threads of a worker process."""
    global _command_of_job
    _command_of_job = command


@contextlib.contextmanager
def completing(command: Command | None = None) -> Iterator[None]:
    """Fills the user's arguments into the commands of any stop that is raised inside the block.

    `command` becomes the running command, unless an outer block has already recorded one.
    """
    token = _command.set(_command.get() or command)
    try:
        yield
    except StopError as error:
        raise StopError(complete_commands(error.message)) from None
    finally:
        _command.reset(token)


def complete_commands(message: str) -> str:
    """Returns a stop's message with the running command's arguments in place of the dots.

    The message is returned unchanged if the running command is unknown.
    """
    command = current_command()
    if command is None:
        return message
    lines = message.split("\n")
    for number, line in enumerate(lines):
        if line.startswith(_PLACEHOLDER):
            flags = _parse_flags(line.removeprefix(_PLACEHOLDER))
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
