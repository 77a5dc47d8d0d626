"""Defines the failures that a user can act on.

Each message names the file, the cause and the fix.
"""

# Advice that ends several messages.
RESTORE = "Restore it, or convert again with --overwrite."
RUN_AGAIN = "The same command carries on from what is finished."


class ShardwrightError(Exception):
    """The base class of every expected failure, such as a wrong option or an unreadable input.

    A *stop* is also raised as this error. A run stops where it would otherwise have to guess or
    would lose data, and the message then has a complete command for each way to continue. The
    `shardwright` command prints the message without a traceback.

    Attributes:
        message: The text for the user, which names the file, the cause and the fix. Unlike
            `str(error)`, it never includes the name of the Beam step that failed.
        exit_status: The status with which the command exits: 2 for wrong options, otherwise 1.

    Example:
        >>> from beam_pipeline import ShardwrightError, convert
        >>> try:
        ...     convert("photos", "pets", image_sise=64)
        ... except ShardwrightError as error:
        ...     print(error.exit_status, error.message)
        2 Unknown option --image_sise. Did you mean --image_size?
    """

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(message)
        # Beam raises a copy of the error, with the name of the failing step added to the message.
        self.message = message.partition(" [while running '")[0]


class UsageError(ShardwrightError, ValueError):
    """The options are wrong, regardless of the data."""

    exit_status = 2


class DataError(ShardwrightError):
    """The input, or a stored data set, is invalid or damaged."""


class DamagedMemberError(DataError):
    """One member of an archive cannot be read.

    If the member is an image, it is rejected with this `reason` and `detail`, and the run goes on.
    """

    def __init__(self, path: str, reason: str = "", detail: str = "") -> None:
        if detail:
            message = f"Cannot read {path}: {detail}.\nDownload the archive again, or repack it."
        else:
            # Beam copies an error by calling its class with the whole message as the only argument.
            message = path
        super().__init__(message)
        self.reason = reason
        self.detail = detail


class OutputError(ShardwrightError):
    """The output folder holds something that this run may not replace."""


class StorageError(ShardwrightError):
    """A read or a write failed.

    This error fails the whole run. It never causes an image to be rejected.
    """


class NotFoundError(StorageError):
    """The file does not exist."""


class DeniedError(StorageError):
    """The storage denies this account the operation, though another account may be allowed."""


class AlreadyExistsError(StorageError):
    """A write that may only create a file found that the file already exists."""


class ChangedError(StorageError):
    """A file has changed or vanished since it was listed."""

    @classmethod
    def at(cls, path: str) -> "ChangedError":
        """Returns the error for the file at `path`, with the standard message."""
        return cls(
            f"{path} changed or vanished after it was listed.\n"
            "Run the same command again once the input is at rest; finished parts are reused."
        )


def check_version(path: str, version: int, newest: int) -> None:
    """Raises DataError if the format version of `path` is above the newest that can be read."""
    if version > newest:
        raise DataError(
            f"{path} has format version {version}, and this Shardwright reads up to "
            f"{newest}.\nUpgrade Shardwright."
        )
