"""What a command prints. A function takes these too, so that one file serves both."""

from beam_pipeline.config.base import Options, group

_printing = group("Printing")


class PrintOptions(Options):
    as_json: bool = _printing(
        False,
        "Print the result as one JSON value, and nothing else on standard output.",
        alias="json",
    )
    quiet: bool = _printing(False, "Leave out all but warnings and errors.")
