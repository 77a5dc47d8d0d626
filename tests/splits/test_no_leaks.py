"""Copies and groups share a split, in conversions and in updates."""

import json
import os
import random
from collections import Counter, defaultdict

import apache_beam as beam
import pytest
from PIL import Image

from beam_pipeline import Config, Sample, WriteDataset, audit, convert, open_dataset, update
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.errors import ShardwrightError
from beam_pipeline.tools.verify import find_problems
from tests.support.annotated import lay_out
from tests.support.images import encoded, write
from tests.support.planted import scene
from tests.support.records import read_manifest, shard_bytes
from tests.support.stops import way_with, ways_on

SPLITS = "train:0.8,validation:0.2"
SMALL = {"image_size": 8, "workers": 1}
TABLE = SMALL | {"input_format": "table"}


def version(origin, number=0):
    """Versions 0 and 1 of a scene are the same file. Others are saved again, mirrored or turned."""
    image = scene(origin, (96, 72))
    if number > 2:
        image = image.transpose(number % 7)
    return encoded(image, quality=95 - max(1, number) % 16)


def files_of(copies_by_origin, classes=("cat", "dog")):
    """The file's name starts with the number of its scene."""
    return {
        f"{classes[origin % len(classes)]}/{origin}_{number}.jpg": version(origin, number)
        for origin, count in copies_by_origin.items()
        for number in range(count)
    }


def splits_in(folder):
    """The split of each record, as a reader finds it. It also holds the folder to `verify`."""
    stats = read_stats(str(folder))
    assert find_problems(str(folder), stats) == []
    found = {
        item["id"]: split
        for split in stats.splits
        for item in open_dataset(folder, split, fields=["id"])
    }
    rows = read_manifest(folder)
    assert found == {name: row["split"] for name, row in rows.items() if not row["reason"]}
    return found


def origin_of(name):
    return os.path.basename(name).partition("_")[0]


def crossing(splits, key=origin_of):
    splits_by_key = defaultdict(set)
    for name, split in splits.items():
        splits_by_key[key(name)].add(split)
    return [name for name in splits_by_key if len(splits_by_key[name]) > 1]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Of each class: 5 scenes with 4 versions, and 30 single images."""
    copies = dict.fromkeys(range(10), 4) | dict.fromkeys(range(10, 70), 1)
    return lay_out(tmp_path_factory.mktemp("copies"), files_of(copies))


@pytest.mark.parametrize(
    ("options", "each_class"),
    [
        ({"splits": SPLITS}, {"train": 40, "validation": 10}),
        ({"folds": 5, "container": "parquet"}, {f"fold{n}": 10 for n in range(5)}),
        (
            {"splits": SPLITS, "folds": 2, "container": "webdataset", "duplicates": "drop_leaks"},
            {"fold0": 20, "fold1": 20, "validation": 10},
        ),
        (
            {"splits": SPLITS, "container": "array_record", "image_size": "8,12"},
            {"train": 40, "validation": 10},
        ),
    ],
)
def test_copies_share_a_split_and_the_shares_hold(source, tmp_path, work, options, each_class):
    stats = convert(source, tmp_path, **SMALL | options)
    assert len(work.decoded) == 100
    splits = splits_in(tmp_path)
    assert len(splits) == 100
    assert crossing(splits) == []
    for name, count in each_class.items():
        assert stats.splits[name].class_counts == {"cat": count, "dog": count}
    clusters = stats.clusters
    assert (clusters.count, clusters.images, clusters.largest, clusters.divided) == (10, 40, 4, 0)
    assert (stats.duplicates.groups, stats.duplicates.cross_split) == (10, 0)
    assert audit(tmp_path).counts["leak"] == 0
    moved = [row for row in read_manifest(tmp_path).values() if row["moved_from"]]
    assert 0 < len(moved) == clusters.moved
    assert all(row["moved_from"] != row["split"] for row in moved)


@pytest.mark.slow
def test_the_result_is_reported_repeatable_and_up_to_date(source, tmp_path, cli, work):
    flags = ["--image_size=8", f"--splits={SPLITS}", "--strict"]
    summary = "Kept together: 10 clusters of copies or groups, with 40 images; the largest has 4."
    assert summary in cli("convert", source, tmp_path / "one", *flags, "--workers=1").stdout
    cli("report", tmp_path / "one", f"--output={tmp_path}/report.html")
    assert summary in (tmp_path / "report.html").read_text()
    convert(source, tmp_path / "three", image_size=8, splits=SPLITS, workers=3)
    assert shard_bytes(tmp_path / "three") == shard_bytes(tmp_path / "one")

    # With another version of a file, only the rows can show that nothing has changed.
    os.utime(source / "cat/0_0.jpg")
    work.clear()
    convert(source, tmp_path / "one", splits=SPLITS, **SMALL)
    update(tmp_path / "one")
    assert not work.decoded
    assert [path.name for path in (tmp_path / "one/_commits").iterdir()] == ["1.json"]
    with pytest.raises(ShardwrightError, match="made without --accept similar_images"):
        convert(source, tmp_path / "one", splits=SPLITS, accept="similar_images", **SMALL)


def test_the_shares_hold_after_copies_are_dropped(source, tmp_path):
    stats = convert(source, tmp_path, splits=SPLITS, duplicates="drop_near", **SMALL)
    assert Counter(splits_in(tmp_path).values()) == {"train": 56, "validation": 14}
    assert (stats.clusters.count, stats.duplicates.cross_split) == (0, 0)


@pytest.mark.parametrize("cap", [{"limit": 10}, {"max_per_class": 5}])
def test_a_cap_holds_although_images_move(tmp_path, cap):
    source = lay_out(tmp_path / "in", files_of(dict.fromkeys(range(6), 8)))
    convert(source, tmp_path / "out", folds=2, **cap, **SMALL)
    splits = splits_in(tmp_path / "out")
    assert crossing(splits) == []
    counts = Counter((split, "limit" in cap or name[:3]) for name, split in splits.items())
    assert max(counts.values()) <= max(cap.values())
    assert len(splits) >= 16
    update(tmp_path / "out", num_shards=2)
    assert splits.items() <= splits_in(tmp_path / "out").items()


@pytest.mark.slow
def test_a_cluster_that_fits_no_split_stops_the_run(tmp_path, cli):
    source = lay_out(tmp_path / "in", files_of({0: 15} | dict.fromkeys(range(1, 16), 1)))
    stopped = cli("convert", source, tmp_path / "out", "--image_size=8", "--folds=5")
    assert stopped.returncode == 1
    assert "15 of the 30 images" in stopped.stderr
    assert "such as cat/0_0.jpg" in stopped.stderr
    assert not (tmp_path / "out/stats.json").exists()
    assert len(ways_on(stopped.stderr)) == 3

    sizes = {
        "drop_near": [3, 3, 3, 3, 4],
        "similar_images": [6, 6, 6, 6, 6],
        "uneven_splits": [3, 4, 4, 4, 15],
    }
    for flag, expected in sizes.items():
        assert cli(*way_with(flag, stopped.stderr), "--overwrite").returncode == 0
        splits = splits_in(tmp_path / "out")
        assert sorted(Counter(splits.values()).values()) == expected
        assert splits["cat/0_0.jpg"] == splits.get("cat/0_1.jpg", splits["cat/0_0.jpg"])


def test_a_group_that_fits_no_split_stops_plan_too(tmp_path, cli):
    cameras = ["hall"] * 12 + ["gate", "yard"] * 2
    files = {f"{camera}/{number}.jpg": version(number) for number, camera in enumerate(cameras)}
    flags = ["--path_pattern={camera}/*", "--group_by=camera", "--folds=3"]
    stopped = cli("plan", lay_out(tmp_path / "in", files), *flags)
    assert stopped.returncode == 1
    assert "12 of the 16 images" in stopped.stderr
    assert "the group hall" in stopped.stderr
    assert cli(*way_with("uneven_splits", stopped.stderr)).returncode == 0


def table_of(files, splits):
    lines = [f"{name},{name[:3]},{splits.get(name, '')}\n" for name in files]
    return "image,label,split\n" + "".join(lines)


def test_an_image_without_a_split_joins_its_stated_copy_and_stated_splits_stay(tmp_path):
    files = files_of({0: 4, 1: 4} | dict.fromkeys(range(2, 12), 1))
    stated = {"cat/0_0.jpg": "test", "dog/1_0.jpg": "train", "dog/1_1.jpg": "validation"}
    source = lay_out(tmp_path / "in", files | {"labels.csv": table_of(files, stated)})
    stats = convert(source, tmp_path / "out", splits=SPLITS, **TABLE)
    splits = splits_in(tmp_path / "out")
    assert len(splits) == 18
    assert stated.items() <= splits.items()
    assert crossing(splits) == ["1"]
    assert (stats.duplicates.cross_split, stats.clusters.divided) == (1, 1)


@pytest.mark.parametrize("options", [{"splits": SPLITS}, {"folds": 2}])
def test_a_training_image_never_follows_its_copy_into_a_stated_test_set(tmp_path, options):
    files = files_of({0: 4} | dict.fromkeys(range(1, 11), 1))
    rows = [f"{name},{name[:3]}\n" for name in files]
    lists = {
        "test.csv": "image,label\n" + rows[0],
        "train.csv": "image,label\n" + "".join(rows[1:]),
    }
    stats = convert(lay_out(tmp_path / "in", files | lists), tmp_path / "out", **options, **TABLE)
    splits = splits_in(tmp_path / "out")
    assert [name for name in splits if splits[name] == "test"] == ["cat/0_0.jpg"]
    assert len({splits[f"cat/0_{number}.jpg"] for number in (1, 2, 3)}) == 1
    assert stats.duplicates.cross_split == 1


def test_equal_groups_with_many_classes_give_equal_folds(tmp_path):
    rng = random.Random(0)
    names = [f"cam{number % 10}/{number}.jpg" for number in range(50)]
    data = {
        "images": [
            {"id": n, "file_name": name, "width": 96, "height": 72} for n, name in enumerate(names)
        ],
        "categories": [{"id": n, "name": f"class{n}"} for n in range(1, 41)],
        "annotations": [
            {"id": n, "image_id": n % 50, "category_id": rng.randint(1, 40), "bbox": [1, 1, 30, 30]}
            for n in range(150)
        ],
    }
    files = {name: version(number) for number, name in enumerate(names)}
    source = lay_out(tmp_path / "in", files | {"boxes.json": data})
    grouping = {"path_pattern": "{camera}/*", "group_by": "camera"}
    convert(source, tmp_path / "out", folds=5, **grouping, **SMALL)
    splits = splits_in(tmp_path / "out")
    assert crossing(splits, os.path.dirname) == []
    assert list(Counter(splits.values()).values()) == [10] * 5


def test_the_groups_of_a_users_samples_need_no_flag(tmp_path):
    samples = [
        Sample(f"{n % 10}_{n}", data=version(n), group=f"patient{n % 10}") for n in range(30)
    ]
    config = Config(input="ward", output=str(tmp_path), splits=SPLITS, **SMALL)
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = pipeline | beam.Create(samples) | WriteDataset(config)
    splits = splits_in(tmp_path)
    assert crossing(splits) == []
    assert Counter(splits.values()) == {"train": 24, "validation": 6}


@pytest.mark.slow
def test_a_new_copy_of_images_in_two_splits_is_left_out_until_one_has_gone(tmp_path):
    files = files_of({0: 3} | dict.fromkeys(range(1, 9), 1))
    stated = {"cat/0_0.jpg": "train", "cat/0_2.jpg": "validation"}
    del files["cat/0_1.jpg"]
    source = lay_out(tmp_path / "in", files | {"labels.csv": table_of(files, stated)})
    convert(source, out := tmp_path / "out", splits=SPLITS, **TABLE)
    before = splits_in(out)

    files |= {f"cat/0_{number}.jpg": version(0, number) for number in (1, 4)}
    lay_out(source, files | {"labels.csv": table_of(files, stated)})
    stats = update(out)
    assert splits_in(out) == before
    assert stats.drops == {"leak": 2}
    detail = "it is a copy of cat/0_0.jpg in train and cat/0_2.jpg in validation"
    assert read_manifest(out)["cat/0_4.jpg"]["detail"] == detail
    assert any(f"2, such as cat/0_1.jpg ({detail})" in warning for warning in stats.warnings)

    del files["cat/0_0.jpg"]
    (source / "cat/0_0.jpg").unlink()
    lay_out(source, {"labels.csv": table_of(files, stated)})
    assert not update(out).drops
    assert {splits_in(out)[f"cat/0_{number}.jpg"] for number in (1, 2, 4)} == {"validation"}


@pytest.mark.slow
def test_a_dropped_leak_stays_out_in_later_updates(tmp_path):
    source = lay_out(tmp_path / "in", files_of({0: 12} | dict.fromkeys(range(1, 9), 1)))
    options = {"splits": "train:0.5,validation:0.5", "accept": "similar_images"}
    convert(source, out := tmp_path / "out", **options, **SMALL)
    before = splits_in(out)
    kept = {name: split for name, split in before.items() if (name[4], split) != ("0", "train")}
    assert len(kept) < len(before)
    update(out, duplicates="drop_leaks")
    assert splits_in(out) == kept
    # A data set that an earlier release wrote has such leaks without having accepted them.
    stats = json.loads((out / "stats.json").read_text())
    (out / "stats.json").write_text(json.dumps(stats | {"accepted": []}))
    update(out, num_shards=2)
    assert splits_in(out) == kept


@pytest.mark.slow
def test_an_image_that_is_saved_again_under_a_new_name_keeps_its_split(tmp_path):
    source = lay_out(tmp_path / "in", files_of(dict.fromkeys(range(20), 1)))
    convert(source, out := tmp_path / "out", folds=5, **SMALL)
    before = splits_in(out)
    for path in list(source.glob("*/*.jpg")):
        Image.open(path).save(path.with_suffix(".png"))
        path.unlink()
    update(out, accept="removals")
    assert splits_in(out) == {name[:-3] + "png": split for name, split in before.items()}


def test_appending_copies_keeps_the_old_shards(tmp_path):
    source = lay_out(tmp_path / "in", files_of(dict.fromkeys(range(30), 1)))
    convert(source, out := tmp_path / "out", folds=2, **SMALL)
    before = set(shard_bytes(out).values())
    lay_out(source, {f"cat/{n}_3.jpg": version(n, 3) for n in range(0, 30, 2)})
    assert update(out, append=True).clusters.moved
    assert crossing(splits_in(out)) == []
    assert before < set(shard_bytes(out).values())


class World:
    """An input with random groups and copies, which knows the true clusters."""

    def __init__(self, folder, seed):
        self.folder = folder
        self.rng = random.Random(seed)
        self.has_groups = seed % 2 == 0
        self.versions = Counter()
        self.group_of = {}

    def add(self, count):
        for _ in range(count):
            rng = self.rng
            is_copy = self.versions and rng.random() < 0.25
            origin = rng.choice(list(self.versions)) if is_copy else len(self.versions)
            if self.versions[origin] == 1 and f"c{origin % 3}/{origin}_0.jpg" not in self.group_of:
                # The same file as a removed one would be a rename, and not a new image.
                self.versions[origin] += 1
            name = f"c{origin % 3}/{origin}_{self.versions[origin]}.jpg"
            write(self.folder / name, version(origin, self.versions[origin]))
            self.versions[origin] += 1
            is_grouped = self.has_groups and rng.random() < 0.6
            self.group_of[name] = f"g{rng.randrange(25)}" if is_grouped else ""
        self._write_table()

    def remove(self, count):
        for name in self.rng.sample(sorted(self.group_of), count):
            (self.folder / name).unlink()
            del self.group_of[name]
        self._write_table()

    def _write_table(self):
        lines = [f"{name},{name[:2]},{group}\n" for name, group in self.group_of.items()]
        (self.folder / "labels.csv").write_text("image,label,site\n" + "".join(lines))

    def clusters(self, names):
        found = []
        for name in names:
            keys, members = {origin_of(name), self.group_of[name] or name}, {name}
            for other in [other for other in found if other[0] & keys]:
                found.remove(other)
                keys, members = keys | other[0], members | other[1]
            found.append((keys, members))
        return [members for _, members in found]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_no_cluster_ever_crosses_and_no_old_image_moves(tmp_path, seed):
    world = World(tmp_path / "in", seed)
    options, shares = [
        ({"splits": "train:0.6,validation:0.2,test:0.2"}, [0.6, 0.2, 0.2]),
        ({"folds": 3}, [1 / 3] * 3),
        ({"splits": SPLITS, "folds": 2}, [0.4, 0.4, 0.2]),
    ][seed % 3]
    world.add(60)
    group_by = "site" if world.has_groups else None
    stats = convert(world.folder, out := tmp_path / "out", group_by=group_by, **options, **TABLE)
    splits = splits_in(out)
    assert splits.keys() == world.group_of.keys()
    largest = max(map(len, world.clusters(splits)))
    for split, share in zip(stats.splits.values(), shares, strict=True):
        assert abs(split.count - 60 * share) <= largest

    for step in range(3):
        for cluster in world.clusters(splits):
            assert len({splits[name] for name in cluster}) == 1, (step, cluster)
        if step == 2:
            break
        world.remove(4)
        world.add(20)
        update(out, append=step == 1)
        before, splits = splits, splits_in(out)
        assert all(splits[name] == before[name] for name in before if name in world.group_of)
        # An image is left out only if adding it would make a cluster cross.
        for name in world.group_of.keys() - splits.keys():
            [cluster] = [each for each in world.clusters(world.group_of) if name in each]
            assert len({splits[other] for other in cluster if other in splits}) > 1
