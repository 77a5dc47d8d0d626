import dataclasses
import pickle

from beam_pipeline.sample import Blob, Box, DeclaredSize, Sample, batches, hashing
from beam_pipeline.sources.rows import AnnotationRow, FileEntry

FULL = Sample(
    "id",
    "uri",
    "train",
    ("label",),
    size=1,
    version="version",
    group="group",
    source_id=2,
    problem=("reason", "detail"),
    objects=(Box("cat", (1.0, 2.0, 3.0, 4.0), True, 5.0, True, True, "mask", (1, 2, 2)),),
    declared=DeclaredSize(3, 4, False),
    captions=("caption",),
    class_mask=Blob("mask.png", 5, "6"),
    columns=(("name", "text"),),
)


def test_every_field_survives_a_shuffle_with_its_type():
    assert all(getattr(FULL, field.name) != field.default for field in dataclasses.fields(Sample))
    for sample in (FULL, Sample("id", "uri")):
        assert repr(pickle.loads(pickle.dumps(sample))) == repr(sample)


def test_batches_give_back_what_was_packed_with_its_types():
    row = AnnotationRow("uri", objects=FULL.objects, declared=FULL.declared, optional=True)
    kinds = [FULL, Sample("id", "uri")], [row, AnnotationRow("")], [FileEntry("a", FULL.class_mask)]
    for items in (*kinds, []):
        assert repr(batches.unpack(batches.pack(items), batches.pack(items))) == repr(items * 2)


def test_a_change_to_any_field_changes_the_digest():
    fields = [f for f in dataclasses.fields(Sample)[2:] if f.compare]
    samples = [FULL, *(dataclasses.replace(FULL, **{f.name: f.default}) for f in fields)]
    samples += [dataclasses.replace(FULL, uri=name) for name in ("\udc80", "\udc81")]
    assert len({hashing.digest(sample.plain()) for sample in samples}) == len(samples)
