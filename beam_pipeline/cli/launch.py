"""Runs `convert` or `attach` in a flex template's launcher, with the flags that Dataflow passes."""

import logging
import os
from collections.abc import Sequence

from beam_pipeline import stops
from beam_pipeline.api.attach import attach
from beam_pipeline.api.convert import convert
from beam_pipeline.cli.convert import config_parser
from beam_pipeline.cli.flags import FlagParser
from beam_pipeline.config.attach import AttachOptions
from beam_pipeline.errors import ShardwrightError, UsageError
from beam_pipeline.imports import is_installed
from beam_pipeline.pipeline import runners
from beam_pipeline.tools.text import printable

_log = logging.getLogger(__name__)
# The Dockerfile sets this environment variable to the name of the container image.
_IMAGE_VARIABLE = "SHARDWRIGHT_IMAGE"


def main(arguments: Sequence[str]) -> int:
    """Validates the options, stages the pipeline graph, and returns an exit status.

    The Dataflow service starts the job afterwards.
    """
    logging.basicConfig(level=logging.INFO)
    try:
        with stops.completing():
            _launch(arguments)
    except ShardwrightError as error:
        _log.error("%s", printable(error.message))
        return error.exit_status
    return 0


def _launch(arguments: Sequence[str]) -> None:
    """Runs a command with a template's arguments, which may hold blank or unknown flags."""
    # A form field that was left blank can arrive as `--name=`.
    filled_in = [argument for argument in arguments if not _is_blank_flag(argument)]
    # Only the template of `attach` has this parameter, and there it is required.
    is_attach = any(argument.partition("=")[0] == "--folder" for argument in filled_in)
    if is_attach:
        parser = FlagParser("attach", AttachOptions, "", "")
    else:
        parser = config_parser("convert", "", "")
    values, beam_flags = parser.split(filled_in)
    has_own_image = any(flag.startswith("--sdk_container_image") for flag in beam_flags)
    # Workers use the launcher's container image only if a flag tells them to.
    container_image = os.environ.get(_IMAGE_VARIABLE)
    if container_image and not has_own_image:
        beam_flags.append(f"--sdk_container_image={container_image}")
        if "backbone" in values and not is_installed("keras"):
            raise UsageError(
                f"The image {container_image} has no Keras, so its workers cannot run a backbone.\n"
                "Build the template with templates/build.sh --attach."
            )
    # Unknown flags are allowed, because the service adds its own and may add more at any time.
    options = runners.beam_options(beam_flags, strict=False)
    positional = ["folder"] if is_attach else []
    parser.record_command(values, positional, runners.flags_to_run_again(options))
    if is_attach:
        attach(beam_args=options, **values)
    else:
        convert(beam_args=options, **values)


def _is_blank_flag(argument: str) -> bool:
    name, equals, value = argument.partition("=")
    return name.startswith("--") and equals == "=" and not value
