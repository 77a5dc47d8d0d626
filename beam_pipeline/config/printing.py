"""Defines the options that control what a command prints."""

from beam_pipeline.config.base import Options, group

_printing = group("Printing")


class PrintOptions(Options):
    """The `--json` and `--quiet` options.

    The API functions accept and ignore them, so that one config file serves a command and a call.
    """

    as_json: bool = _printing(
        False,
        "Print the result as one JSON value, and nothing else on standard output.",
        alias="json",
    )
    quiet: bool = _printing(False, "Print only warnings and errors.")
