"""Recovers the original error from the failure that a Beam runner reports.

If the step ran in another process, the report is only text, so the error is rebuilt from the last
traceback in it.
"""

import re
from collections.abc import Iterator

from beam_pipeline.errors import ShardwrightError

# A traceback, without the exception that follows its indented lines.
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)+")
# The start of what Beam, Java and Dataflow append to an exception's message.
_TRAILER = re.compile(r" \[while running '|\n+\tat |\n+passed through:|\n+=== Source Location")
# An exception's class and message. If Beam cannot add a step's name to an exception, it wraps the
# exception in a RuntimeError.
_EXCEPTION = re.compile(r"(?:RuntimeError: )*([\w.]+): (.*)", re.DOTALL)


def expected_failure(error: BaseException) -> ShardwrightError | None:
    """Returns the ShardwrightError behind `error` without Beam's additions, or None for a bug."""
    text = str(error)
    cause: BaseException | None = error
    while cause is not None:
        # The chain also holds an error that was merely being handled when a bug struck. The text
        # does not quote such an error.
        if isinstance(cause, ShardwrightError) and (cause is error or cause.message in text):
            return type(cause)(cause.message)
        cause = cause.__cause__ or cause.__context__
    return failure_in(text)


def failure_in(report: str) -> ShardwrightError | None:
    """Returns the ShardwrightError that ends the report's last traceback, or None if none does."""
    match = _EXCEPTION.fullmatch(last_exception(report))
    if not match:
        return None
    class_name, message = match.groups()
    for error_class in _class_and_subclasses(ShardwrightError):
        if class_name == f"{error_class.__module__}.{error_class.__qualname__}":
            return error_class(message)
    return None


def has_traceback(report: str) -> bool:
    """Returns whether the text contains a Python traceback."""
    return _TRACEBACK.search(report) is not None


def last_exception(report: str) -> str:
    """Returns the exception that ends the report's last traceback, without the runner's additions.

    If the report has no traceback, this returns the report itself, without those additions.
    """
    after_last_traceback = _TRACEBACK.split(report)[-1]
    return _TRAILER.split(after_last_traceback)[0].strip()


def _class_and_subclasses(base: type[ShardwrightError]) -> Iterator[type[ShardwrightError]]:
    yield base
    for subclass in base.__subclasses__():
        yield from _class_and_subclasses(subclass)
