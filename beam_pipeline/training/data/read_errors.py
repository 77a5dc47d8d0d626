"""Turns the errors of tf.data into Shardwright's own."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from beam_pipeline import errors
from beam_pipeline.dataset import published
from beam_pipeline.errors import RESTORE, DataError, StorageError

# Matches the class and the message of one of our errors, in a traceback that TensorFlow quotes.
_RAISED_IN_PYTHON = re.compile(r"\nbeam_pipeline\.errors\.(\w+): (.+?)\n\n", re.DOTALL)


@contextlib.contextmanager
def explaining_read_errors() -> Iterator[None]:
    """Turns the errors that tf.data raises while it reads into Shardwright's own errors."""
    try:
        yield
    except (tf.errors.InvalidArgumentError, tf.errors.UnknownError) as error:
        match = re.search(r"assertion failed: \[(.*) was replaced while ", error.message)
        if match:
            raise published.replaced_error(match[1]) from None
        match = _RAISED_IN_PYTHON.search(error.message)
        if match:
            error_class = getattr(errors, match[1])
            raise error_class(match[2].strip()) from None
        raise
    except tf.errors.DataLossError as error:
        fix = f"`shardwright verify` names it. {RESTORE}"
        raise DataError(f"A shard is damaged: {_cause(error)}\n{fix}") from None
    except (tf.errors.NotFoundError, tf.errors.PermissionDeniedError) as error:
        raise StorageError(
            f"A file cannot be read: {_cause(error)}\n"
            "Check that it is there and that the devices' account may read it, then run the same "
            "command again."
        ) from None


def _cause(error: tf.errors.OpError) -> str:
    """Returns the first line of a TensorFlow error, without the names of the node and the op."""
    after_node_name = error.message.rpartition("}} ")[2]
    lines = after_node_name.partition("[Op:")[0].strip().splitlines()
    return lines[0] if lines else type(error).__name__
