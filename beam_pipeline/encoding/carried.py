"""Records of an input that is a data set. Those that would come out the same are only copied."""

from collections.abc import Iterator

from beam_pipeline.dataset import containers
from beam_pipeline.dataset.containers import tfrecord
from beam_pipeline.encoding.encoder import Encoder
from beam_pipeline.encoding.fetch import NO_MASK, StoredRecords
from beam_pipeline.encoding.parts import Encoded
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.sample import Sample
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.selection.units import WorkUnit


def encode(encoder: Encoder, spec: EncodeSpec, unit: WorkUnit, first: int) -> Iterator[Encoded]:
    """`Encoder.encode`, for any unit."""
    samples, stored = unit.samples(), StoredRecords.carried_by(unit.batch)
    if not stored or not all(_is_the_same(s, stored.get(s.id), spec) for s in samples):
        yield from encoder.encode(samples, first, stored)
        return
    for sample in samples:
        row, spans, _ = stored[sample.id]
        row = row._replace(
            split=sample.split or TRAIN,
            source_bytes=sample.size,
            change=None,
            source=sample.uri,
            source_version=sample.version,
        )
        contents = f"{row.sha256}{NO_MASK}{stored[sample.id].carried_pictures}"
        yield Encoded(row, (), contents, 0, spans)


def _is_the_same(sample: Sample, stored: StoredRecords | None, spec: EncodeSpec) -> bool:
    if not (stored and stored.carried and stored.row.summands):
        return False
    row, options, schema = stored.row, spec.options, spec.schema
    numbers = [schema.class_index[name] + options.label_offset for name in sample.labels]
    framing = containers.of(stored.spans[0].path).framing
    return (
        (row.id, tuple(row.labels), row.group) == (sample.id, sample.labels, sample.group)
        and stored.carried.labelling == [options.layout, schema.multi_label, numbers]
        and schema.keep_source_ids
        and not row.stored_annotations_digest
        and sample.size <= options.max_file_bytes
        # A WebDataset's frame shows more of the schema.
        and framing is containers.named(options.container).framing is tfrecord.FRAMING
    )
