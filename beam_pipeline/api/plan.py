"""`beam_pipeline.plan`"""

import time
from typing import Any

from beam_pipeline.api.arguments import BeamArguments, Path, handling
from beam_pipeline.dataset import commits
from beam_pipeline.pipeline.plan import read_metadata
from beam_pipeline.tools.estimate import Estimate, estimate
from beam_pipeline.tools.plan_warnings import add_warnings
from beam_pipeline.writing.update import Update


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
    with handling(input, output, beam_args, options, "plan") as request:
        config, started = request.config, time.monotonic()
        last = commits.last(config.output)
        found = read_metadata(config, request.beam, with_units=last is not None)
        units, base, foreseen = (found.pop(name, None) for name in ("units", "base", "foreseen"))
        planned = estimate(config, **found, listing_seconds=time.monotonic() - started)
        wanted = planned.wanted(units)
        update = Update.of(base, wanted, 0) if base else None
        if update:
            planned.take_base_into_account(update, foreseen)
        add_warnings(planned, last, wanted, update)
        return planned
