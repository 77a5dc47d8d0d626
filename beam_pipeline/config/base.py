"""Defines the base class of the option models, and the way to declare an option."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from beam_pipeline.errors import UsageError

# The help texts of flags that several commands take.
ACCEPT_HELP = (
    "Go on in spite of these stops. A stop is an error that asks you to choose, and its message "
    "gives the name to pass here."
)
HOSTS_HELP = (
    "Make the number of shards in each split a multiple of this, so that this many TPU hosts can "
    "each read the same number."
)
POOLING_HELP = (
    "How much of the backbone's feature map to store. none keeps the whole map, and avg keeps only "
    "its mean over all positions."
)


def group(title: str) -> Callable[..., Any]:
    """Returns a function that declares options which `--help` lists under this title."""

    def option(default: Any, description: str, *, metavar: str = "", **limits: Any) -> Any:
        """Returns a pydantic field. Give the default as a user would type it, or `...` for none."""
        extra: dict[str, Any] = {"group": title, "metavar": metavar}
        return Field(default, description=description, json_schema_extra=extra, **limits)

    return option


def unknown_flag(name: str, known: Iterable[str]) -> str:
    """Returns the error message for an unknown flag, which suggests the closest known flag."""
    matches = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean --{matches[0]}?" if matches else "See --help."
    return f"Unknown option --{name}. {hint}"


class Options(BaseModel):
    """A frozen, validated set of options. Invalid values raise UsageError.

    Every option accepts a string, because a Dataflow template can pass nothing else.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            lines = dict.fromkeys(map(self._explain, error.errors()))
            raise UsageError("\n".join(lines)) from None

    @classmethod
    def flags(cls) -> dict[str, FieldInfo]:
        """Returns the fields by the names of their flags, without the leading dashes."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def pop_from(cls, values: dict[str, Any]) -> Self:
        """Removes this model's options from `values`, and returns the model built from them."""
        return cls(**{name: values.pop(name) for name in cls.flags() if name in values})

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        """Returns one of pydantic's validation errors as a message that names the flag."""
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
