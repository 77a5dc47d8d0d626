"""`beam_pipeline.plan`"""

import tempfile
import time
from typing import Any

from beam_pipeline.api.arguments import BeamArguments, Inputs, Path, handling
from beam_pipeline.dataset import commits
from beam_pipeline.pipeline.plan import read_metadata
from beam_pipeline.tools.estimate import Estimate, estimate
from beam_pipeline.tools.plan_warnings import add_warnings


def plan(
    input: Inputs | None = None,
    output: Path | None = None,
    *,
    beam_args: BeamArguments = (),
    **options: Any,
) -> Estimate:
    """What `convert` would write, given the same arguments. `output` may be left out.

    It writes nothing, and runs on this machine whatever `beam_args` say.
    """
    with (
        handling(input, output, beam_args, options, "plan") as request,
        tempfile.TemporaryDirectory(prefix="shardwright-") as unpacked,
    ):
        started, last = time.monotonic(), commits.last(request.config.output)
        # Comparing with a data set takes every picture, and so does a sample with its masks.
        needs_all = bool(last or request.config.base or request.config.class_masks)
        needs_all = needs_all or request.config.value_range == "auto"
        for is_preview in (not needs_all, False):
            config = request.config.unpacking_to(unpacked, is_preview)
            decision, forecast, difference = read_metadata(config, request.beam, last is not None)
            if decision.measures.sampler.can_draw:
                break
        planned = estimate(config, decision, forecast, time.monotonic() - started)
        add_warnings(planned, decision, last, difference)
        return planned
