"""Reads ArrayRecord files of `tf.train.Example` with Google's own reader."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from beam_pipeline.sources.containers.container import Damage, Opened, chunks
from beam_pipeline.sources.containers.records import RecordFormat, Row, tfrecord

# Every file in Riegeli's format, on which ArrayRecord is built, starts with these bytes.
_SIGNATURE = bytes.fromhex("83af70d10d884a3f 0000000000000000 4000000000000000")
_ROWS_AT_ONCE = 16


def _rows(opened: Opened, *_: object) -> Iterator[Row]:
    """Yields a row for each record of an ArrayRecord file.

    Raises Damage if the file is damaged, or if the array_record extra is not installed.
    """
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        fix = "pip install 'shardwright[array-record]'"
        raise Damage("ArrayRecord needs the array_record extra", fix) from None
    with _local_path(opened) as path:
        reader: Any = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
        try:
            if not reader.ok():
                # Closing the reader raises the error that it has stored.
                reader.close()
            count = reader.num_records()
            for start in range(0, count, _ROWS_AT_ONCE):
                end = min(count, start + _ROWS_AT_ONCE)
                payloads = reader.read(list(range(start, end)))
                for number, payload in enumerate(payloads, start):
                    yield tfrecord.parse_record(number, payload)
        except (RuntimeError, ValueError, IndexError) as error:
            cause = str(error).partition(";")[0]
            raise Damage(f"it is cut short or damaged ({cause})") from None


@contextlib.contextmanager
def _local_path(opened: Opened) -> Iterator[str]:
    """Yields the path of the file or of a temporary copy, since the reader takes no stream."""
    if opened.local_path:
        yield opened.local_path
        return
    with tempfile.NamedTemporaryFile() as copy:
        copy.writelines(chunks(opened.stream))
        copy.flush()
        yield copy.name


FORMAT = RecordFormat(lambda head: head.startswith(_SIGNATURE), _rows)
