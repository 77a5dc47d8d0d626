"""Attached columns as fields and in conditions, for readers, `inspect` and `report`."""

import itertools
import json
import multiprocessing
import pickle
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

from beam_pipeline import convert, open_dataset, update
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.training import load
from beam_pipeline.writing import attach
from tests.support import pages
from tests.support.annotated import lay_out
from tests.support.attached import attach_values, source_of
from tests.support.places import InBucket, OnDisk
from tests.support.versions import jpeg

IDS = [f"{'train' if n < 40 else 'val'}/{'ab'[n % 2]}/{n}.jpg" for n in range(48)]
TRAIN = IDS[:40]
FILL = "shardwright attach .* --function score.py:score"


def number_of(image_id):
    return int(image_id.split("/")[-1].removesuffix(".jpg"))


def values_of(number):
    return {
        "score": np.float32(number / 10),
        "rank": number,
        "level": np.uint8(number * 5),
        "is_odd": bool(number % 2),
        "caption": f"<b>é {number}",
        "latent": np.arange(number, number + 24, dtype=np.float16).reshape(2, 3, 4),
    }


def attach_all(folder, ids):
    rows = {image_id: values_of(number_of(image_id)) for image_id in ids}
    attach_values(folder, {name: {i: rows[i][name] for i in ids} for name in values_of(0)})


def check_row(row):
    for name, expected in values_of(number_of(row["id"])).items():
        if name in row:
            np.testing.assert_array_equal(row[name], expected, name, strict=name != "caption")


def rows_of(batch):
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("attached")
    source = lay_out(root / "in", {name: jpeg(seed) for seed, name in enumerate(IDS)})
    convert(source, root / "out", image_size="16,24", num_shards=2)
    return root / "out"


@pytest.fixture(scope="module")
def full(plain):
    """All of `values_of` for every image. Only the class a has `part` and `pair`."""
    folder = shutil.copytree(plain, plain.parent / "full")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("beam_pipeline.dataset.attached._GROUP_BYTES", 600)
        # Two runs give two files, whose order is not that of the records.
        attach_all(folder, IDS[::3])
        attach_all(folder, IDS[1::3] + IDS[2::3])
    some = {name: number_of(name) for name in IDS[::2]}
    attach_values(folder, {"part": some, "pair": {name: [n, -n] for name, n in some.items()}})
    return folder


@pytest.fixture(params=["in memory", "on demand"])
def either_way(request, monkeypatch):
    if request.param == "on demand":
        monkeypatch.setattr("beam_pipeline.reading.column_fields._MOST_BYTES_IN_MEMORY", 0)


@pytest.fixture
def on_demand(monkeypatch):
    monkeypatch.setattr("beam_pipeline.reading.column_fields._MOST_BYTES_IN_MEMORY", 0)


def test_each_image_gets_its_own_values_with_their_types(full, either_way, small_windows):
    records = open_dataset(full, "val,train", fields=["id", "image", *values_of(0)])
    batches = records.batches(7, training=True, augment="flip,resized_crop")
    rows = [*records, records[IDS[5]], *records[3:9]]
    for batch in itertools.islice(batches, 8):
        rows += rows_of(batch)
    for row in rows:
        assert row.keys() > values_of(0).keys()
        check_row(row)
    assert open_dataset(full)[0].keys() == {"image", "label", "id"}


def test_the_order_is_that_of_any_other_fields(full, on_demand, small_windows):
    def ids(*fields):
        return next(open_dataset(full, fields=["id", *fields]).batches(30, seed=2))["id"].tolist()

    assert ids("latent") == ids("image")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_worker_processes_and_load(full, on_demand):
    records = open_dataset(full, fields=["id", "latent", "caption"])
    with records.batches(20, workers=1) as batches:
        rows = rows_of(next(batches))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        rows += pool.map(records.__getitem__, range(5))
    dataset = load(full, "val", 5, fields=["id", "latent", "score"], where="level > 205")
    first, last = dataset.as_numpy_iterator()
    assert last["valid"].tolist() == [True] + [False] * 4
    rows += [row | {"id": row["id"].decode()} for row in rows_of(first)]
    assert len(rows) == 30
    for row in rows:
        check_row(row)


def test_a_bucket_and_two_data_sets(full, plain, fake_gcs, either_way, tmp_path):
    InBucket(fake_gcs).restore("set", OnDisk(full.parent, None).files("full"))
    other = shutil.copytree(plain, tmp_path / "other")
    attach_values(other, {"latent": {name: np.full((2, 3, 4), -1, np.float32) for name in IDS}})
    both = open_dataset([other, "gs://bucket/set"], "val", fields=["id", "latent"])
    [batch] = both.batches(16)
    expected = [-1] * 8 + [number_of(name) for name in batch["id"][8:]]
    assert (batch["latent"][:, 0, 0, 0].tolist(), batch["latent"].dtype) == (expected, np.float32)
    attach_values(other, {"score": {name: [1, 2] for name in IDS}})
    with pytest.raises(DataError, match="'score' has different types"):
        open_dataset([other, full], fields=["score"])


# This has a process of its own, which never stops tracing: Python can crash if `tracemalloc.stop`
# runs while the reader's threads allocate.
READ_WHILE_TRACING = """
import itertools, json, os, sys, tracemalloc
from beam_pipeline import open_dataset
from beam_pipeline.reading import feed

feed._ARRAY_BYTES_IN_A_WINDOW = 2 * 2**20
# This first read imports all that the second needs.
open_dataset(sys.argv[1], fields=["id", "big"])[0]
tracemalloc.start()
batches = open_dataset(sys.argv[1], fields=["id", "big"]).batches(1, threads=1)
seen = {batch["id"][0]: int(batch["big"][0, -1]) for batch in itertools.islice(batches, 40)}
print(json.dumps([seen, tracemalloc.get_traced_memory()[1]]), flush=True)
os._exit(0)
"""


def test_large_arrays_are_never_all_in_memory(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "large")
    size = 2**20
    attach_values(folder, {"big": {name: np.full(size, number_of(name), "u1") for name in TRAIN}})
    output = subprocess.check_output([sys.executable, "-c", READ_WHILE_TRACING, folder])
    seen, peak = json.loads(output)
    assert seen == {name: number_of(name) for name in TRAIN}
    assert peak < 24 * size
    assert len(pickle.dumps(open_dataset(folder, fields=["id", "big"]))) < 5000


@pytest.mark.parametrize("name", ["part", "pair"])
def test_a_field_needs_values_only_for_the_images_that_are_read(full, name, either_way):
    with pytest.raises(DataError, match=rf"(?s)'{name}'.* 4 of the images.*val/b/.*{FILL}"):
        open_dataset(full, "val", fields=["image", name])
    for where in (f"{name} IS NOT NULL", "NOT is_odd"):
        [batch] = open_dataset(full, "val", where=where, fields=[name]).batches(4)
        assert batch[name].dtype == np.int64
        assert sorted(batch[name].reshape(4, -1)[:, 0]) == [40, 42, 44, 46]


@pytest.mark.parametrize(
    "where, numbers",
    [
        ("score = 0.3 OR rank * 2 = 14 OR level * 100 > 19000", [3, 7, 39]),
        ("is_odd AND caption LIKE '%é 1_'", [11, 13, 15, 17, 19]),
        ("part IS NOT NULL AND part > 33", [34, 36, 38]),
        ("PART < 3 AND list_contains(labels, 'a')", [0, 2]),
        ("NOT (pair IS NULL OR part > 3)", [0, 2]),
        ("(part IS NULL OR part = 2) AND score < 0.35", [1, 2, 3]),
        ("ifnull(part, 99) < 3", [0, 2]),
        ("CASE WHEN part IS NULL THEN false ELSE part = 4 END", [4]),
        # No image has a group, so no value of `part` could make this true.
        ("\"group\" = 'x' AND part > 3", []),
    ],
)
def test_conditions(full, where, numbers):
    assert sorted(map(number_of, open_dataset(full, where=where).ids)) == numbers


@pytest.mark.parametrize(
    "where, count",
    [
        ("part > 5", 20),
        ("NOT (part > 5 AND score < 1)", 5),
        ("(part > 5) IS TRUE", 20),
        ("if(part > 5, true, false)", 20),
        ("greatest(part, score) > 5", 20),
        ("part IS DISTINCT FROM 4", 20),
        ("coalesce(\"group\", part::TEXT) = '4'", 20),
        ("pair IS NOT NULL OR part > 5", 20),
    ],
)
def test_a_missing_value_is_never_a_silent_answer(full, where, count):
    with pytest.raises(DataError, match=rf"(?s)'part'.* {count} of the images.*{FILL}"):
        open_dataset(full, where=where)


def test_a_condition_fails_exactly_when_a_missing_value_could_change_its_answer(full):
    rng = random.Random(0)

    def draw(depth):
        """Returns a condition, and a function from an image's number to its possible answers."""
        if not depth:
            limit = rng.randrange(40)
            return rng.choice(
                [
                    (f"rank < {limit}", lambda n: {n < limit}),
                    (f"part < {limit}", lambda n: {True, False} if n % 2 else {n < limit}),
                    ("part IS NULL", lambda n: {n % 2 == 1}),
                ]
            )
        (first, left), (second, right) = draw(depth - 1), draw(rng.randrange(depth))
        word, join = rng.choice([("AND", all), ("OR", any)])
        negated = rng.random() < 0.4
        text = f"{'NOT' if negated else ''} ({first} {word} {second})"
        return text, lambda n: {join(p) != negated for p in itertools.product(left(n), right(n))}

    failures = 0
    for _ in range(8):
        where, answers = draw(2)
        open_count = sum(len(answers(number)) == 2 for number in range(40))
        if open_count:
            failures += 1
            with pytest.raises(DataError, match=f" {open_count} of the images"):
                open_dataset(full, where=where)
        else:
            found = sorted(map(number_of, open_dataset(full, where=where).ids))
            assert found == [number for number in range(40) if True in answers(number)], where
    assert 1 < failures < 7


def test_only_a_slice_needs_values_and_nan_is_not_large(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "copy")
    ids = open_dataset(folder, "train[:3]").ids
    attach_values(folder, {"my score": dict(zip(ids, [np.nan, 9.0, 1.0], strict=True))})
    assert open_dataset(folder, "train[:3]", where='"my score" > 5').ids == [ids[1]]
    assert open_dataset(folder, "train[:3]", where='isnan("my score")').ids == [ids[0]]
    with pytest.raises(DataError, match=" 1 of the images"):
        open_dataset(folder, "train[:4]", where='"my score" > 5')


def test_an_array_cannot_be_compared(full):
    with pytest.raises(UsageError, match="'latent' holds arrays"):
        open_dataset(full, where="latent = 1")


def test_a_reader_and_its_new_workers_go_on_through_an_attach(plain, on_demand, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "copy")
    attach_all(folder, TRAIN)
    fields = ["id", "image", "latent", "score"]
    records = open_dataset(folder, fields=fields, where="score > 1")
    images_only = open_dataset(folder, where="score > 1")
    pickled, version = pickle.dumps(records), records.version
    assert version != open_dataset(plain).version

    attach_all(folder, IDS[40:])
    attach_values(folder, {"other": dict.fromkeys(IDS, 1)})
    reopened = pickle.loads(pickled)
    for row in [*reopened, *rows_of(next(records.batches(8, augment="resized_crop")))]:
        check_row(row)
    assert (repr(reopened), reopened.version) == (repr(records), version)
    assert open_dataset(folder).version != version

    attach_values(folder, {"latent": {name: np.zeros((2, 3, 4)) for name in IDS}}, source_of("2"))
    for read in (lambda: records[0], lambda: pickle.loads(pickled)):
        with pytest.raises(DataError, match="'latent' was changed"):
            read()
    attach.remove(str(folder), ["score"])
    assert len(list(pickle.loads(pickle.dumps(images_only)))) == 29


@pytest.mark.slow
def test_an_update_leaves_a_changed_image_without_a_value(tmp_path):
    source = lay_out(tmp_path / "in", {name: jpeg(seed) for seed, name in enumerate(IDS[:6])})
    convert(source, tmp_path / "out", image_size=16, container="parquet")
    attach_all(tmp_path / "out", IDS[:6])
    (source / IDS[0]).write_bytes(jpeg(99))
    (source / IDS[1]).rename(source / "train/b/renamed.jpg")
    update(tmp_path / "out")
    with pytest.raises(DataError, match=f" 1 of the images.*{IDS[0]}"):
        open_dataset(tmp_path / "out", fields=["latent"])
    rest = open_dataset(tmp_path / "out", where="latent IS NOT NULL", fields=["rank"])
    assert (len(rest), rest["train/b/renamed.jpg"]) == (5, {"rank": 1})


def test_inspect_lists_the_columns_and_what_they_lack(full, cli):
    printed = cli("inspect", full).stdout
    lines = [line.split() for line in printed.splitlines()]
    assert ["latent", "float16[2,", "3,", "4]", "score.py:score", "0"] in lines
    assert ["part", "int64", "score.py:score", "24"] in lines
    assert printed.count(f"  shardwright attach {full} --function score.py:score\n") == 1
    described = json.loads(cli("inspect", full, "--json").stdout)
    assert described["version"] == open_dataset(full).version and described["version"] in printed
    pair = described["attached"]["pair"]
    assert (pair["shape"], pair["missing"]) == ([2], 24)


def test_inspect_shows_the_values_of_an_image_and_of_matches(full, cli):
    row = json.loads(cli("inspect", full, "--id", IDS[3], "--json").stdout)
    assert (row["score"], row["is_odd"], row["part"]) == (0.3, True, None)
    assert row["latent"] == values_of(3)["latent"].tolist()
    printed = " ".join(cli("inspect", full, "--id", IDS[3]).stdout.split())
    assert "part missing" in printed and "float16[2, 3, 4]: 3.0, 4.0," in printed

    where = ["--where", "score = 0.2 AND pair IS NOT NULL"]
    [match] = json.loads(cli("inspect", full, *where, "--json").stdout)["rows"]
    assert (match["id"], match["score"], match["pair"]) == (IDS[2], 0.2, "int64[2]")
    # The count is of all splits together.
    failed = cli("inspect", full, "--where", "part > 3")
    assert failed.returncode == 1 and " 24 of the images" in failed.stderr


def test_report_shows_the_columns_of_its_condition(full, cli, tmp_path):
    page = tmp_path / "page.html"
    done = cli("report", full, "--where", "score = 0.3 AND caption != ''", "--output", page)
    assert done.returncode == 0, done.stderr
    texts = ["".join(each.itertext()) for each in pages.parse(page.read_bytes()).iter("p")]
    assert {"score 0.3", "caption <b>é 3"} <= set(texts)
    assert cli("report", full, "--output", page).returncode == 0
    assert "int64[2], missing for 24 images" in page.read_text()
    assert f"version {open_dataset(full).version}" in page.read_text()
