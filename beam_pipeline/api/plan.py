"""`beam_pipeline.plan`"""

import os
import sys
import time
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions

from beam_pipeline.api.arguments import BeamArguments, Path, handling
from beam_pipeline.config.convert import Config
from beam_pipeline.encoding.pool import usable_cores
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.pipeline.plan import survey_input
from beam_pipeline.tools.estimate import Estimate, estimate
from beam_pipeline.tools.plan_warnings import find_warnings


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
        return _plan(request.config, request.beam)


def _plan(config: Config, beam_options: PipelineOptions) -> Estimate:
    started = time.monotonic()
    survey, schema, notes = survey_input(config, beam_options)
    # A large run decodes few records again for its statistics, so the sample must not either.
    recipe = EncodeSpec(config, schema, audit_every=sys.maxsize)
    cores = min(config.workers or usable_cores(), usable_cores())
    planned = estimate(survey, recipe, notes, cores, time.monotonic() - started)
    planned.warnings = list(find_warnings(planned))
    return planned
