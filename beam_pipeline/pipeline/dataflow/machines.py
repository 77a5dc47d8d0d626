"""Chooses the machine type and the worker limit of a job whose flags leave them open.

Dataflow's own limit allows more workers than a new bucket can serve.
"""

import logging
import re

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    WorkerOptions,
)

_log = logging.getLogger(__name__)
MACHINE_TYPE = "n2d-standard-4"
# With small images, this many vCPUs reach the 5,000 reads a second that a new bucket allows.
MAX_VCPUS = 32
# This is assumed for a machine type whose name gives no count.
_USUAL_VCPUS = 4
# With any of these service options or experiments, the service or the user picks the machine.
_OTHER_CHOICES = ("enable_prime", "worker_accelerator", "min_cpu_platform")


def set_defaults(options: PipelineOptions) -> None:
    """Sets --machine_type and --max_num_workers if the user left them open, and logs the choice."""
    workers = options.view_as(WorkerOptions)
    chosen = []
    if not workers.machine_type and not _is_chosen_otherwise(options):
        workers.machine_type = MACHINE_TYPE
        chosen.append(f"--machine_type {MACHINE_TYPE}")
    if not workers.max_num_workers and workers.autoscaling_algorithm != "NONE":
        worker_limit = MAX_VCPUS // _vcpus(workers.machine_type or "")
        workers.max_num_workers = max(1, worker_limit, workers.num_workers or 0)
        chosen.append(f"--max_num_workers {workers.max_num_workers}")
    if chosen:
        _log.info("By default, the job has %s.", " ".join(chosen))


def _is_chosen_otherwise(options: PipelineOptions) -> bool:
    """Returns whether an option other than --machine_type affects the choice of machine."""
    cloud = options.view_as(GoogleCloudOptions)
    service_options = cloud.dataflow_service_options or []
    experiments = options.view_as(DebugOptions).experiments or []
    return bool(
        cloud.flexrs_goal
        or options.view_as(WorkerOptions).min_cpu_platform
        or options.view_as(StandardOptions).resource_hints
        or any(option.startswith(_OTHER_CHOICES) for option in service_options + experiments)
    )


def _vcpus(machine_type: str) -> int:
    """Returns the number of vCPUs, which is the first number that stands alone in the name.

    Examples are n2-highmem-16, c3-standard-8-lssd and n2-custom-6-3072.
    """
    match = re.search(r"-([1-9]\d*)(-|$)", machine_type)
    return int(match[1]) if match else _USUAL_VCPUS
