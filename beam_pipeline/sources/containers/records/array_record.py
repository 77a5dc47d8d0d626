"""ArrayRecord files of `tf.train.Example`, through Google's own reader."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from beam_pipeline.sources.containers.container import Damage, Opened, chunks
from beam_pipeline.sources.containers.records import RecordFormat, Row, tfrecord

# How every Riegeli file starts.
_SIGNATURE = bytes.fromhex("83af70d10d884a3f 0000000000000000 4000000000000000")
_ROWS_AT_ONCE = 16


def _rows(opened: Opened, *_: object) -> Iterator[Row]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        fix = "pip install 'shardwright[array-record]'"
        raise Damage("ArrayRecord needs the array_record extra", fix) from None
    with _local_path(opened) as path:
        reader: Any = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
        try:
            if not reader.ok():
                reader.close()
            for start in range(0, count := reader.num_records(), _ROWS_AT_ONCE):
                payloads = reader.read(list(range(start, min(count, start + _ROWS_AT_ONCE))))
                yield from (tfrecord.parsed(*each) for each in enumerate(payloads, start))
        except (RuntimeError, ValueError, IndexError) as error:
            raise Damage(f"it is cut short or damaged ({str(error).partition(';')[0]})") from None


@contextlib.contextmanager
def _local_path(opened: Opened) -> Iterator[str]:
    """The reader takes no stream."""
    if opened.local_path:
        yield opened.local_path
        return
    with tempfile.NamedTemporaryFile() as copy:
        copy.writelines(chunks(opened.stream))
        copy.flush()
        yield copy.name


FORMAT = RecordFormat(lambda head: head.startswith(_SIGNATURE), _rows)
