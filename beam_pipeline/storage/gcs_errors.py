"""Turns a failure of Google's client into an error that gives the server's reason and a fix."""

import contextlib
import html
import re
from collections.abc import Iterator

import requests
import urllib3
from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from beam_pipeline.errors import DeniedError, NotFoundError, StorageError
from beam_pipeline.storage import credentials
from beam_pipeline.storage.advice import AFTER_A_REFUSAL, AFTER_AN_OUTAGE, is_lasting

_CLIENT_ERRORS = (
    exceptions.GoogleAPIError,
    auth_exceptions.GoogleAuthError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    ConnectionError,
    DataCorruption,
    InvalidResponse,
)
_CREDENTIAL_ERRORS = (
    exceptions.Unauthorized,
    auth_exceptions.DefaultCredentialsError,
    auth_exceptions.RefreshError,
)
_MAX_REASON_LENGTH = 500
# Maps a pattern in the server's reason to the fix. No role on the bucket cures these refusals.
_FIXES = {
    r"scope\(s\)|authentication scopes|^Insufficient Permission": (
        "The credentials' scopes forbid this, whatever roles the account has. A VM's default "
        "scopes allow only reading. "
        "Stop the VM and run `gcloud compute instances set-service-account VM --scopes "
        "cloud-platform`, or run `gcloud auth application-default login`."
    ),
    "requester.pays": (
        f"Name the project that pays: set {credentials.BILLING_VARIABLE}=PROJECT, or the "
        "template's parameter billing_project."
    ),
    r"serviceusage\.services\.use": (
        "Give the account roles/serviceusage.serviceUsageConsumer on the project that pays."
    ),
    "(user project|project specified).* invalid": f"Check {credentials.BILLING_VARIABLE}.",
    "billing account": "Turn on billing for that project.",
    "organization's policy": "Run inside the project's VPC Service Controls perimeter.",
    "retention policy|(based|temporary) hold": (
        "A conversion deletes its work files. Write to a bucket without retention or holds."
    ),
}


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns a client error in the block into "Cannot <action> <path>", with a reason and a fix.

    Raises NotFoundError for a missing bucket or object, DeniedError for status 403, and
    StorageError for any other failure of the client.
    """
    heading = f"Cannot {action} {path}"
    try:
        yield
    except exceptions.NotFound as error:
        raise NotFoundError(
            f"{heading}: there is no such bucket or object.\nCheck the spelling."
        ) from error
    except _CREDENTIAL_ERRORS as error:
        message = f"{heading}: there are no valid Google Cloud credentials."
        if not isinstance(error, auth_exceptions.DefaultCredentialsError):
            # There are credentials, and the server says why it refuses them.
            message += f" {_reason(error)}."
        raise StorageError(f"{message}\n{credentials.current().fix()}") from error
    except _CLIENT_ERRORS as error:
        last_error = error.cause if isinstance(error, exceptions.RetryError) else error
        status = _http_status(last_error)
        reason = _reason(last_error)
        error_class = DeniedError if status == 403 else StorageError
        cause = f"{reason} ({status})" if status else reason
        raise error_class(f"{heading}: {cause}.\n{_fix(action, status, reason)}") from error


def _http_status(error: Exception) -> int:
    """Returns the status of the response that caused an error, or 0 if there was no response."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", 0)


def _reason(error: Exception) -> str:
    """Returns the reason for an error on one line, in the server's words if it responded.

    The client's own text holds the request's whole URL, which includes an upload's secret id.
    """
    text = str(error.args[0] if error.args else error)
    if _http_status(error) >= 400:
        response = error.response  # type: ignore[attr-defined]
        try:
            text = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):  # Downloads and proxies answer in HTML.
            text = html.unescape(re.sub("<[^>]*>", " ", response.text))
        text = text.strip() or response.reason
    text = re.sub(r"upload_id=[\w-]+", "upload_id=...", text)
    one_line = " ".join(text.split())
    return one_line[:_MAX_REASON_LENGTH].rstrip(".")


def fix_beyond_roles(reason: str) -> str | None:
    """Returns the fix for a known refusal that no role on the bucket would cure, or else None."""
    for pattern, fix in _FIXES.items():
        if re.search(pattern, reason, re.IGNORECASE):
            return fix
    return None


def _fix(action: str, status: int, reason: str) -> str:
    """Returns the advice for a failed request, such as which role to give the account."""
    if not is_lasting(status):
        return AFTER_AN_OUTAGE
    known_fix = fix_beyond_roles(reason)
    if known_fix:
        return known_fix
    if status != 403:
        return AFTER_A_REFUSAL
    # A copy counts as a write, but it can also be refused the right to read its source.
    if action in ("read", "list") or re.search(r"objects\.(get|list)\b", reason):
        role = "roles/storage.objectViewer"
    else:
        role = "roles/storage.objectUser"
    if "storage.objects." in reason:
        return f"Give the account {role} on the bucket, then run the command again."
    return f"If the account lacks a role, give it {role} on the bucket."
