"""Builds a command's argument parser from its options model.

Values stay strings here, because only the model parses and validates them.
"""

import argparse
import re
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from beam_pipeline import stops
from beam_pipeline.config.base import Options, unknown_flag
from beam_pipeline.errors import UsageError

# The words that count as the value of a boolean flag when they follow it.
_BOOLEAN_WORDS = {"true", "false", "yes", "no", "on", "off", "1", "0"}
_COMMON_GROUP_TITLE = "Most used"
# The types of the fields that can hold several paths.
_MULTI_PATH_TYPES = (str | tuple[str, ...], tuple[str, ...])


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)


class FlagParser(argparse.ArgumentParser):
    """An argument parser that has a flag for each field of an options model.

    Args:
        command: The command's name, such as "convert" or "train vae".
        model: The options model.
        about: The description at the top of the help.
        examples: The example commands at the end of the help.
        positional: The names of the fields that are given without a flag, separated by spaces.
        common: The names of the fields that the help shows first, in that order.
    """

    def __init__(
        self,
        command: str,
        model: type[Options],
        about: str,
        examples: str,
        positional: str = "",
        common: Sequence[str] = (),
    ) -> None:
        fields = model.flags()
        positional_names = positional.split()
        required = []
        for name, field in fields.items():
            if not field.is_required():
                continue
            if name in positional_names:
                required.append(metavar(field))
            else:
                required.append(f"--{name} {metavar(field)}")
        super().__init__(
            usage=" ".join(["shardwright", command, *required, "[options]"]),
            description=about,
            epilog=f"examples:\n{examples}",
            formatter_class=_HelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._command = command
        self._fields = fields
        self._positional = positional_names
        # The sections of the help, by title.
        self.groups: dict[str, Any] = {}
        for name in dict.fromkeys([*common, *fields]):
            title = _COMMON_GROUP_TITLE if name in common else group(fields[name])
            self._add_field(name, fields[name], title, name in self._positional)

    def _add_field(self, name: str, field: FieldInfo, title: str, positional: bool) -> None:
        """Adds an option's flag or positional argument to the help group `title`."""
        if title not in self.groups:
            self.groups[title] = self.add_argument_group(title)
        text = meaning(field)
        settings: dict[str, Any] = {"help": text.replace("%", "%%"), "metavar": metavar(field)}
        if positional:
            self.groups[title].add_argument(name, nargs="?", **settings)
        elif field.annotation is bool:
            self.groups[title].add_argument(f"--{name}", nargs="?", **settings)
        elif name in stops.REPEATABLE and field.annotation in _MULTI_PATH_TYPES:
            self.groups[title].add_argument(f"--{name}", action="append", **settings)
        else:
            self.groups[title].add_argument(f"--{name}", **settings)

    def split(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the values of this command's own flags, and all other arguments."""
        namespace, others = self.parse_known_args(self._normalize(arguments))
        values = dict(vars(namespace))
        for name, value in vars(namespace).items():
            # A repeatable flag that was given once has a plain value.
            if isinstance(value, list) and len(value) == 1:
                values[name] = value[0]
        return values, others

    def _normalize(self, arguments: Sequence[str]) -> list[str]:
        """Returns the arguments with this command's flags in a form that argparse reads rightly."""
        normalized: list[str] = []
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
            flag, equals, value = argument.partition("=")
            name = flag[2:].replace("-", "_")
            if flag.startswith("--") and name in self._fields:
                argument = f"--{name}{equals}{value}"
                # A boolean flag without a value must not swallow the folder that follows it.
                if (
                    self._is_boolean(name)
                    and not equals
                    and following.lower() not in _BOOLEAN_WORDS
                ):
                    argument += "=true"
            # argparse would take a value such as -1000,400 for a flag, so it is joined to its flag.
            is_negative_number = re.match(r"-\.?\d", argument)
            if is_negative_number and normalized and normalized[-1][2:] in self._fields:
                normalized[-1] += f"={argument}"
            else:
                normalized.append(argument)
        return normalized

    def _is_boolean(self, name: str) -> bool:
        return name in self._fields and self._fields[name].annotation is bool

    def parse_values(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Returns the values of the flags, for a command that passes nothing on to Beam.

        It records the command, and raises UsageError for an unknown or a missing argument.
        """
        values, others = self.split(arguments)
        if others and others[0].startswith("-"):
            name = others[0].lstrip("-").partition("=")[0]
            raise UsageError(unknown_flag(name, self._fields))
        if others:
            self.error(f"{others[0]!r} belongs to no option")
        for name in self._positional:
            if name not in values:
                self.error(f"{metavar(self._fields[name])} is missing")
        self.record_command(values, self._positional)
        return values

    def record_command(
        self, values: dict[str, Any], positional: Sequence[str], beam_flags: Sequence[str] = ()
    ) -> None:
        """Records what the user typed, so that a stop can print complete commands."""
        typed = dict(values)
        for name, value in values.items():
            if value == "true" and self._is_boolean(name):
                typed[name] = True
        command = stops.Command(self._command, typed, tuple(positional), tuple(beam_flags))
        stops.set_command(command)

    def error(self, message: str) -> NoReturn:
        """Raises UsageError, where argparse would print the message and exit."""
        raise UsageError(f"{message}. See `shardwright {self._command} --help`.")


def _help_metadata(field: FieldInfo) -> dict[str, Any]:
    assert isinstance(field.json_schema_extra, dict), "define fields with config.base.group"
    return field.json_schema_extra


def group(field: FieldInfo) -> str:
    """Returns the title of the help section that lists the option."""
    return _help_metadata(field)["group"]


def meaning(field: FieldInfo) -> str:
    """Returns the option's help text, followed by its default unless that is None or False."""
    description = field.description or ""
    if field.is_required() or field.default is None or field.default is False:
        return description
    default = "true" if field.default is True else field.default
    return f"{description} Default: {default}."


def choices(annotation: Any) -> list[str]:
    """Returns the values of every `Literal` inside a type annotation, as strings."""
    if typing.get_origin(annotation) is typing.Literal:
        return [str(value) for value in typing.get_args(annotation)]
    nested_choices = []
    for inner_type in typing.get_args(annotation):
        nested_choices += choices(inner_type)
    return nested_choices


def metavar(field: FieldInfo) -> str:
    """Returns the placeholder for the option's value in the help, such as PATH, jpeg|png or N."""
    if field.annotation is bool:
        return "true|false"
    return _help_metadata(field)["metavar"] or "|".join(choices(field.annotation)) or "N"
