"""Checks for the failures that can be foreseen before a Dataflow job costs anything."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence

from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    WorkerOptions,
)
from google.auth.exceptions import DefaultCredentialsError

from beam_pipeline import stops, storage
from beam_pipeline.dataset import layout
from beam_pipeline.errors import DataError, DeniedError, StorageError, UsageError
from beam_pipeline.sources.containers.archives import discovery
from beam_pipeline.storage import credentials

_log = logging.getLogger(__name__)
# The flag and the path of each of some files or folders.
_Paths = Sequence[tuple[str, str]]


def check_options(paths: _Paths, accept: Collection[str], options: PipelineOptions) -> None:
    """Raises UsageError or a stop for options that cannot work on Dataflow.

    `paths` are all that the workers read or write, and `accept` is the value of --accept. It makes
    no network request.
    """
    cloud = options.view_as(GoogleCloudOptions)
    workers = options.view_as(WorkerOptions)
    for flag, path in [*paths, *_beam_folders(options).items()]:
        if not storage.is_remote(path):
            raise UsageError(
                f"--{flag} {path} is on this machine, where Dataflow's workers cannot reach it.\n"
                "Give a gs:// address. `gcloud storage cp --recursive` uploads a folder."
            )
    _check_s3(paths, accept, has_own_image=bool(workers.sdk_container_image))
    if not cloud.project:
        raise UsageError("Dataflow needs a project to bill.\nAdd --project PROJECT_ID.")
    inputs = [path for flag, path in paths if flag == "input"]
    _check_beam_folders(_beam_folders(options), inputs)
    if options.view_as(StandardOptions).streaming:
        raise UsageError("This is a batch job.\nDrop --streaming.")
    if workers.use_public_ips is False and not workers.sdk_container_image:
        _log.warning(
            "Workers install their libraries at start-up. With no public address they need "
            "Cloud NAT for that, or else an --sdk_container_image."
        )


def _check_s3(paths: _Paths, accept: Collection[str], has_own_image: bool) -> None:
    """Raises a stop if the workers would need credentials for S3.

    Everyone who can see a job can read its options, so no key is sent to the workers.
    """
    in_s3 = [path for _, path in paths if not storage.backend(path).takes_google_accounts]
    if not in_s3 or credentials.is_s3_unsigned() or "worker_credentials" in accept:
        return
    ways = []
    if has_own_image:
        meaning = "If the workers' image finds credentials of its own"
        ways.append(stops.accepting("worker_credentials", meaning))
    raise stops.stop(
        f"Dataflow's workers have no credentials for {in_s3[0]}. Yours are never put into a job.",
        *ways,
        advice="Copy the data to gs:// and use that, or leave out --runner, or give an "
        "--sdk_container_image whose ~/.aws/config gets credentials. For a public bucket, set "
        "AWS_SKIP_SIGNATURE=true.",
    )


def _check_beam_folders(folders: dict[str, str], inputs: Sequence[str]) -> None:
    """Raises UsageError unless Beam has folders in Cloud Storage, all outside the inputs.

    `folders` has each path by its flag. A whole bucket does not count as a folder.
    """
    # Without a folder, or with a bucket that names no folder, Beam would create its own bucket.
    if not folders:
        raise UsageError(
            "Dataflow needs a folder for its own files.\nAdd --temp_location gs://BUCKET/temp."
        )
    for flag, path in folders.items():
        if not storage.backend(path).takes_google_accounts:
            raise UsageError(f"--{flag} {path} is not in Cloud Storage.\nGive a gs:// address.")
        if path.count("/") < 3:
            raise UsageError(f"--{flag} {path} is a whole bucket.\nName a folder: {path}/temp.")
        for input in inputs:
            if storage.join(path, "").startswith(storage.join(input, "")):
                raise UsageError(
                    f"--{flag} {path} lies in the input, which would then change with every job.\n"
                    f"Choose a folder outside {input}."
                )


def check_credentials() -> None:
    """Raises StorageError if there are no Google Cloud credentials.

    Without this check, Beam would retry for half a minute and then continue anonymously.
    """
    account = credentials.current()
    try:
        account.credentials()
    except DefaultCredentialsError:
        raise StorageError(
            f"Cannot submit a job: there are no Google Cloud credentials.\n{account.fix()}"
        ) from None


def check_storage(
    reads: _Paths, output: str, check_output: Callable[[], object], options: PipelineOptions
) -> None:
    """Checks that the inputs exist, and that the output and Beam's folders may be written.

    It writes an empty probe file to each of those folders and deletes it again. The requests use
    the submitter's account, which may differ from the workers' account.
    """
    with _explaining_denial(options):
        for flag, path in reads:
            _check_exists(flag, path)
        check_output()
        storage.delete(_write_probe(storage.join(output, layout.WORK)))
        for folder in set(_beam_folders(options).values()):
            probe = _write_probe(folder)
            # The job deletes nothing in these folders, so it needs no right to. In the bucket that
            # Dataflow creates for a template's files, the workers can only create and read.
            with contextlib.suppress(DeniedError):
                storage.delete(probe)


def _write_probe(folder: str) -> str:
    """Writes an empty file with a unique name into the folder, and returns its path."""
    path = storage.join(folder, f"preflight-{uuid.uuid4().hex}")
    storage.write(path, b"", replace=True)
    return path


@contextlib.contextmanager
def _explaining_denial(options: PipelineOptions) -> Iterator[None]:
    """Adds to a DeniedError that the check can be skipped if the workers have more rights."""
    try:
        yield
    except DeniedError as error:
        # A template's launcher has the workers' account, so the job would fail as well.
        if options.view_as(GoogleCloudOptions).template_location:
            raise
        raise DeniedError(
            f"{error.message}\nIf the workers' account may do that, pass --preflight=false."
        ) from None


def _beam_folders(options: PipelineOptions) -> dict[str, str]:
    """Returns the folders that are given for Beam's own files, by flag."""
    cloud = options.view_as(GoogleCloudOptions)
    folders = {"temp_location": cloud.temp_location, "staging_location": cloud.staging_location}
    return {flag: path for flag, path in folders.items() if path}


def _check_exists(flag: str, path: str) -> None:
    """Raises DataError unless the path is a file, a folder with content, or in an archive."""
    if storage.stat(path) or any(storage.children(path, 1)) or discovery.archive_at(path, None):
        return
    raise DataError(f"There is nothing at {path}.\nCheck the spelling of --{flag}.")
