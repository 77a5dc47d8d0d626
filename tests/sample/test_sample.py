import dataclasses
import pickle

from beam_pipeline.sample import Blob, Box, DeclaredSize, Sample, hashing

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


def test_a_change_to_any_field_changes_the_digest():
    fields = [f for f in dataclasses.fields(Sample) if f.default is not dataclasses.MISSING]
    samples = [FULL, *(dataclasses.replace(FULL, **{f.name: f.default}) for f in fields)]
    samples += [dataclasses.replace(FULL, uri=name) for name in ("\udc80", "\udc81")]
    assert len({hashing.digest(sample.values()) for sample in samples}) == len(samples)
