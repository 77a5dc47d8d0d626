"""Whose credentials a bucket is opened with, and who pays.

The choice travels in an environment variable, which is all that local worker processes inherit.
It names accounts and scopes, and never holds a secret.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_VARIABLE = "SHARDWRIGHT_IDENTITY"
BILLING_VARIABLE = "SHARDWRIGHT_BILLING_PROJECT"
# The ways to turn on one of the AWS_ variables.
TRUTHS = ("1", "true", "on", "yes", "y")
_CLOUD_PLATFORM = "https://www.googleapis.com/auth/cloud-platform"


class Identity(NamedTuple):
    """By default, the application default credentials."""

    anonymous: bool = False
    # A delegation chain of service accounts. The last is the one to act as.
    impersonate: Sequence[str] = ()
    scopes: Sequence[str] = ()

    def credentials(self) -> Any:
        import google.auth
        from google.auth import credentials, impersonated_credentials

        if self.anonymous:
            return credentials.AnonymousCredentials()
        scopes = list(self.scopes or [_CLOUD_PLATFORM])
        own, _ = google.auth.default(scopes=scopes)
        if not self.impersonate:
            return own
        *delegates, target = self.impersonate
        return impersonated_credentials.Credentials(own, target, scopes, delegates)

    def fix(self) -> str:
        """What to do when these credentials are missing or refused."""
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
    """For requester-pays buckets. As a variable, it holds for every command and reader."""
    return os.environ.get(BILLING_VARIABLE) or None


def is_s3_unsigned() -> bool:
    """Returns whether the user asked for S3 requests without credentials, for a public bucket."""
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in TRUTHS


def current() -> Identity:
    if not (text := os.environ.get(_VARIABLE)):
        return Identity()
    anonymous, impersonate, scopes = json.loads(text)
    return Identity(anonymous, tuple(impersonate), tuple(scopes))


@contextlib.contextmanager
def acting_as(identity: Identity) -> Iterator[None]:
    """Holds for this process, and for those that it starts meanwhile."""
    if identity in (Identity(), current()):
        yield
        return
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = json.dumps(identity)
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
        os.environ.update({_VARIABLE: before} if before else {})
