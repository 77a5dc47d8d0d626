"""Checks for the failures that can be foreseen before a Dataflow job costs anything."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from typing import Any

from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    WorkerOptions,
)
from google.auth.exceptions import DefaultCredentialsError

from beam_pipeline import stops, storage
from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import commits, layout
from beam_pipeline.errors import DataError, DeniedError, StorageError, UsageError
from beam_pipeline.selection.base import read_base_stats
from beam_pipeline.sources.containers.archives import discovery
from beam_pipeline.storage import credentials
from beam_pipeline.writing import identity, overwrite

_log = logging.getLogger(__name__)
# The metavars of the options that can name a file or a folder. NAMES and PAIRS do so only if
# their value is a single string: it is then the path of a file that holds the list.
_PATH_METAVARS = {"PATH", "DIR", "FILE", "NAMES", "PAIRS"}


def check_options(config: Config, options: PipelineOptions) -> None:
    """Raises UsageError or a stop for options that cannot work on Dataflow.

    It makes no network request.
    """
    cloud = options.view_as(GoogleCloudOptions)
    workers = options.view_as(WorkerOptions)
    for flag, path in [*_paths(config), *_beam_folders(options).items()]:
        if not storage.is_remote(path):
            raise UsageError(
                f"--{flag} {path} is on this machine, where Dataflow's workers cannot reach it.\n"
                "Give a gs:// address. `gcloud storage cp --recursive` uploads a folder."
            )
    _check_s3(config, has_own_image=bool(workers.sdk_container_image))
    if not cloud.project:
        raise UsageError("Dataflow needs a project to bill.\nAdd --project PROJECT_ID.")
    for input_path in config.inputs:
        _check_beam_folders(_beam_folders(options), input_path)
    if options.view_as(StandardOptions).streaming:
        raise UsageError("A conversion is a batch job.\nDrop --streaming.")
    if workers.use_public_ips is False and not workers.sdk_container_image:
        _log.warning(
            "Workers install their libraries at start-up. With no public address they need "
            "Cloud NAT for that, or else an --sdk_container_image."
        )


def _check_s3(config: Config, has_own_image: bool) -> None:
    """Raises a stop if the workers would need credentials for S3.

    Everyone who can see a job can read its options, so no key is sent to the workers.
    """
    in_s3 = [path for _, path in _paths(config) if not storage.backend(path).takes_google_accounts]
    if not in_s3 or credentials.is_s3_unsigned() or "worker_credentials" in config.accept:
        return
    ways = []
    if has_own_image:
        meaning = "If the workers' image finds credentials of its own"
        ways.append(stops.accepting("worker_credentials", meaning))
    raise stops.stop(
        f"Dataflow's workers have no credentials for {in_s3[0]}. Yours are never put into a job.",
        *ways,
        advice="Copy the data to gs:// and use that, or convert without --runner, or give an "
        "--sdk_container_image whose ~/.aws/config gets credentials. For a public bucket, set "
        "AWS_SKIP_SIGNATURE=true.",
    )


def _check_beam_folders(folders: dict[str, str], input: str) -> None:
    """Raises UsageError unless Beam has folders in Cloud Storage, all outside the input.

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


def check_storage(config: Config, options: PipelineOptions) -> None:
    """Checks that the inputs exist, and that the output and Beam's folders may be written.

    It writes an empty probe file to each of those folders and deletes it again. The requests use
    the submitter's account, which may differ from the workers' account.
    """
    with _explaining_denial(options):
        for flag, path in _paths(config):
            if flag != "output":
                _check_exists(flag, path)
        # An output that was made with other options is refused here. Whether it was made from
        # other images shows only once the job has listed the input.
        write_options = config.view(WriteOptions)
        overwrite.check(
            config.output,
            commits.last(config.output),
            lambda _, stats: identity.describe_changed_option(write_options, stats),
            config.overwrite,
            is_base=write_options.is_in_place,
        )
        if config.base and not write_options.is_in_place:
            read_base_stats(config.base)
        storage.delete(_write_probe(storage.join(config.output, layout.WORK)))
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


def _paths(config: Config) -> list[tuple[str, str]]:
    """Returns the flag and the path of every option that names a file or a folder."""
    extras: dict[str, Any] = {
        flag: field.json_schema_extra for flag, field in Config.flags().items()
    }
    values = [("input", path) for path in config.inputs]
    values += [(flag, value) for flag, value in config if flag != "input"]
    return [
        (flag, value)
        for flag, value in values
        if isinstance(value, str) and extras[flag]["metavar"] in _PATH_METAVARS
    ]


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
