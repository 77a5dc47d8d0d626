"""Runs a graph through a job service: Prism's, Flink's, Spark's, or one at a `--job_endpoint`."""

import contextlib
import functools
import os
import signal
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions, PortableOptions

from beam_pipeline.errors import RUN_AGAIN, ShardwrightError, UsageError
from beam_pipeline.pipeline.failures import expected_failure, has_traceback, last_exception

# Beam would wait five minutes for a service that does not answer.
_SECONDS_TO_CONNECT = 10
_BUILD_PRISM = f"go install github.com/apache/beam/sdks/v2/go/cmd/prism@v{beam.__version__}"
# For each runner that starts its own service: the flag that names the program, and how to get it.
_PROGRAMS = {
    "PrismRunner": ("prism_location", f"Build Prism with `{_BUILD_PRISM}`"),
    "FlinkRunner": ("flink_job_server_jar", "Install Java, fetch Beam's job server for Flink"),
    "SparkRunner": ("spark_job_server_jar", "Install Java, fetch Beam's job server for Spark"),
}


@contextlib.contextmanager
def run_and_wait(pipeline: beam.Pipeline) -> Iterator[Any]:
    """Runs the pipeline, and gives the result of the successful job to the `with` block.

    A service that was started for the job stops when the block ends. An interrupt cancels the
    job. A failure is raised as a ShardwrightError, unless it is a bug in a step.
    """
    runner = pipeline.runner
    with contextlib.ExitStack() as stack:
        # For this run, the runner connects to its service through `_connect`.
        connect = functools.partial(_connect, runner, runner.create_job_service, stack)
        runner.create_job_service = connect
        stack.callback(delattr, runner, "create_job_service")
        try:
            result = pipeline.run()
            _wait_or_cancel(result)
        except (RuntimeError, grpc.RpcError) as error:
            failure = expected_failure(error) or _runner_failure(error, pipeline.options)
            if failure:
                raise failure from None
            raise
        yield result


def _wait_or_cancel(result: Any) -> None:
    """Waits for the job to finish. On Ctrl-C, it tries to cancel the job and raises again."""
    try:
        result.wait_until_finish()
    except KeyboardInterrupt:
        with contextlib.suppress(Exception):
            result.cancel()
        raise


def _connect(
    runner: Any, original_connect: Any, stack: contextlib.ExitStack, options: PipelineOptions
) -> Any:
    """Returns Beam's handle for the job service, and starts the service if no endpoint is given."""
    given = options.get_all_options(drop_default=True)
    endpoint = given.get("job_endpoint")
    if endpoint:
        if endpoint != "embed":
            _check_endpoint(endpoint, given.get("job_server_timeout", _SECONDS_TO_CONNECT))
        handle = original_connect(options)
    else:
        service = _start_service(runner, options, given, stack)
        handle = runner.create_job_service_handle(service, options)
    original_run = handle.run

    def run_without_deadline(preparation: str) -> Any:
        # Beam applies --job_server_timeout to the stream of job states too. That would end every
        # job that takes longer.
        handle.timeout = None
        return original_run(preparation)

    handle.run = run_without_deadline
    return handle


def _check_endpoint(endpoint: str, seconds: int) -> None:
    """Raises ShardwrightError if nothing answers at the endpoint within this many seconds."""
    with grpc.insecure_channel(endpoint) as channel:
        ready = grpc.channel_ready_future(channel)
        try:
            ready.result(seconds)
        except grpc.FutureTimeoutError:
            ready.cancel()
            raise ShardwrightError(
                f"No job service answered at {endpoint} within {seconds} s.\n"
                "Start it, or correct --job_endpoint. --job_server_timeout waits longer."
            ) from None


def _start_service(
    runner: Any, options: PipelineOptions, given: dict[str, Any], stack: contextlib.ExitStack
) -> Any:
    """Starts and returns the runner's own job service, which stops when `stack` closes."""
    name = type(runner).__name__
    if name == "PortableRunner":
        raise UsageError(f"{name} needs a --job_endpoint.\nAdd one, or use --runner PrismRunner.")
    flag, advice = _PROGRAMS.get(name, ("job_endpoint", "Start the job service"))
    fix = f"{advice}, and name it with --{flag}."
    program = given.get(flag)
    if program and "://" not in program and not os.path.isfile(program):
        raise UsageError(f"--{flag} {program} is not a file.\n{fix}")
    # The service stops with this run, so no other pipeline may share it.
    options.view_as(DebugOptions).add_experiment("disable_prism_server_singleton")
    interrupt_handler = signal.getsignal(signal.SIGINT)
    try:
        server = runner.default_job_server(options)
        stack.callback(server.stop)
        service = server.start()
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ShardwrightError(f"{name} cannot start its job service: {cause}.\n{fix}") from None
    # Beam installs its own handler for Ctrl-C and never removes it. That handler would stop the
    # service before the job is cancelled.
    if interrupt_handler is not None and signal.getsignal(signal.SIGINT) is not interrupt_handler:
        signal.signal(signal.SIGINT, interrupt_handler)
    return service


def _runner_failure(error: Exception, options: PipelineOptions) -> ShardwrightError | None:
    """Explains a failure of the service or a worker. Returns None for a bug in a step.

    The caller raises a bug unchanged, so that it keeps its traceback.
    """
    if isinstance(error, grpc.Call):
        portable = options.view_as(PortableOptions)
        about_workers = ""
        if portable.environment_type == "EXTERNAL" and portable.environment_config:
            about_workers = f", and can reach the workers at {portable.environment_config}"
        return ShardwrightError(
            f"The job service failed or went away: {error.details() or error.code().name}\n"
            f"Check that it is running and has enough memory{about_workers}. {RUN_AGAIN}"
        )
    exception = last_exception(str(error))
    if exception.startswith("ModuleNotFoundError"):
        return ShardwrightError(
            f"A worker lacks a package: {exception.partition(': ')[2]}.\n"
            "Install this version of Shardwright, with the same extras, where the workers run."
        )
    if has_traceback(str(error)):
        return None
    # Prism may append a dump of the stage and a Go stack trace.
    first_line = exception.partition("\n")[0]
    cause = first_line.partition(", stage: ")[0]
    return ShardwrightError(
        f"The runner abandoned the job: {cause}\n"
        f"A worker could not be reached or has died, perhaps for lack of memory. {RUN_AGAIN}"
    )
