"""Views of a data set, and its columns as fields."""

import itertools
import math
import pickle
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from beam_pipeline import convert, open_dataset, update
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.training import load
from tests.reading.test_contract import assert_same, take
from tests.support import golden, released
from tests.support.annotated import lay_out
from tests.support.manual import python_example
from tests.support.places import InBucket, OnDisk
from tests.support.versions import jpeg

COUNT = 60
LONG_CODE = 123_456_789_012_345_678
COLUMNS = ["score", "rank", "visits", "code", "note", "area", "valid", "scale"]


def cells(number):
    """The table's row for an image. None is an empty cell."""
    return {
        "label": "abc"[number % 6 // 2 if number % 2 else 0],
        "split": "train" if number < 50 else "validation",
        "score": None if number % 10 == 9 else number + 0.1,
        "rank": number,
        # Only the validation split lacks one of these.
        "visits": None if number == 55 else number,
        "code": None if number == 3 else LONG_CODE + number,
        "note": None if number % 4 == 0 else f"é {number}",
        "area": number * 2,
        "valid": number % 2,
        "scale": "large",
    }


def number_of(image_id):
    return int(image_id.removesuffix(".jpg"))


def numbers(records):
    return list(map(number_of, records.ids))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    lines = [",".join(["file", *cells(0)])]
    for number in range(COUNT):
        texts = ["" if value is None else str(value) for value in cells(number).values()]
        lines.append(",".join([f"{number}.jpg", *texts]))
    files = {f"{number}.jpg": jpeg(number) for number in range(COUNT)}
    return lay_out(tmp_path_factory.mktemp("table"), files | {"rows.csv": "\n".join(lines)})


@pytest.fixture(scope="module")
def scored(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("scored")
    convert(source, out, image_size="16,24", keep_columns=COLUMNS, num_shards=2, seed=5)
    return out


def check_columns(folder):
    names = [
        "id",
        "score",
        "rank",
        "visits",
        "code",
        "note",
        "area",
        "image/column/valid",
        "labels",
    ]
    for item in open_dataset(folder, "train", fields=names):
        expected = cells(number_of(item["id"]))
        assert list(item) == names
        np.testing.assert_equal(item["score"], expected["score"] or math.nan)
        for name, dtype in {"rank": "int64", "area": "int64", "visits": "float64"}.items():
            assert (item[name], item[name].dtype) == (expected[name], dtype)
        assert item["code"] == str(expected["code"] or "")
        assert item["note"] == (expected["note"] or "")
        assert item["image/column/valid"] == expected["valid"]
        assert item["labels"] == [expected["label"]]


def test_columns_keep_their_types_and_show_what_is_missing(scored):
    check_columns(scored)


@pytest.mark.slow
@pytest.mark.parametrize("container", ["parquet", "webdataset", "array_record"])
def test_columns_and_views_in_every_container(source, tmp_path, container):
    convert(source, tmp_path, image_size=16, keep_columns=COLUMNS, container=container)
    check_columns(tmp_path)
    view = open_dataset(tmp_path, where="rank % 7 = 0", fields=["image", "id", "rank"])
    rows = take(view.batches(8), 1)
    assert sorted(rows["rank"]) == sorted(map(number_of, rows["id"])) == list(range(0, 50, 7))


def test_fields_are_exactly_those_that_were_named(scored):
    assert list(open_dataset(scored)[0]) == ["image", "label", "id"]
    records = open_dataset(scored, fields=["image", "image/column/scale", "scale"])
    batch = next(records.batches(4))
    assert batch.keys() == {"image", "scale", "image/column/scale"}
    assert (batch["scale"].shape, batch["image/column/scale"][0]) == ((4, 2), "large")
    with pytest.raises(DataError, match=r"(?s)'scroe'.*image, .*score"):
        open_dataset(scored, fields=["scroe"])
    with pytest.raises(UsageError, match="cannot carry score"):
        open_dataset(scored, fields=["image", "score"]).batches(4, augment="mixup")


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_columns_follow_their_images_through_a_transform(scored, small_windows, workers):
    def describe(item, generator):
        return {"id": item["id"], "text": f"{item['area']} {item['note']}"}

    records = open_dataset(
        scored, image_size=16, fields=["image", "id", "area", "note"], transform=describe
    )
    with records.batches(20, augment="resized_crop", workers=workers) as batches:
        rows = take(batches, 4)
    expected = [cells(number_of(image_id)) for image_id in rows["id"]]
    assert rows["text"].tolist() == [f"{row['area']} {row['note'] or ''}" for row in expected]


def test_a_view_is_a_whole_data_set(scored):
    whole = open_dataset(scored, ["train", "validation"])
    view = open_dataset(scored, ["train", "validation"], where="score > 40")
    expected = [number for number in numbers(whole) if number >= 40 and number % 10 != 9]
    assert numbers(view) == expected == [number_of(item["id"]) for item in view]
    assert (len(view), view.classes, view.version) == (18, whole.classes, whole.version)
    np.testing.assert_array_equal(view["41.jpg"]["image"], whole["41.jpg"]["image"])
    assert "49.jpg" not in view
    # Of 40 to 48, the class b has 45, and the class c has 41 and 47.
    assert view.class_weights == {0: 0.5, 1: 3.0, 2: 1.5}
    copy = pickle.loads(pickle.dumps(view[2:9]))
    assert (numbers(copy), repr(copy)) == (expected[2:9], repr(view[2:9]))
    assert repr(view[2:9]) != repr(view[3:10])


def test_python_slices_are_views(scored):
    records = open_dataset([scored, scored], fields=["rank"])
    ranks = [item["rank"] for item in records]
    chooser = random.Random(0)
    for _ in range(10):
        part = slice(chooser.randint(-120, 40), chooser.randint(60, 120), chooser.randint(1, 4))
        view = records[part][::-1]
        assert [item["rank"] for item in view] == ranks[part][::-1]
        evaluation = view.batches(16, training=False, pad=False)
        assert take(evaluation)["rank"].tolist() == ranks[part][::-1]


def test_slices_divide_a_split_whatever_the_condition(scored):
    whole = numbers(open_dataset(scored))
    assert numbers(open_dataset(scored, "train[:10%]")) == whole[:5]
    assert numbers(open_dataset(scored, "train[10%:]")) == whole[5:]
    assert numbers(open_dataset(scored, "train[10:20]+train[15:22]")) == whole[10:22]
    odd = open_dataset(scored, "train[:50%]", where="valid")
    assert numbers(odd) == [number for number in whole[:25] if number % 2]
    assert len(open_dataset(scored, "val[-3:],train")) == 53


def test_slices_never_divide_a_group(tmp_path):
    files = {f"p{n % 10}/{n}.jpg": jpeg(n) for n in range(30)}
    source = lay_out(tmp_path / "in", files)
    grouping = {"path_pattern": "{patient}/*", "group_by": "patient"}
    convert(source, tmp_path / "out", image_size=8, splits="train:0.8,test:0.2", **grouping)
    whole = open_dataset(tmp_path / "out").ids
    for bound in ("10%", "25%", "50%", "80%", "7", "-5"):
        first = open_dataset(tmp_path / "out", f"train[:{bound}]").ids
        rest = open_dataset(tmp_path / "out", f"train[{bound}:]").ids
        assert sorted([*first, *rest]) == sorted(whole)
        assert not {name[:2] for name in first} & {name[:2] for name in rest}
    assert len(open_dataset(tmp_path / "out", "train[:25%]")) == 6


@pytest.mark.slow
def test_a_slice_has_its_share_of_appended_images(tmp_path):
    source = lay_out(tmp_path / "in", {f"a/{n}.jpg": jpeg(n) for n in range(12)})
    convert(source, tmp_path / "out", image_size=8)
    lay_out(source, {f"a/{n}.jpg": jpeg(n) for n in range(12, 24)})
    update(tmp_path / "out", tmp_path / "shuffled")
    update(tmp_path / "out", append=True)
    half = set(open_dataset(tmp_path / "shuffled").ids[:12])
    assert set(open_dataset(tmp_path / "out").ids[:12]) != half
    assert set(open_dataset(tmp_path / "out", "train[:50%]").ids) == half


@pytest.mark.parametrize("balance", [False, True])
def test_a_view_resumes_exactly_on_any_number_of_hosts(scored, small_windows, balance):
    view = open_dataset(scored, where="rank >= 14", fields=["image", "label", "rank"])
    options = {"augment": "flip,crop", "balance": balance, "seed": 2}
    unbroken = list(itertools.islice(view.batches(6, **options), 12))
    rows = take(unbroken)
    if balance:
        assert Counter(rows["label"].tolist()) == {0: 24, 1: 24, 2: 24}
        assert rows["rank"].min() >= 14
    else:
        assert sorted(rows["rank"][:36]) == sorted(rows["rank"][36:]) == list(range(14, 50))
    hosts = [view.batches(3, host=host, hosts=2, start_step=5, **options) for host in (0, 1)]
    resumed = itertools.chain.from_iterable(zip(*hosts, strict=True))
    assert_same(take(resumed, 14), take(unbroken[5:]))


def test_views_of_several_data_sets_keep_their_shares(scored, folder):
    where = "id LIKE '%1.jpg'"
    view = open_dataset({scored: 3, folder: 1}, where=where, fields=["id", "source_format"])
    ids = take(view.batches(40), 1)["id"]
    assert all(image_id.endswith("1.jpg") for image_id in ids)
    assert sum("/" in image_id for image_id in ids) == 10
    assert view.version == f"{open_dataset(scored).version}+{open_dataset(folder).version}"
    with pytest.raises(DataError, match=f"no record of train in {folder}"):
        open_dataset({scored: 3, folder: 1}, where="id = '1.jpg'").batches(4)
    with pytest.raises(DataError, match="no field 'score'"):
        open_dataset([scored, folder], fields=["score"])


def test_an_empty_view_has_no_batches(scored):
    view = open_dataset(scored, where="score < 0")
    assert (len(view), list(view), view.ids) == (0, [], [])
    with pytest.raises(DataError, match="no record"):
        view.batches(4)
    with pytest.raises(UsageError, match=r"(?s)scroe.*score, .*sha256"):
        open_dataset(scored, where="scroe < 0")


def test_a_view_downloads_little_but_its_own_records(scored, fake_gcs):
    InBucket(fake_gcs).restore("set", OnDisk(scored.parent, None).files(scored.name))
    view = open_dataset("gs://bucket/set", where="rank % 10 = 0")
    assert len(take(view.batches(8, training=False, pad=False))["id"]) == 5
    read = sum(count for name, count in fake_gcs.bytes_read.items() if name.endswith(".tfrecord"))
    stored = sum(path.stat().st_size for path in scored.glob("16x16/train*"))
    assert 0 < read < 0.2 * stored


@pytest.mark.parametrize("has_manifest", [True, False])
def test_columns_and_views_of_a_released_set(tmp_path, has_manifest):
    folder = shutil.copytree(released.DATA_SETS / "1-grouped", tmp_path / "set")
    if not has_manifest:
        stats = folder / "stats.json"
        stats.write_text(stats.read_text().replace('"manifest":', '"ignored_key":'))
    splits = ["fold0", "fold1"]
    view = open_dataset(folder, splits, where="age > 10 AND objects = 0", fields=["id", "age"])
    ages = {name: index + 0.5 for index, name in enumerate(golden.NAMES) if index >= 10}
    assert {item["id"]: item["age"] for item in view} == ages
    first, rest = (open_dataset(folder, name).ids for name in ("fold0[:50%]", "fold0[50%:]"))
    assert first and rest and sorted(first + rest) == sorted(open_dataset(folder, "fold0").ids)
    if not has_manifest:
        # Only a manifest knows the groups, so without one a slice follows the stored order.
        assert open_dataset(folder, "fold0[:3]").ids == open_dataset(folder, "fold0").ids[:3]


def test_a_condition_on_the_boxes_of_a_released_set():
    folder = released.DATA_SETS / "2-objects"
    whole = open_dataset(folder)
    view = open_dataset(folder, where=f"list_contains(object_labels, '{whole.classes[0]}')")
    assert view.ids == [item["id"] for item in whole if 0 in item["box_labels"]] != []


def test_load_reads_views_and_columns(scored):
    options = {"where": "rank < 20", "fields": ["rank", "score", "note"]}
    dataset = load(scored, "train[:80%]", 4, start_step=2, **options)
    view = open_dataset(scored, "train[:80%]", **options)
    rows = take(dataset.as_numpy_iterator(), 5)
    rows["note"] = np.vectorize(bytes.decode, [object])(rows["note"])
    assert_same(rows, take(view.batches(4, start_step=2), 5))
    assert (dataset.count, dataset.class_weights) == (len(view), view.class_weights)
    with pytest.raises(UsageError, match="a view"):
        load(scored, "train[:80%]", in_graph=True)
    with pytest.raises(UsageError, match="score"):
        load(scored, fields=["score"], in_graph=True)


@pytest.fixture(scope="module")
def with_target(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("target")
    convert(source, out, image_size=8, target_column="score", keep_columns="rank")
    return out


def test_a_target_is_a_default_field(with_target):
    records = open_dataset(with_target)
    assert list(records[0]) == ["image", "target", "id"]
    rows = take(records.batches(50), 1)
    expected = [cells(number_of(image_id))["score"] for image_id in rows["id"]]
    np.testing.assert_array_equal(rows["target"], np.array(expected, np.float32), strict=True)
    with pytest.raises(UsageError, match="numeric target"):
        records.batches(4, balance=True)
    with pytest.raises(UsageError, match="cannot carry target"):
        records.batches(4, augment="cutmix")


@pytest.mark.parametrize("in_graph", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_pairs_leave_out_images_without_a_target(with_target, in_graph):
    options = {"as_supervised": True, "in_graph": in_graph}
    [(_, targets)] = load(with_target, "validation", 12, **options)
    np.testing.assert_allclose(sorted(targets), np.arange(50, 59) + 0.1, 1e-6)
    [(_, targets, weights)] = load(with_target, "validation", 12, pad=True, **options)
    assert weights.numpy().sum() == 9
    assert (targets * weights).numpy().sum() == pytest.approx(486.9)


def test_the_examples_of_the_manual(scored, tmp_path, monkeypatch):
    (tmp_path / "records").symlink_to(scored)
    monkeypatch.chdir(tmp_path)
    exec(python_example("views.md", "Views"), namespace := {})
    assert namespace["batch"]["score"].min() > 5
    exec(python_example("reading.md", "Columns"), namespace)
    assert namespace["batch"]["sharpness"].shape == (32,)
