"""Chooses the credentials that open a bucket, and the project that pays for the requests.

The choice is kept in an environment variable, because local worker processes inherit nothing else.
The variable names accounts and scopes, and never holds a secret.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_IDENTITY_VARIABLE = "SHARDWRIGHT_IDENTITY"
BILLING_VARIABLE = "SHARDWRIGHT_BILLING_PROJECT"
# The values that turn on one of the AWS_ environment variables.
TRUE_VALUES = ("1", "true", "on", "yes", "y")
_DEFAULT_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class Identity(NamedTuple):
    """The account to act as. `Identity()` stands for the application default credentials."""

    anonymous: bool = False
    # A delegation chain of service accounts. The last account is the one to act as.
    impersonate: Sequence[str] = ()
    scopes: Sequence[str] = ()

    def credentials(self) -> Any:
        """Returns `google.auth` credentials for this identity."""
        import google.auth
        from google.auth import credentials, impersonated_credentials

        if self.anonymous:
            return credentials.AnonymousCredentials()
        scopes = list(self.scopes or [_DEFAULT_SCOPE])
        default_credentials, _ = google.auth.default(scopes=scopes)
        if not self.impersonate:
            return default_credentials
        *delegates, target = self.impersonate
        return impersonated_credentials.Credentials(default_credentials, target, scopes, delegates)

    def fix(self) -> str:
        """Returns the advice to show when this identity's credentials are missing or refused."""
        if self.anonymous:
            return "Drop --no_auth."
        log_in = "Run `gcloud auth application-default login`"
        if self.impersonate:
            return (
                f"{log_in} as an account with roles/iam.serviceAccountTokenCreator "
                f"on {self.impersonate[0]}."
            )
        return f"{log_in}, or set GOOGLE_APPLICATION_CREDENTIALS."


def billing_project() -> str | None:
    """Returns the project that pays for requests to requester-pays buckets, or None.

    It is set by an environment variable, so that it applies to every command and every reader.
    """
    return os.environ.get(BILLING_VARIABLE) or None


def is_s3_unsigned() -> bool:
    """Returns whether the user asked for S3 requests without credentials, for a public bucket."""
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in TRUE_VALUES


def current() -> Identity:
    """Returns the identity that `acting_as` has set, or else the default identity."""
    text = os.environ.get(_IDENTITY_VARIABLE)
    if not text:
        return Identity()
    anonymous, impersonate, scopes = json.loads(text)
    return Identity(anonymous, tuple(impersonate), tuple(scopes))


@contextlib.contextmanager
def acting_as(identity: Identity) -> Iterator[None]:
    """Sets the identity of this process, and of the processes that it starts, for one block.

    Passing the default identity leaves the current identity in place.
    """
    if identity in (Identity(), current()):
        yield
        return
    previous = os.environ.get(_IDENTITY_VARIABLE)
    os.environ[_IDENTITY_VARIABLE] = json.dumps(identity)
    try:
        yield
    finally:
        del os.environ[_IDENTITY_VARIABLE]
        if previous:
            os.environ[_IDENTITY_VARIABLE] = previous
