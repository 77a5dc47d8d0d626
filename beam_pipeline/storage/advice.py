"""Decides from an HTTP status whether running a command again can help, and words the advice."""

AFTER_AN_OUTAGE = "Run the same command again once the service answers."
AFTER_A_REFUSAL = (
    "The service refuses the request itself. Check the address, and the bucket or object it names."
)
_TRANSIENT_STATUSES = {
    408,  # The request timed out.
    409,  # The request lost a race with another.
    410,  # The upload expired.
    429,  # The service is throttling requests.
    499,  # The connection was dropped.
}


def is_lasting(status: int) -> bool:
    """Returns whether an HTTP status is a client error that a retry would only repeat."""
    return 400 <= status < 500 and status not in _TRANSIENT_STATUSES
