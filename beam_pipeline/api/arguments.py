"""The arguments that `convert` and `plan` share."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from apache_beam.options.pipeline_options import PipelineOptions

from beam_pipeline.config.convert import Config
from beam_pipeline.config.file import with_config_file
from beam_pipeline.config.printing import PrintOptions
from beam_pipeline.config.submit import SubmitOptions
from beam_pipeline.pipeline import runners

Path = str | os.PathLike[str]
BeamArguments: TypeAlias = Sequence[str] | PipelineOptions


class Request(NamedTuple):
    config: Config
    submit: SubmitOptions
    beam: PipelineOptions


@contextlib.contextmanager
def handling(
    input: Path | None,
    output: Path | None,
    beam_args: BeamArguments,
    options: dict[str, Any],
    defaults: dict[str, Any] | None = None,
) -> Iterator[Request]:
    """The checked arguments. Within it, buckets are opened with the credentials that they name."""
    paths = {name: path for name, path in {"input": input, "output": output}.items() if path}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_root_logger_kept())
        if not isinstance(beam_args, PipelineOptions):
            beam_args = runners.beam_options(beam_args)
        stack.enter_context(runners.credentials_of(beam_args))
        values = (defaults or {}) | with_config_file(options | paths)
        submit = SubmitOptions.taken_from(values)
        PrintOptions.taken_from(values)
        yield Request(Config(**values), submit, beam_args)


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Beam gives it a handler if it has none, and a later `basicConfig` would then do nothing."""
    stand_in = logging.lastResort if not logging.root.handlers else None
    logging.root.addHandler(handler := stand_in or logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
