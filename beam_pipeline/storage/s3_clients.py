"""Connects to an S3 bucket, and turns the errors of its clients into plain messages.

Two clients share the work. obstore reads and writes, because its requests take little CPU time.
boto3 finds the credentials, and does what obstore cannot: it lists and reads keys of any form, and
it copies an object in parts.
"""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from beam_pipeline.errors import DeniedError, NotFoundError, StorageError
from beam_pipeline.storage import credentials
from beam_pipeline.storage.advice import AFTER_A_REFUSAL, AFTER_AN_OUTAGE, is_lasting

try:
    import boto3
    import botocore.config
    import botocore.exceptions
    import obstore
    from obstore.auth.boto3 import Boto3CredentialProvider
except ImportError:
    raise StorageError("S3 needs the s3 extra.\npip install 'shardwright[s3]'") from None

RETRY: Any = {"max_retries": 20, "retry_timeout": timedelta(seconds=180)}
# boto3 waits up to 20 s between attempts, so it too keeps trying for about three minutes.
_BOTO3_RETRY = {"mode": "standard", "max_attempts": 20}
_CONNECTIONS = 64
# Without this lock, each thread of a pool would log in separately.
_CONNECT_LOCK = threading.Lock()
# boto3 renews temporary keys at least this long before they expire.
_KEY_LIFETIME = timedelta(minutes=10)
_CREDENTIALS_FIX = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE to a profile in ~/.aws, or "
    "AWS_SKIP_SIGNATURE=true for a public bucket."
)
# Maps a pattern in the server's response to the fix. The first match counts.
_FIXES = {
    "NoSuchBucket": "Check the spelling.",
    "InvalidObjectState": "Restore the object from its archive class first.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "ExpiredToken|InvalidToken|InvalidAccessKeyId|SignatureDoesNotMatch": _CREDENTIALS_FIX,
    r"\bRequestTimeout\b|NoSuchUpload": AFTER_AN_OUTAGE,
    r"\b40[13] ": (
        f"Check the account's rights. {_CREDENTIALS_FIX} A requester-pays bucket needs "
        "AWS_REQUEST_PAYER=true."
    ),
    "(?i)redirect|AuthorizationHeaderMalformed": "Set AWS_REGION to the bucket's region.",
    "Could not parse path|empty path segment": "Choose a name without //, . or .. in it.",
}


class Clients(NamedTuple):
    """The two clients of one bucket."""

    # obstore's `S3Store`.
    store: Any
    boto3: Any
    # The keyword arguments that every call of the boto3 client needs.
    bucket_arguments: dict[str, str]


def clients_of(bucket: str) -> Clients:
    """Returns a bucket's clients, which are cached for each process and set of AWS settings."""
    names = [name for name in os.environ if name.startswith(("AWS_", "HOME"))]
    settings = tuple((name, os.environ[name]) for name in names)
    is_anonymous = credentials.current().anonymous or credentials.is_s3_unsigned()
    with _CONNECT_LOCK:
        return _connect(bucket, is_anonymous, settings, os.getpid())


@functools.lru_cache(maxsize=16)
def _connect(bucket: str, is_anonymous: bool, settings: tuple, process_id: int) -> Clients:
    """Returns the clients of a bucket, or raises StorageError if there are no valid credentials.

    `settings` and `process_id` serve only as cache keys. A forked child needs clients of its own,
    because it must not share its parent's sockets.
    """
    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        provider = None if is_anonymous else _credential_provider(session)
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        cause = str(error).strip().rstrip(".")
        raise StorageError(f"Cannot open s3://{bucket}: {cause}.\n{_CREDENTIALS_FIX}") from None
    client = session.client(
        "s3",
        endpoint_url=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT"),
        config=botocore.config.Config(
            signature_version=botocore.UNSIGNED if is_anonymous else None,
            retries=dict(_BOTO3_RETRY),
            max_pool_connections=_CONNECTIONS,
        ),
    )
    endpoint = client.meta.endpoint_url
    config: Any = {
        "skip_signature": is_anonymous,
        "copy_if_not_exists": os.environ.get("AWS_COPY_IF_NOT_EXISTS") or "multipart",
        "region": session.region_name or "us-east-1",
    }
    # obstore knows Amazon's own endpoints, but not a custom endpoint that a profile names.
    if not re.fullmatch(r"https://s3(\.[-\w]+)?\.amazonaws\.com", endpoint):
        config["endpoint"] = endpoint
    store = obstore.store.S3Store(
        bucket,
        config=config,
        client_options={"allow_http": endpoint.startswith("http://"), "timeout": "10min"},
        retry_config=RETRY,
        credential_provider=provider,
    )
    arguments = {"Bucket": bucket}
    if os.environ.get("AWS_REQUEST_PAYER", "").lower() in ("requester", *credentials.TRUE_VALUES):
        arguments["RequestPayer"] = "requester"
    return Clients(store, client, arguments)


def _credential_provider(session: Any) -> Any:
    """Returns a provider that gives obstore the credentials of a boto3 session.

    Raises boto3's error if the credentials are missing or have expired.
    """
    if session.get_credentials() is None:
        raise botocore.exceptions.NoCredentialsError
    provider = Boto3CredentialProvider(session, ttl=_KEY_LIFETIME)
    # Call the provider once, so that an expired login fails here, with boto3's own reason.
    provider()
    return provider


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns a client error in the block into "Cannot <action> <path>", with a reason and a fix.

    Raises NotFoundError for a missing bucket or object, DeniedError for status 403, and
    StorageError for any other failure of either client.
    """
    heading = f"Cannot {action} {path}"
    try:
        yield
    except (FileNotFoundError, obstore.exceptions.NotFoundError) as error:
        raise _not_found_error(heading) from error
    except botocore.exceptions.ClientError as error:
        status = status_of(error)
        code = error.response["Error"].get("Code", "")
        # Two kinds of 404 do not mean a missing file: an upload in parts that has expired, and the
        # listing of a bucket that does not exist.
        if status == 404 and code != "NoSuchUpload" and action != "list":
            raise _not_found_error(heading) from error
        reason = error.response["Error"].get("Message") or code
        raise _storage_error(heading, reason, status, f"{status} {code}") from error
    except (obstore.exceptions.BaseError, botocore.exceptions.BotoCoreError, ValueError) as error:
        # These errors give the status and the server's reason only inside their text.
        without_debug_info = str(error).partition("\n\nDebug source")[0]
        text = " ".join(without_debug_info.split())
        status_match = re.search(r"status code: (\d{3})", text)
        status = int(status_match[1]) if status_match else 0
        reason_match = re.search("<Message>(.*?)</Message>", text)
        if not reason_match:
            reason_match = re.search("code: (.*?):", text)
        reason = reason_match[1] if reason_match else text
        raise _storage_error(heading, reason, status, text) from error


def status_of(error: Exception) -> int:
    """Returns the HTTP status of a boto3 client error, or 0 for any other error."""
    if isinstance(error, botocore.exceptions.ClientError):
        return error.response["ResponseMetadata"]["HTTPStatusCode"]
    return 0


def _not_found_error(heading: str) -> NotFoundError:
    return NotFoundError(f"{heading}: there is no such bucket or object.\nCheck the spelling.")


def _storage_error(heading: str, reason: str, status: int, response_text: str) -> StorageError:
    error_class = DeniedError if status == 403 else StorageError
    return error_class(f"{heading}: {reason.rstrip('.')}.\n{_fix(status, response_text)}")


def _fix(status: int, response_text: str) -> str:
    """Returns the advice for a failed request, chosen by the response's text or else its status."""
    for pattern, fix in _FIXES.items():
        if re.search(pattern, response_text):
            return fix
    return AFTER_A_REFUSAL if is_lasting(status) else AFTER_AN_OUTAGE
