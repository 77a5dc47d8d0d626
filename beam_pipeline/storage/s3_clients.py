"""Connects to an S3 bucket, and explains what its clients raise.

Two clients share the work. obstore reads and writes, because a request costs it little CPU time.
boto3 finds the credentials, and does what obstore cannot: it handles any key, and copies in parts.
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
# With boto3's waits of up to 20 s, these take about three minutes too.
_BOTO3_RETRY = {"mode": "standard", "max_attempts": 20}
_CONNECTIONS = 64
# Or each thread of a pool would log in by itself.
_CONNECTING = threading.Lock()
# boto3 renews temporary keys at least this long before they expire.
_KEYS_LAST = timedelta(minutes=10)
_GIVE_KEYS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE to a profile in ~/.aws, or "
    "AWS_SKIP_SIGNATURE=true for a public bucket."
)
_FIXES = {
    "NoSuchBucket": "Check the spelling.",
    "InvalidObjectState": "Restore the object from its archive class first.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "ExpiredToken|InvalidToken|InvalidAccessKeyId|SignatureDoesNotMatch": _GIVE_KEYS,
    r"\bRequestTimeout\b|NoSuchUpload": AFTER_AN_OUTAGE,
    r"\b40[13] ": (
        f"Check the account's rights. {_GIVE_KEYS} A requester-pays bucket needs "
        "AWS_REQUEST_PAYER=true."
    ),
    "(?i)redirect|AuthorizationHeaderMalformed": "Set AWS_REGION to the bucket's region.",
    "Could not parse path|empty path segment": "Choose a name without //, . or .. in it.",
}


class Clients(NamedTuple):
    """The two clients of one bucket."""

    store: Any
    boto3: Any
    # The arguments that every call of the boto3 client needs.
    bucket: dict[str, str]


def clients_of(bucket: str) -> Clients:
    """Returns the clients for the settings that this process has now."""
    names = [name for name in os.environ if name.startswith(("AWS_", "HOME"))]
    settings = tuple((name, os.environ[name]) for name in names)
    is_anonymous = credentials.current().anonymous or credentials.is_s3_unsigned()
    with _CONNECTING:
        return _connect(bucket, is_anonymous, settings, os.getpid())


@functools.lru_cache(maxsize=16)
def _connect(bucket: str, is_anonymous: bool, settings: tuple, process: int) -> Clients:
    """The last arguments only key the cache. A forked child must not share its parent's sockets."""
    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        provider = None if is_anonymous else _credential_provider(session)
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        cause = str(error).strip().rstrip(".")
        raise StorageError(f"Cannot open s3://{bucket}: {cause}.\n{_GIVE_KEYS}") from None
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
    # obstore knows Amazon's own addresses, but not one that a profile names.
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
    if os.environ.get("AWS_REQUEST_PAYER", "").lower() in ("requester", *credentials.TRUTHS):
        arguments["RequestPayer"] = "requester"
    return Clients(store, client, arguments)


def _credential_provider(session: Any) -> Any:
    if session.get_credentials() is None:
        raise botocore.exceptions.NoCredentialsError
    provider = Boto3CredentialProvider(session, ttl=_KEYS_LAST)
    # An expired login fails here, with boto3's own reason.
    provider()
    return provider


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns a failure of either client into the server's own reason, and the fix for that."""
    cannot = f"Cannot {action} {path}"
    try:
        yield
    except (FileNotFoundError, obstore.exceptions.NotFoundError) as error:
        raise _not_found(cannot) from error
    except botocore.exceptions.ClientError as error:
        status, code = status_of(error), error.response["Error"].get("Code", "")
        # An upload in parts that has expired is no missing file, and nor is a bucket in a listing.
        if status == 404 and code != "NoSuchUpload" and action != "list":
            raise _not_found(cannot) from error
        reason = error.response["Error"].get("Message") or code
        raise _failure(cannot, reason, status, f"{status} {code}") from error
    except (obstore.exceptions.BaseError, botocore.exceptions.BotoCoreError, ValueError) as error:
        text = " ".join(str(error).partition("\n\nDebug source")[0].split())
        found = re.search(r"status code: (\d{3})", text)
        said = re.search("<Message>(.*?)</Message>", text) or re.search("code: (.*?):", text)
        reason = said[1] if said else text
        raise _failure(cannot, reason, int(found[1]) if found else 0, text) from error


def status_of(error: Exception) -> int:
    """Returns the HTTP status of one of boto3's errors, or 0."""
    if isinstance(error, botocore.exceptions.ClientError):
        return error.response["ResponseMetadata"]["HTTPStatusCode"]
    return 0


def _not_found(cannot: str) -> NotFoundError:
    return NotFoundError(f"{cannot}: there is no such bucket or object.\nCheck the spelling.")


def _failure(cannot: str, reason: str, status: int, answer: str) -> StorageError:
    otherwise = AFTER_A_REFUSAL if is_lasting(status) else AFTER_AN_OUTAGE
    fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, answer)), otherwise)
    kind = DeniedError if status == 403 else StorageError
    return kind(f"{cannot}: {reason.rstrip('.')}.\n{fix}")
