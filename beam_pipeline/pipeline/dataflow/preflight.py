"""What can be known to fail before a Dataflow job costs anything."""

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
# A list of names is a tuple. As one string, it is the file that holds them.
_PATH_KINDS = {"PATH", "DIR", "FILE", "NAMES", "PAIRS"}


def check_options(config: Config, options: PipelineOptions) -> None:
    """Makes no request."""
    cloud, workers = options.view_as(GoogleCloudOptions), options.view_as(WorkerOptions)
    for flag, path in [*_paths(config), *_beam_folders(options).items()]:
        if not storage.is_remote(path):
            raise UsageError(
                f"--{flag} {path} is on this machine, where Dataflow's workers cannot reach it.\n"
                "Give a gs:// address. `gcloud storage cp --recursive` uploads a folder."
            )
    _check_s3(config, has_own_image=bool(workers.sdk_container_image))
    if not cloud.project:
        raise UsageError("Dataflow needs a project to bill.\nAdd --project PROJECT_ID.")
    for each in config.inputs:
        _check_beam_folders(_beam_folders(options), each)
    if options.view_as(StandardOptions).streaming:
        raise UsageError("A conversion is a batch job.\nDrop --streaming.")
    if workers.use_public_ips is False and not workers.sdk_container_image:
        _log.warning(
            "Workers install their libraries at start-up. With no public address they need "
            "Cloud NAT for that, or else an --sdk_container_image."
        )


def _check_s3(config: Config, has_own_image: bool) -> None:
    """Everyone who can see a job can read its options, so no key is sent to the workers."""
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
    # With none, or with a bare bucket, Beam would create a bucket of its own.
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
    """Without any, Beam would retry for half a minute and then go on anonymously."""
    account = credentials.current()
    try:
        account.credentials()
    except DefaultCredentialsError:
        raise StorageError(
            f"Cannot submit a job: there are no Google Cloud credentials.\n{account.fix()}"
        ) from None


def check_storage(config: Config, options: PipelineOptions) -> None:
    with _as_the_submitter(options):
        for flag, path in _paths(config):
            if flag != "output":
                _check_exists(flag, path)
        # Other images show only once the job has listed them. Other options show now.
        wanted, last = config.view(WriteOptions), commits.last(config.output)
        overwrite.check(
            config.output,
            last,
            lambda _, stats: identity.other_option(wanted, stats),
            config.overwrite,
            is_base=wanted.is_in_place,
        )
        if config.base and not wanted.is_in_place:
            read_base_stats(config.base)
        storage.delete(_probe(storage.join(config.output, layout.WORK)))
        for probe in map(_probe, set(_beam_folders(options).values())):
            # Nothing else is deleted there. In the bucket that the service makes for a template's
            # files, the workers' account can only create and read.
            with contextlib.suppress(DeniedError):
                storage.delete(probe)


def _probe(folder: str) -> str:
    storage.write(path := storage.join(folder, f"preflight-{uuid.uuid4().hex}"), b"", replace=True)
    return path


@contextlib.contextmanager
def _as_the_submitter(options: PipelineOptions) -> Iterator[None]:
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
    """Every option that names a file or a folder."""
    kinds: dict[str, Any] = {
        flag: field.json_schema_extra for flag, field in Config.flags().items()
    }
    given = [("input", each) for each in config.inputs] + [p for p in config if p[0] != "input"]
    return [
        (flag, value)
        for flag, value in given
        if isinstance(value, str) and kinds[flag]["metavar"] in _PATH_KINDS
    ]


def _beam_folders(options: PipelineOptions) -> dict[str, str]:
    cloud = options.view_as(GoogleCloudOptions)
    flags = ("temp_location", "staging_location")
    return {flag: path for flag in flags if (path := getattr(cloud, flag))}


def _check_exists(flag: str, path: str) -> None:
    if not (
        storage.stat(path) or any(storage.children(path, 1)) or discovery.archive_at(path, None)
    ):
        raise DataError(f"There is nothing at {path}.\nCheck the spelling of --{flag}.")
