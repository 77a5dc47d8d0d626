import dataclasses
import pickle
import random

from beam_pipeline.sample import Blob, Box, DeclaredSize, Sample, hashing
from beam_pipeline.sample.batches import Batch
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
        shuffled = pickle.loads(pickle.dumps(Batch.of(items)))
        assert repr(Batch.join([shuffled, Batch.of(items)]).items()) == repr(items * 2)


def test_dealing_and_joining_batches_is_dealing_and_joining_lists():
    rng = random.Random(0)
    for _ in range(100):
        # Equal values of other types must not merge into one constant column.
        lists = [
            [Blob(rng.choice(["a", "\udc80"]), size, "v") for _ in range(rng.randrange(4))]
            for size in rng.choices([1, 1.0, True, 2], k=3)
        ]
        items = [item for each in lists for item in each]
        keys = rng.choices("xyz", k=len(items))
        dealt = pickle.loads(pickle.dumps(Batch.join(map(Batch.of, lists)).deal(keys)))
        assert {key: repr(batch.items()) for key, batch in dealt} == {
            key: repr([item for its, item in zip(keys, items, strict=True) if its == key])
            for key in keys
        }


def test_a_change_to_any_field_changes_the_digest():
    fields = [f for f in dataclasses.fields(Sample)[2:] if f.compare]
    samples = [FULL, *(dataclasses.replace(FULL, **{f.name: f.default}) for f in fields)]
    samples += [dataclasses.replace(FULL, uri=name) for name in ("\udc80", "\udc81")]
    assert len({hashing.digest(sample.plain()) for sample in samples}) == len(samples)
