"""TFRecords of `tf.train.Example`, as Kaggle, TFDS and the Object Detection API write them."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from beam_pipeline.dataset import example, framing
from beam_pipeline.sources.containers.container import Damage, Opened
from beam_pipeline.sources.containers.records import RecordFormat, Row

LONGEST_RECORD = 300_000_000


def parsed(number: int, payload: bytes) -> Row:
    try:
        return Row(number, example.parse(payload), payload)
    except DecodeError:
        return Row(number, {}, parse_error="is no tf.train.Example")


def _rows(opened: Opened, *_: object) -> Iterator[Row]:
    try:
        payloads = framing.read_frames(opened.stream, LONGEST_RECORD)
        for number, (start, payload, is_sound) in enumerate(payloads):
            at = opened.at and opened.at.part(start, len(payload))
            damaged = Row(number, {}, parse_error="does not match its checksum")
            yield parsed(number, payload)._replace(at=at) if is_sound else damaged
    except framing.FramingError as error:
        raise Damage(str(error)) from None


FORMAT = RecordFormat(framing.starts_a_record, _rows)
