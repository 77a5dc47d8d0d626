"""Reads TFRecords of `tf.train.Example`, as from Kaggle, TFDS or the Object Detection API."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from beam_pipeline.dataset import example, framing, keys, output_layouts
from beam_pipeline.sources.containers.container import Damage, Opened
from beam_pipeline.sources.containers.records import RecordFormat, Row

# A record that claims more bytes than this is taken for damage.
LONGEST_RECORD = 300_000_000


def parse_record(number: int, payload: bytes) -> Row:
    """Parses a serialized `tf.train.Example`, or returns an empty row with a `parse_error`."""
    try:
        values = example.parse(payload)
    except DecodeError:
        return Row(number, {}, parse_error="is no tf.train.Example")
    # Only our own records have this key. They come here if they are read without their stats.json.
    if keys.SOURCE_SCALE in values:
        values = output_layouts.to_standard(values)
    return Row(number, values, payload)


def _rows(opened: Opened, *_: object) -> Iterator[Row]:
    """Yields a row for each record of a TFRecord file, and raises Damage if the framing is bad.

    A record that does not match its checksum gets an empty row with a `parse_error`.
    """
    try:
        payloads = framing.read_frames(opened.stream, LONGEST_RECORD)
        for number, (start, payload, is_sound) in enumerate(payloads):
            if not is_sound:
                yield Row(number, {}, parse_error="does not match its checksum")
                continue
            locator = opened.locator.part(start, len(payload)) if opened.locator else None
            yield parse_record(number, payload)._replace(locator=locator)
    except framing.FramingError as error:
        raise Damage(str(error)) from None


FORMAT = RecordFormat(framing.starts_a_record, _rows)
