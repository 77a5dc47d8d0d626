import dataclasses
import pickle
import random

import numpy as np
import pyarrow as pa

from beam_pipeline.dataset.samples import to_rows, to_samples
from beam_pipeline.sample import Blob, Box, DeclaredSize, Sample, hashing, tables
from beam_pipeline.selection import units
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
    with_data = dataclasses.replace(FULL, data=b"bytes")
    fields = dataclasses.fields(Sample)
    assert all(getattr(with_data, field.name) != field.default for field in fields)
    assert pickle.loads(pickle.dumps(with_data)).data == b"bytes"
    for sample in (FULL, Sample("id", "uri")):
        assert repr(pickle.loads(pickle.dumps(sample))) == repr(sample)


def test_rows_give_back_their_samples_with_every_field():
    odd = dataclasses.replace(FULL, id="caf\udce9", uri="caf\udce9.jpg", labels=("\udc80",))
    samples = [FULL, Sample("id", "uri"), odd]
    assert repr(to_samples(tables.unpack(tables.pack(to_rows(samples))))) == repr(samples)
    assert to_samples(to_rows([])) == []


def test_annotation_rows_survive_a_shuffle_with_their_types():
    row = AnnotationRow("uri", objects=FULL.objects, declared=FULL.declared, optional=True)
    items = [row, AnnotationRow(""), FileEntry("a", FULL.class_mask)]
    assert repr(tables.unpack(tables.pack(items))) == repr(items)


def test_partitioning_a_table_is_partitioning_a_list():
    rng = random.Random(0)
    for _ in range(100):
        names = [rng.choice(["a", "b", "\udc80", None]) for _ in range(rng.randrange(9))]
        keys = np.array([rng.randrange(3) for _ in names], int)
        table = pa.table({"name": tables.array(names, pa.string())})
        shares = tables.unpack(tables.pack(list(tables.partition(table, keys))))
        assert {key: tables.values(share["name"]) for key, share in shares} == {
            key: [name for k, name in zip(keys, names, strict=True) if k == key] for key in keys
        }


def test_scaled_hashes_are_the_exact_products():
    rng = random.Random(0)
    hashes = [0, 2**64 - 1, *(rng.getrandbits(64) for _ in range(500))]
    for count in (1, 3, 1000, 2**31):
        scaled = hashing.scaled(np.array(hashes, np.uint64), count)
        assert scaled.tolist() == [each * count >> 64 for each in hashes]


def test_a_change_to_any_field_changes_the_digest_of_its_unit():
    def digest(sample):
        counts = units.SelectedCounts()
        counts.add(rows := to_rows([sample]))
        [(block, share)] = units.partition(rows, counts, seed=0, append=False)
        return next(units.make_units(block, [share], counts)).summary.digest

    other = {"id": "b", "split": "test", "labels": (), "size": 2, "version": "b", "group": None}
    other |= {"source_id": 3, "problem": None, "objects": (), "declared": None, "captions": ()}
    other |= {"class_mask": None, "columns": ()}
    samples = [FULL, *(dataclasses.replace(FULL, **{name: other[name]}) for name in other)]
    samples += [dataclasses.replace(FULL, uri=name) for name in ("\udc80", "\udc81")]
    assert len(set(map(digest, samples))) == len(samples)
