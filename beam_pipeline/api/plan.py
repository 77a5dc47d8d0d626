"""`beam_pipeline.plan`"""

import dataclasses
import tempfile
import time
from typing import Any

from beam_pipeline.api.arguments import BeamArguments, Inputs, Path, handling
from beam_pipeline.config.views import EncodeOptions, WriteOptions
from beam_pipeline.dataset import commits
from beam_pipeline.pipeline.plan import read_metadata
from beam_pipeline.stops import StopError
from beam_pipeline.tools.estimate import Estimate, estimate
from beam_pipeline.tools.plan_warnings import add_warnings
from beam_pipeline.writing import settle
from beam_pipeline.writing.update import Update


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
        for is_glance in (not needs_all, False):
            config = request.config.unpacking_to(unpacked, is_glance)
            found = read_metadata(config, request.beam, with_units=last is not None)
            if found["sampler"].can_draw:
                break
        units, base, foreseen = (found.pop(name, None) for name in ("units", "base", "foreseen"))
        survey, schema, findings = found.pop("survey"), found["schema"], found["findings"]
        views = config.view(WriteOptions), config.view(EncodeOptions)
        settled = settle.settle(*views, survey, schema, findings, base and base.stats)
        chosen = {name: getattr(settled.stored, name) for name in ("value_range", "mask_values")}
        config = config.model_copy(update=chosen)
        planned = estimate(config, **found, listing_seconds=time.monotonic() - started)
        wanted = dataclasses.replace(planned.wanted(units), is_misread=settled.is_misread)
        update = Update.of(base, wanted, 0) if base else None
        if update:
            planned.take_base_into_account(update, foreseen)
        add_warnings(planned, last, wanted, update)
        try:
            settle.ask(settled, survey, schema, findings)
        except StopError as error:
            warning = f"convert would stop: {error.message}"
            if warning not in planned.warnings:
                planned.warnings.append(warning)
            planned.would_fail = True
        return planned
