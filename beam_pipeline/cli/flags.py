"""Flags from an options model. Values stay strings here: the model alone parses them."""

import argparse
import re
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from beam_pipeline import stops
from beam_pipeline.config.base import Options, unknown_flag
from beam_pipeline.errors import UsageError

_TRUTHS = {"true", "false", "yes", "no", "on", "off", "1", "0"}
_COMMON = "Most used"
_SEVERAL_PATHS = (str | tuple[str, ...], tuple[str, ...])


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)


class FlagParser(argparse.ArgumentParser):
    """`positional` names the fields that are given without a flag, parted by spaces.

    `common` names those that the help shows first, in that order.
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
        required = [
            metavar(field) if name in positional.split() else f"--{name} {metavar(field)}"
            for name, field in fields.items()
            if field.is_required()
        ]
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
        self._positional = positional.split()
        self.groups: dict[str, Any] = {}
        for name in dict.fromkeys([*common, *fields]):
            title = _COMMON if name in common else group(fields[name])
            self._add_field(name, fields[name], title, name in self._positional)

    def _add_field(self, name: str, field: FieldInfo, title: str, positional: bool) -> None:
        if title not in self.groups:
            self.groups[title] = self.add_argument_group(title)
        text = meaning(field)
        settings: dict[str, Any] = {"help": text.replace("%", "%%"), "metavar": metavar(field)}
        if positional:
            self.groups[title].add_argument(name, nargs="?", **settings)
        elif field.annotation is bool:
            self.groups[title].add_argument(f"--{name}", nargs="?", **settings)
        elif name in stops.REPEATABLE and field.annotation in _SEVERAL_PATHS:
            self.groups[title].add_argument(f"--{name}", action="append", **settings)
        else:
            self.groups[title].add_argument(f"--{name}", **settings)

    def split(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """The values of this command's own flags, and the arguments that are not its own."""
        spelt: list[str] = []
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
            flag, equals, value = argument.partition("=")
            name = flag[2:].replace("-", "_")
            if flag.startswith("--") and (field := self._fields.get(name)):
                argument = f"--{name}{equals}{value}"
                # A bare switch must not swallow the folder that follows it.
                if field.annotation is bool and not equals and following.lower() not in _TRUTHS:
                    argument += "=true"
            # argparse would take a value such as -1000,400 for a flag.
            if re.match(r"-\.?\d", argument) and spelt and spelt[-1][2:] in self._fields:
                spelt[-1] += f"={argument}"
            else:
                spelt.append(argument)
        values, others = self.parse_known_args(spelt)
        lone = {k: v[0] for k, v in vars(values).items() if isinstance(v, list) and not v[1:]}
        return vars(values) | lone, others

    def values(self, arguments: Sequence[str]) -> dict[str, Any]:
        """For commands that pass nothing on to Beam."""
        values, others = self.split(arguments)
        if others and others[0].startswith("-"):
            name = others[0].lstrip("-").partition("=")[0]
            raise UsageError(unknown_flag(name, self._fields))
        if others:
            self.error(f"{others[0]!r} belongs to no option")
        for name in (name for name in self._positional if name not in values):
            self.error(f"{metavar(self._fields[name])} is missing")
        self.note_command(values, self._positional)
        return values

    def note_command(
        self, values: dict[str, Any], positional: Sequence[str], beam_flags: Sequence[str] = ()
    ) -> None:
        """Keeps what the user typed, so that a stop can print complete commands."""
        typed = dict(values)
        for name, value in values.items():
            if value == "true" and name in self._fields and self._fields[name].annotation is bool:
                typed[name] = True
        command = stops.Command(self._command, typed, tuple(positional), tuple(beam_flags))
        stops.set_command(command)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `shardwright {self._command} --help`.")


def _extra(field: FieldInfo) -> dict[str, Any]:
    assert isinstance(field.json_schema_extra, dict), "define fields with config.base.group"
    return field.json_schema_extra


def group(field: FieldInfo) -> str:
    return _extra(field)["group"]


def meaning(field: FieldInfo) -> str:
    default = field.default
    shown = not field.is_required() and default is not None and default is not False
    return (field.description or "") + (f" Default: {default}." if shown else "")


def choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [str(value) for value in typing.get_args(annotation)]
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def metavar(field: FieldInfo) -> str:
    if field.annotation is bool:
        return "true|false"
    return _extra(field)["metavar"] or "|".join(choices(field.annotation)) or "N"
