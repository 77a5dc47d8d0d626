"""What a flex template's launcher runs: `convert`, with the flags that Dataflow passes."""

import logging
import os
from collections.abc import Sequence

from beam_pipeline import stops
from beam_pipeline.api.convert import convert
from beam_pipeline.cli.convert import config_parser
from beam_pipeline.errors import ShardwrightError
from beam_pipeline.pipeline import runners
from beam_pipeline.tools.text import printable

_log = logging.getLogger(__name__)
# The Dockerfile sets it to the image's own name.
_IMAGE_VARIABLE = "SHARDWRIGHT_IMAGE"


def main(arguments: Sequence[str]) -> int:
    """Validates, stages the graph and returns an exit status. The service then starts the job."""
    logging.basicConfig(level=logging.INFO)
    try:
        with stops.completing():
            _launch(arguments)
    except ShardwrightError as error:
        _log.error("%s", printable(error.message))
        return error.exit_status
    return 0


def _launch(arguments: Sequence[str]) -> None:
    # A form field that was left blank can arrive as `--name=`.
    given = [flag for flag in arguments if not (flag.startswith("--") and _is_blank(flag))]
    parser = config_parser("convert", "", "")
    values, beam_flags = parser.split(given)
    # Workers use this image only if told to. A later flag wins.
    if image := os.environ.get(_IMAGE_VARIABLE):
        beam_flags.insert(0, f"--sdk_container_image={image}")
    # The service adds flags of its own, and may add more at any time.
    options = runners.beam_options(beam_flags, strict=False)
    parser.note_command(values, (), runners.flags_to_run_again(options))
    convert(beam_args=options, **values)


def _is_blank(flag: str) -> bool:
    return flag.partition("=")[1:] == ("=", "")
