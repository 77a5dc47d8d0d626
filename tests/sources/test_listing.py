"""Long listings fan out, and still give each name once."""

import hashlib
import itertools
import random
from collections import Counter

import pytest

from beam_pipeline.sources import listing
from beam_pipeline.sources.listing import FileBatch, ListFiles, ranges
from beam_pipeline.sources.listing.ranges import NameRange
from beam_pipeline.sources.scan_result import Diagnostics
from beam_pipeline.sources.tasks import Task
from tests.support.images import draw_folders

ROOT = "gs://bucket/photos"
NAMES = 12_000
SHAPES = {
    "a counter": lambda n: f"IMG_{n:012d}.jpg",
    "hashes": lambda n: hashlib.sha256(b"%d" % n).hexdigest()[:12] + ".jpg",
    "one heavy prefix": lambda n: f"{'acz'[(n > 400) + (n > NAMES - 50)]}am7_2024-{n:09d}.jpg",
    "splits and classes": lambda n: f"{'test' if n % 20 == 0 else 'train'}/n{n % 7:08d}/{n}.jpg",
    "one heavy class of many": lambda n: f"c{n % 90:02d}/{n}.jpg" if n < 3000 else f"c45/x{n}.jpg",
    "Chinese": lambda n: f"{chr(0x4E00 + n % 300)}{n}.jpg",
}


def small_pages(monkeypatch, fake_gcs, page, quotas):
    """So that thousands of names behave as millions do."""
    fake_gcs.page_size = page
    monkeypatch.setattr(ranges, "_PAGE", page)
    monkeypatch.setattr(listing, "_NAMES_BEFORE_SPLITTING", quotas)


def fill(fake_gcs, names):
    for name in names:
        fake_gcs.put("bucket", f"photos/{name}", b"x")
    # Its names sort on either side of the folder's.
    for name in ("photos.jpg", "photos2/a.jpg"):
        fake_gcs.put("bucket", name, b"x")


def names_in(output, root):
    files = [file for item in output if isinstance(item, FileBatch) for file in item.blobs()]
    return (file.uri[len(root) + 1 :] for file in files)


def in_rounds(root=ROOT):
    """For each round, the names that each of its tasks gave. Then the merged diagnostics."""
    tasks, rounds, diagnostics = (
        [ListFiles(root, (f"{root}/out",))],
        [],
        Diagnostics(),
    )
    while tasks:
        outputs = [list(task.run()) for task in tasks]
        rounds.append([list(names_in(output, root)) for output in outputs])
        items = list(itertools.chain(*outputs))
        tasks = [item for item in items if isinstance(item, Task)]
        for item in items:
            if isinstance(item, Diagnostics):
                diagnostics.merge(item)
    return rounds, diagnostics


def all_names(rounds):
    return sorted(name for tasks in rounds for names in tasks for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_no_task_has_much_of_a_long_listing(fake_gcs, monkeypatch, shape):
    small_pages(monkeypatch, fake_gcs, page=50, quotas=(100, 250))
    names = sorted(map(SHAPES[shape], range(NAMES)))
    fill(fake_gcs, names)

    rounds, _ = in_rounds()

    assert all_names(rounds) == names
    assert len(rounds) <= 3
    # A round takes as long as its largest task.
    assert sum(max(map(len, tasks)) for tasks in rounds) < NAMES / 12
    assert len(fake_gcs.requests) < 7 * NAMES / 50


@pytest.mark.slow
def test_the_largest_share_shrinks_with_each_round(fake_gcs, monkeypatch):
    names = list(map(SHAPES["one heavy class of many"], range(NAMES)))
    fill(fake_gcs, names)
    shares = []
    for quotas in [(), (100,), (100, 250)]:
        small_pages(monkeypatch, fake_gcs, page=30, quotas=quotas)
        shares.append(max(len(task) for tasks in in_rounds()[0] for task in tasks) / NAMES)

    assert shares[0] == 1
    assert 0.5 < shares[1] < 0.8
    assert shares[2] < 0.03


@pytest.mark.parametrize("seed", range(12))
def test_ranges_hold_every_name_once_whatever_the_names(fake_gcs, monkeypatch, seed):
    small_pages(monkeypatch, fake_gcs, page=3, quotas=())
    rng = random.Random(seed)
    letters = rng.sample([*" +/%09az~é\ud7ff\ue000\U0010fffe"], 3)
    # Many are the start of another.
    names = sorted({"".join(rng.choices(letters, k=rng.randint(1, 5))) for _ in range(60)})
    fill(fake_gcs, names)
    whole = NameRange(names[3], rng.choice(["", names[-3]]))

    parts = ranges.divide(ROOT, whole)

    def holders(name, among):
        return sum(start <= name and (not end or name < end) for start, end in among)

    assert len(parts) > 3
    for name in names + [name + "new" for name in names]:
        assert holders(name, parts) == holders(name, [whole])


def test_other_files_are_counted_once_across_ranges(fake_gcs, monkeypatch):
    small_pages(monkeypatch, fake_gcs, page=10, quotas=(20, 20))
    images = [f"{n:03d}.jpg" for n in range(200)]
    others = [f"{n:03d}{kind}" for n in range(0, 200, 4) for kind in (".txt", "/.hidden.jpg")]
    fill(fake_gcs, images + others + [f"out/{name}" for name in images])

    rounds, diagnostics = in_rounds()

    assert all_names(rounds) == sorted(images + others[::2])
    assert diagnostics.ignored == {"hidden": 50}


def test_ten_thousand_names_cost_ten_requests(fake_gcs):
    fill(fake_gcs, map(SHAPES["hashes"], range(10_000)))

    rounds, _ = in_rounds()

    assert [len(tasks) for tasks in rounds] == [1]
    assert Counter(request.action for request in fake_gcs.requests) == {"list": 10}


def test_a_disk_is_listed_by_one_task(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_NAMES_BEFORE_SPLITTING", (2, 2))

    rounds, _ = in_rounds(str(draw_folders(tmp_path, {"": 9})))

    assert [list(map(len, tasks)) for tasks in rounds] == [[9]]


@pytest.mark.slow
def test_the_graph_gives_the_same_shards_with_a_split_listing(
    fake_gcs, fake_bucket, monkeypatch, tmp_path
):
    import beam_pipeline
    from tests.support import cloud

    source = cloud.draw_photos(tmp_path / "photos")
    beam_pipeline.convert(source, tmp_path / "whole", **cloud.OPTIONS)
    small_pages(monkeypatch, fake_gcs, page=3, quotas=(4, 2))

    beam_pipeline.convert(fake_bucket.upload(source, "photos"), tmp_path / "cut", **cloud.OPTIONS)

    assert cloud.shard_bytes(tmp_path / "cut") == cloud.shard_bytes(tmp_path / "whole")
