"""Submits a graph to Dataflow, and follows the job until it ends."""

import contextlib
import logging
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.runners.runner import PipelineState
from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError

from beam_pipeline.errors import RUN_AGAIN, ShardwrightError
from beam_pipeline.pipeline import counters, failures
from beam_pipeline.pipeline.dataflow import machines
from beam_pipeline.progress import Progress
from beam_pipeline.sample import hashing
from beam_pipeline.storage import advice, credentials, gcs_errors

_log = logging.getLogger(__name__)
POLL_SECONDS = 10.0
# The reason for a failure can arrive about 30 s after the job's state says that it failed.
_POLLS_FOR_A_REASON = 5
_MAX_MESSAGE_PAGES = 20
_MAX_WARNINGS = 10
_MAX_WARNING_LENGTH = 400
# How much of the output folder's name goes into a job's name.
_MAX_FOLDER_NAME_LENGTH = 40
# What a request to the Dataflow service can raise.
_SERVICE_FAILURES = (exceptions.GoogleAPIError, GoogleAuthError, OSError)


class JobError(ShardwrightError):
    """The error for a job that Dataflow refused, or that did not finish."""


@dataclass(frozen=True)
class DataflowJob:
    """A job that was submitted to Dataflow."""

    id: str
    project: str
    region: str

    @property
    def url(self) -> str:
        """Returns the address of the job's page in the Google Cloud console."""
        jobs = "https://console.cloud.google.com/dataflow/jobs"
        return f"{jobs}/{self.region}/{self.id}?project={self.project}"

    @property
    def cancel_command(self) -> str:
        """Returns the gcloud command that cancels the job."""
        return (
            f"gcloud dataflow jobs cancel {self.id} --project {self.project} --region {self.region}"
        )


def job_name(output: str) -> str:
    """Returns the default name of a job, which is always the same for one output.

    Dataflow refuses a second running job of the same name, so the work is not done twice at once.
    """
    folder_name = output.rpartition("/")[2].lower()
    slug = re.sub("[^a-z0-9]+", "-", folder_name)[:_MAX_FOLDER_NAME_LENGTH].strip("-")
    words = ["shardwright", slug, hashing.digest(output)[:8]]
    return "-".join(word for word in words if word)


def submit(pipeline: beam.Pipeline) -> "Watch | None":
    """Submits the pipeline, and returns a `Watch` on its job.

    Returns None for a dry run or a template, which create no job. Raises JobError if Dataflow
    refuses the job.
    """
    cloud = pipeline.options.view_as(GoogleCloudOptions)
    machines.set_defaults(pipeline.options)
    with _explaining_refusal(cloud):
        result = pipeline.run()
    if not getattr(result, "has_job", False):
        return None
    job = DataflowJob(result.job_id(), cloud.project, cloud.region)
    _log.info("Submitted job %s.\n%s", job.id, job.url)
    return Watch(job, result, pipeline.runner.dataflow_client)


@contextlib.contextmanager
def _explaining_refusal(cloud: GoogleCloudOptions) -> Iterator[None]:
    """Turns the errors of submitting a job into a JobError that suggests a fix."""
    from apache_beam.runners.dataflow.internal.apiclient import DataflowJobAlreadyExistsError

    try:
        yield
    except (exceptions.Conflict, DataflowJobAlreadyExistsError):
        raise JobError(
            f"A job named {cloud.job_name} is still running in {cloud.project}.\n"
            "Wait for it, cancel it, or choose another --job_name."
        ) from None
    except _SERVICE_FAILURES as error:
        reason = getattr(error, "message", error)
        raise JobError(f"Cannot submit the job: {reason}\n{_suggest_fix(error, cloud)}") from None


def _suggest_fix(error: Exception, cloud: GoogleCloudOptions) -> str:
    """Returns the advice to show the user for an error from Google Cloud."""
    if isinstance(error, exceptions.Unauthorized | GoogleAuthError):
        return credentials.current().fix()
    if "requester pays" in str(error):
        return "Beam names no project to pay. Choose another bucket for --temp_location."
    fix = gcs_errors.fix_beyond_roles(str(error))
    if fix:
        return fix
    if isinstance(error, exceptions.Forbidden):
        return (
            f"Run `gcloud services enable dataflow.googleapis.com --project {cloud.project}`, and "
            "give your account roles/dataflow.developer, and roles/iam.serviceAccountUser on the "
            "workers' account."
        )
    if isinstance(error, exceptions.ClientError) and advice.is_lasting(error.code or 0):
        return "Check --project, --region and the worker options."
    if "Could not upload" in str(error):
        return "Beam needs roles/storage.objectUser and roles/storage.bucketViewer on that bucket."
    return advice.AFTER_AN_OUTAGE


class Watch:
    """Follows a submitted job, and reports its progress, warnings and failure.

    Beam's own `wait_until_finish` shows no progress, and ends in a traceback if the job fails.
    """

    def __init__(self, job: DataflowJob, result: Any, client: Any) -> None:
        self.job = job
        self._result = result
        self._client = client
        self._counts: Counter[str] = Counter()
        self._warned: set[str] = set()

    def wait(self, progress: Progress | None) -> Counter[str]:
        """Waits for the job to succeed, and returns the values of our counters by name.

        Raises a worker's own ShardwrightError if the job failed with one, and otherwise JobError
        if the job did not succeed or cannot be reached. An interrupt leaves the job running.
        """
        try:
            state = self._follow(progress)
            if state != PipelineState.DONE:
                raise self._failure(state)
        except KeyboardInterrupt:
            _log.warning("The job is still running. To stop it:\n%s", self.job.cancel_command)
            raise
        except _SERVICE_FAILURES as error:
            raise JobError(
                f"Lost contact with the job, which may still be running: {error}\n"
                f"See {self.job.url}"
            ) from None
        return self._counts

    def _follow(self, progress: Progress | None) -> str:
        """Polls the job until it ends, and returns its final state."""
        previous = None
        while True:
            state = self._result.state
            # The job runs on even if its counters or messages cannot be read, so keep waiting.
            with contextlib.suppress(*_SERVICE_FAILURES):
                self._show_progress(progress)
            if PipelineState.is_terminal(state):
                return state
            if state != previous and state != PipelineState.UNKNOWN:
                _log.info("The job is %s.", state.lower().replace("_", " "))
            previous = state
            with contextlib.suppress(*_SERVICE_FAILURES):
                self._show_warnings()
            time.sleep(POLL_SECONDS)

    def _show_progress(self, progress: Progress | None) -> None:
        """Reads the job's counters, logs the total once it is known, and calls `progress`."""
        before = self._counts
        # The union keeps the larger of two values, so progress never goes backwards.
        self._counts = before | self._read_counters()
        total = self._counts[counters.IMAGES_TO_DO]
        if total and not before[counters.IMAGES_TO_DO]:
            _log.info("The job has %s images to do.", f"{total:,}")
        if total and progress:
            progress(min(total, self._counts[counters.IMAGES_DONE]), total)

    def _read_counters(self) -> Counter[str]:
        """Returns the current values of our counters.

        Dataflow reports a counter as committed, as tentative, or as both. Beam's own query
        requires both, so this takes the larger of the values that are there.
        """
        committed: Counter[str] = Counter()
        tentative: Counter[str] = Counter()
        for metric in self._client.get_job_metrics(self.job.id).metrics:
            context = metric.name.context
            if context.get("namespace") == counters.NAMESPACE and metric.scalar:
                counts = tentative if context.get("tentative") == "true" else committed
                counts[metric.name.name] += int(metric.scalar)
        return committed | tentative

    def _show_warnings(self) -> None:
        """Logs new warnings. A job that lacks quota or machines would otherwise just seem slow."""
        if len(self._warned) >= _MAX_WARNINGS:
            return
        for message in self._messages("JOB_MESSAGE_WARNING", pages=1):
            first_line = failures.last_exception(message).partition("\n")[0]
            line = first_line[:_MAX_WARNING_LENGTH]
            if line not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(line)
                _log.warning("Dataflow says: %s", line)

    def _messages(self, importance: str, pages: int) -> Iterator[str]:
        """Yields the job's message texts of at least this importance, up to `pages` pages."""
        token = None
        for _ in range(pages):
            messages, token = self._client.list_messages(
                self.job.id, page_token=token, minimum_importance=importance
            )
            yield from (message.message_text for message in messages)
            if not token:
                return

    def _failure(self, state: str) -> ShardwrightError:
        """Returns the error to raise for a job that ended in a state other than DONE."""
        if state != PipelineState.FAILED:
            return JobError(f"The job was {state.lower()}: {self.job.url}\n{RUN_AGAIN}")
        reports = self._error_reports()
        # Take the last traceback. Earlier ones may be from attempts whose retry succeeded.
        report = next(filter(failures.has_traceback, reversed(reports)), reports[0])
        expected = failures.failure_in(report)
        if expected:
            return expected
        cause = failures.last_exception(report)
        if "No module named 'beam_pipeline" in cause:
            fix = "Install Shardwright in the --sdk_container_image, or drop that flag."
        else:
            fix = f"The workers' logs are at {self.job.url}"
        return JobError(f"The job failed: {cause}\n{fix}")

    def _error_reports(self) -> list[str]:
        """Polls for the job's error messages, and returns them, or one line that says none came."""
        for _ in range(_POLLS_FOR_A_REASON):
            reports = list(self._messages("JOB_MESSAGE_ERROR", _MAX_MESSAGE_PAGES))
            if reports:
                return reports
            time.sleep(POLL_SECONDS)
        return ["Dataflow gave no reason."]
