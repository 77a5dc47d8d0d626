"""Runs a model over a data set on the chosen runner, for `attach` and `features`."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from beam_pipeline.computing import stage
from beam_pipeline.computing.inference import SharedModel
from beam_pipeline.config.submit import SubmitOptions
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.errors import UsageError
from beam_pipeline.imports import is_installed
from beam_pipeline.progress import Progress, ProgressCounter

if TYPE_CHECKING:
    import apache_beam as beam

    from beam_pipeline.api.arguments import BeamArguments
    from beam_pipeline.api.running import RunResult


class Computation(NamedTuple):
    """A run of a model over a data set, before it is planned."""

    model: SharedModel
    # Takes the model, and returns the planned work. It must be picklable.
    plan: Callable[[SharedModel], stage.Work]
    runs_backbone: bool
    # The flag and the path of the folder to write, and of each file or folder to read.
    output: tuple[str, str]
    reads: Sequence[tuple[str, str]]
    # The folder of the data set whose records the model gets.
    data: str
    # The value of --accept.
    accept: Sequence[str] = ()


class ComputationResult(NamedTuple):
    """How a computation ended."""

    result: "RunResult"
    # The number of images whose outputs were published.
    published: int


def run_computation(
    computation: Computation,
    beam_args: "BeamArguments",
    submit: SubmitOptions,
    progress: Progress | None,
) -> ComputationResult:
    """Runs or submits the computation.

    A machine that is set up only for training has no Beam. It takes the same steps without it.
    """
    try:
        if beam_args or not submit.wait or is_installed("apache_beam"):
            return _run_on_beam(computation, beam_args, submit, progress)
        work = computation.plan(computation.model)
        published = stage.run_without_beam(work, ProgressCounter(progress).advance)
        return ComputationResult(read_stats(computation.output[1]), published)
    finally:
        computation.model.release()


def _run_on_beam(
    computation: Computation,
    beam_args: "BeamArguments",
    submit: SubmitOptions,
    progress: Progress | None,
) -> ComputationResult:
    if not is_installed("apache_beam"):
        raise UsageError(
            "Other runners need Apache Beam, which is not installed.\n"
            "In Shardwright's folder, run: pip install -r requirements/convert.txt"
        )
    from beam_pipeline.api import arguments, running
    from beam_pipeline.pipeline import compute, counters, relay, runners

    # The steps reach the callback only for as long as this relay is referenced.
    report = relay.Relay(ProgressCounter(progress).advance)

    def build(pipeline: "beam.Pipeline", _: Progress | None) -> None:
        runners.equip_workers(pipeline, computation.runs_backbone)
        runners.share_one_process(pipeline.options, computation.runs_backbone)
        compute.add_steps(pipeline, functools.partial(computation.plan, computation.model), report)

    output_flag, output = computation.output
    counter_values: Counter[str] = Counter()
    graph = running.Graph(
        build=build,
        output=output,
        output_flag=output_flag,
        reads=computation.reads,
        check_output=functools.partial(read_stats, computation.data),
        log_outcome=counter_values.update,
        accept=computation.accept,
    )
    with arguments.using_beam(beam_args) as options:
        # One process runs the model on all devices, whatever Beam's own mode would start.
        options, _ = runners.without_multi_processing(options)
        result = running.run_graph(graph, options, submit, progress)
    return ComputationResult(result, counter_values[counters.IMAGES_PUBLISHED])
