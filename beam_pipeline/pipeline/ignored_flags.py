"""Warns about flags that the chosen runner ignores.

Beam accepts the flags of every runner, and says nothing about those that have no effect.
"""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from apache_beam.options import pipeline_options as groups
from apache_beam.options.pipeline_options import PipelineOptions

from beam_pipeline.errors import UsageError
from beam_pipeline.pipeline import runners

_log = logging.getLogger(__name__)


def _flags(*option_classes: type[PipelineOptions]) -> set[str]:
    """Returns the names of all options that these option classes of Beam define."""
    names = set()
    for option_class in option_classes:
        names |= runners.names_in(option_class)
    return names


# Beam defines these among Dataflow's options, but they have an effect elsewhere too.
_SHARED_WITH_DATAFLOW = {
    # Our storage code reads these.
    *runners.CREDENTIAL_FLAGS,
    # Any worker in a process of its own reads these.
    "job_name",
    "sdk_container_image",
    "max_cache_memory_usage_mb",
    "default_sdk_harness_log_level",
    "sdk_harness_log_level_overrides",
    "element_processing_timeout_minutes",
}
_DATAFLOW_FLAGS = _flags(groups.GoogleCloudOptions, groups.WorkerOptions) - _SHARED_WITH_DATAFLOW
_REMOTE_WORKER_FLAGS = {"setup_file", "requirements_file", "extra_packages", "sdk_container_image"}
_REMOTE_WORKER_FLAGS |= _flags(groups.PortableOptions) - {"job_endpoint"}
_JOB_SERVICE_FLAGS = _flags(groups.JobServerOptions) | {"job_endpoint"}
_FILE_SYSTEM_FLAGS = _flags(groups.S3Options, groups.AzureOptions, groups.HadoopFileSystemOptions)


class _Rule(NamedTuple):
    flags: set[str]
    # Whether this run reads the flags.
    are_read: bool
    # What to tell a user who gave one of the flags in vain.
    advice: str


def warn(options: PipelineOptions, workers: int | None) -> None:
    """Logs a warning for each group of given flags that this run ignores.

    `workers` is the value of our own --workers. Raises UsageError for a flag of Beam's file
    systems, because ignoring one would not be safe.
    """
    runner = runners.name_of(options)
    given = options.get_all_options(drop_default=True)
    is_local = runner == runners.LOCAL
    is_dataflow = runner == "dataflow"
    is_in_memory = is_local and not runners.starts_workers_here(options)
    has_one_beam_worker = is_local and "direct_num_workers" not in given
    starts_prism = runner == "prism" and "job_endpoint" not in given
    has_job_service = not (is_local or is_dataflow)
    _refuse_file_system_flags(given)
    may_use_flink = runner in ("flink", "portable")
    may_use_spark = runner in ("spark", "portable")
    rules = [
        _Rule(_DATAFLOW_FLAGS, is_dataflow, "Only --runner DataflowRunner reads such flags."),
        _Rule(_REMOTE_WORKER_FLAGS, not is_local, "A local run has no remote workers to set up."),
        _Rule(_JOB_SERVICE_FLAGS, has_job_service, "This runner does not use a job service."),
        _Rule(_flags(groups.DirectOptions), is_local, "Only a local run reads such flags."),
        _Rule(_flags(groups.PrismRunnerOptions), starts_prism, "This run does not start Prism."),
        _Rule(_flags(groups.FlinkRunnerOptions), may_use_flink, "Only Flink reads such flags."),
        _Rule(_flags(groups.SparkRunnerOptions), may_use_spark, "Only Spark reads such flags."),
        _Rule(
            {"direct_num_workers"},
            not is_in_memory,
            "That flag leaves the run on one core. Use --workers instead.",
        ),
        _Rule({"workers"}, not is_dataflow, "On Dataflow, use --max_num_workers instead."),
        _Rule(
            {"workers"},
            has_one_beam_worker or is_dataflow,
            "With these options, Beam decides how many workers there are.",
        ),
    ]
    given_names = set(given)
    if workers:
        given_names.add("workers")
    for rule in rules:
        ignored = sorted(rule.flags & given_names)
        if ignored and not rule.are_read:
            listed = ", ".join(f"--{name}" for name in ignored)
            _log.warning("This run ignores %s. %s", listed, rule.advice)


def _refuse_file_system_flags(given: Iterable[str]) -> None:
    """Raises UsageError for a flag that configures Beam's own access to storage.

    If such a flag were ignored, the run would use another store or account than the user meant.
    The flag could also put secret keys into a job's options.
    """
    for name in sorted(given):
        if name in _FILE_SYSTEM_FLAGS or name.startswith("aws_"):
            raise UsageError(
                f"--{name} is for Beam's own file systems, which are not used.\n"
                "Drop it. For S3, set the AWS_ variables, or a profile in ~/.aws."
            )
