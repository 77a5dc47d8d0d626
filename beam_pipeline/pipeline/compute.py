"""The graph that runs a model over a data set, for `attach` and `features`.

Beam carries only tasks and their small results. Workers read the records and write the model's
outputs directly in storage. That is why the graph does not use `RunInference`, whose inputs and
outputs are Beam elements.
"""

import uuid
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import apache_beam as beam

from beam_pipeline.computing.stage import Staging, Work
from beam_pipeline.pipeline import counters, progress_markers, runners, steps
from beam_pipeline.pipeline.relay import Relay
from beam_pipeline.pipeline.steps import ANYWHERE, Outputs


class _Planned(NamedTuple):
    work: Work
    # The number of records in all tasks.
    total: int


def add_steps(pipeline: beam.Pipeline, plan: Callable[[], Work], progress: Relay) -> None:
    """Adds the steps of the work that `plan` returns. A worker calls `plan`, not this process.

    `progress` is sent the number of newly finished records, and the total.
    """
    is_local = runners.is_one_process(pipeline.options)
    has_live_counters = runners.is_dataflow(pipeline.options)
    planned = steps.once(pipeline, "Plan", _plan, plan, is_local, tags=["tasks", "planned"])
    work = steps.only_value(planned["planned"])
    computed = steps.for_each_shuffled(
        planned["tasks"], "Compute", _compute, work, progress, has_live_counters, tags=["results"]
    )
    results = steps.all_items(computed["results"])
    stagings = steps.once(pipeline, "Gather", _gather, work, results, tags=["stagings"])
    staged = steps.for_each_shuffled(stagings["stagings"], "Stage", _stage, tags=["staged"])
    all_staged = steps.all_values(staged["staged"])
    steps.once(pipeline, "Publish", _publish, work, all_staged, tags=["nothing"])


def _plan(plan: Callable[[], Work], is_local: bool) -> Outputs:
    work = plan()
    total = 0
    for task in work.tasks(is_local):
        total += len(task)
        yield "tasks", ANYWHERE, task
    counters.add(counters.IMAGES_TO_DO, total)
    yield "planned", _Planned(work, total)


def _compute(task: Sized, planned: _Planned, progress: Relay, has_live_counters: bool) -> Outputs:
    work, total = planned

    def advance(records: int) -> None:
        counters.add(counters.IMAGES_DONE, records)
        progress.send(records, total)

    yield "results", work.compute(task, advance)
    if not progress.is_connected and not has_live_counters:
        progress_markers.write(work.transaction, uuid.uuid4().hex, len(task), total)


def _gather(planned: _Planned, results: list[Any]) -> Outputs:
    # This empty piece makes `Publish` wait for `Compute`, even if there is nothing to stage.
    yield "stagings", ANYWHERE, list
    for staging in planned.work.stagings(results):
        yield "stagings", ANYWHERE, staging


def _stage(staging: Staging) -> Outputs:
    yield "staged", staging()


def _publish(planned: _Planned, staged: Iterator[list[Any]]) -> None:
    images = planned.work.finish([item for items in staged for item in items], planned.total)
    counters.add(counters.IMAGES_PUBLISHED, images)
