"""What the option models of all commands share."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from beam_pipeline.errors import UsageError


def group(title: str) -> Callable[..., Any]:
    """Makes the fields that `--help` shows under one title."""

    def option(default: Any, description: str, *, metavar: str = "", **limits: Any) -> Any:
        """Give the default as a user would type it, or `...` if the option is required."""
        extra: dict[str, Any] = {"group": title, "metavar": metavar}
        return Field(default, description=description, json_schema_extra=extra, **limits)

    return option


def unknown_flag(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Unknown option --{name}. " + (
        f"Did you mean --{close[0]}?" if close else "See --help."
    )


class Options(BaseModel):
    """Frozen, and happy with a string for every value, because that is all a template passes."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            lines = dict.fromkeys(map(self._explain, error.errors()))
            raise UsageError("\n".join(lines)) from None

    @classmethod
    def flags(cls) -> dict[str, FieldInfo]:
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def taken_from(cls, values: dict[str, Any]) -> Self:
        """Removes its own options from the values."""
        return cls(**{name: values.pop(name) for name in cls.flags() if name in values})

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return unknown_flag(name, cls.flags())
        if problem["type"] == "missing":
            return f"--{name} is required. {cls.flags()[name].description}"
        message = message.replace("Input should", "it must")
        return f"--{name} cannot be {problem['input']!r}: {message}."
