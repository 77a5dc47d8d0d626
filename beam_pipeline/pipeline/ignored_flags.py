"""Beam takes every runner's flags, and says nothing of those that the chosen one does not read."""

import logging
from collections.abc import Iterable

from apache_beam.options import pipeline_options as beams
from apache_beam.options.pipeline_options import PipelineOptions

from beam_pipeline.errors import UsageError
from beam_pipeline.pipeline import runners

_log = logging.getLogger(__name__)


def _flags(*groups: type[PipelineOptions]) -> set[str]:
    return {name for group in groups for name in runners.names_in(group)}


# Buckets read the first, and any worker in a process of its own the others.
_NOT_DATAFLOWS_ALONE = {
    *runners.CREDENTIAL_FLAGS,
    "job_name",
    "sdk_container_image",
    "max_cache_memory_usage_mb",
    "default_sdk_harness_log_level",
    "sdk_harness_log_level_overrides",
    "element_processing_timeout_minutes",
}
_OF_DATAFLOW = _flags(beams.GoogleCloudOptions, beams.WorkerOptions) - _NOT_DATAFLOWS_ALONE
_OF_REMOTE_WORKERS = {"setup_file", "requirements_file", "extra_packages", "sdk_container_image"}
_OF_REMOTE_WORKERS |= _flags(beams.PortableOptions) - {"job_endpoint"}
_OF_SERVICES = _flags(beams.JobServerOptions) | {"job_endpoint"}
_OF_FILE_SYSTEMS = _flags(beams.S3Options, beams.AzureOptions, beams.HadoopFileSystemOptions)


def warn(options: PipelineOptions, workers: int | None) -> None:
    runner, given = runners.name_of(options), options.get_all_options(drop_default=True)
    is_local, is_dataflow = runner == runners.LOCAL, runner == "dataflow"
    is_in_memory = is_local and not runners.starts_workers_here(options)
    is_alone = is_local and "direct_num_workers" not in given
    starts_prism = runner == "prism" and "job_endpoint" not in given
    _refuse_storage_flags(given)
    # Some flags, whether this run reads them, and what to say if not.
    rules = [
        (_OF_DATAFLOW, is_dataflow, "That is for --runner DataflowRunner."),
        (_OF_REMOTE_WORKERS, not is_local, "That is for the workers of another --runner."),
        (_OF_SERVICES, not (is_local or is_dataflow), "That is for a runner with a job service."),
        (_flags(beams.DirectOptions), is_local, "That is for a run with no --runner."),
        (_flags(beams.PrismRunnerOptions), starts_prism, "That is for starting PrismRunner."),
        (_flags(beams.FlinkRunnerOptions), runner in ("flink", "portable"), "That is for Flink."),
        (_flags(beams.SparkRunnerOptions), runner in ("spark", "portable"), "That is for Spark."),
        ({"direct_num_workers"}, not is_in_memory, "It leaves the run on one core; use --workers."),
        ({"workers"}, not is_dataflow, "Dataflow's flag is --max_num_workers."),
        ({"workers"}, is_alone or is_dataflow, "Here Beam decides how many workers there are."),
    ]
    named = given.keys() | ({"workers"} if workers else set())
    for flags, are_read, advice in rules:
        if not are_read and (ignored := sorted(flags & named)):
            _log.warning("This run ignores %s. %s", ", ".join(f"--{n}" for n in ignored), advice)


def _refuse_storage_flags(given: Iterable[str]) -> None:
    """Ignored, they would leave the run on another store or account, and put keys into a job."""
    for name in sorted(given):
        if name in _OF_FILE_SYSTEMS or name.startswith("aws_"):
            raise UsageError(
                f"--{name} is for Beam's own file systems, which are not used.\n"
                "Drop it. For S3, set the AWS_ variables, or a profile in ~/.aws."
            )
