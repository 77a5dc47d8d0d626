"""`beam_pipeline.plan`"""

import os
import time
from typing import Any

from beam_pipeline.api.arguments import BeamArguments, Path, handling
from beam_pipeline.dataset import commits
from beam_pipeline.pipeline.plan import read_metadata
from beam_pipeline.tools.estimate import Estimate, estimate
from beam_pipeline.tools.plan_warnings import add_warnings


def plan(
    input: Path | None = None,
    output: Path | None = None,
    *,
    beam_args: BeamArguments = (),
    **options: Any,
) -> Estimate:
    """What `convert` would write, given the same arguments. `output` may be left out.

    It writes nothing, and runs on this machine whatever `beam_args` say.
    """
    with handling(input, output, beam_args, options, {"output": os.devnull}) as request:
        config, started = request.config, time.monotonic()
        last = commits.last(config.output)
        found = read_metadata(config, request.beam, with_units=last is not None)
        units = found.pop("units")
        planned = estimate(config, **found, listing_seconds=time.monotonic() - started)
        add_warnings(planned, last, units)
        return planned
