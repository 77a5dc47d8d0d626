"""The augmentations as `batches` and the manual's examples apply them."""

import numpy as np
import pytest

from beam_pipeline import open_dataset
from beam_pipeline.errors import UsageError
from tests.docs.test_manual import blocks

EVERYTHING = (
    "resized_crop,turn,flip,flip_vertical,brightness,randaugment:magnitude_std=2,"
    "color_jitter:hue=0.1,erase:value=random,mixup,cutmix"
)


def take(records, steps, rows, hosts=1, **options):
    """Returns the global batches of some steps, joined into one dict."""
    options = {"training": True, "seed": 3, "workers": 0} | options
    readers = [records.batches(rows // hosts, host=h, hosts=hosts, **options) for h in range(hosts)]
    parts = [next(reader) for _ in range(steps) for reader in readers]
    for reader in readers:
        reader.close()
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def assert_resumes(records, augment, **options):
    unbroken = take(records, 7, 12, augment=augment, threads=1)
    resumed = take(records, 4, 12, augment=augment, start_step=3, **options)
    np.testing.assert_equal(resumed, {name: rows[36:] for name, rows in unbroken.items()})


@pytest.mark.parametrize(
    "options",
    [
        {"hosts": 2, "threads": 4},
        {"hosts": 6, "threads": 2},
        {"threads": 5},
        pytest.param({"workers": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_everything_resumes_on_other_hosts_threads_and_workers(folder, options):
    assert_resumes(open_dataset(folder), EVERYTHING, **options)


def test_a_transform_gets_mixed_rows_and_resumes(folder):
    def transform(row, generator):
        return row | {"image": row["image"].transpose(2, 0, 1), "noise": generator.random()}

    records = open_dataset(folder, transform=transform)
    assert_resumes(records, EVERYTHING, hosts=2, threads=3)
    plain = take(open_dataset(folder), 1, 40, augment=EVERYTHING)
    transformed = take(records, 1, 40, augment=EVERYTHING)
    assert np.array_equal(transformed["image"], plain["image"].transpose(0, 3, 1, 2))
    assert np.array_equal(transformed["label"], plain["label"])


def test_annotations_resume(real_coco):
    augment = "resized_crop,flip,randaugment:loose_boxes=true,erase"
    assert_resumes(open_dataset(real_coco, "validation"), augment, hosts=3, threads=2)


@pytest.mark.parametrize("name", ["randaugment", "color_jitter", "erase", "mixup", "cutmix"])
def test_an_augmentation_changes_the_pixels_and_not_the_order(folder, name):
    plain = take(open_dataset(folder), 1, 40)
    changed = take(open_dataset(folder), 1, 40, augment=name)
    assert np.array_equal(changed["id"], plain["id"])
    assert (changed["image"] != plain["image"]).any(axis=(1, 2, 3)).sum() > 10


def test_mixup_blends_neighbours_by_their_labels_shares(folder):
    plain = take(open_dataset(folder), 2, 30)
    rows = take(open_dataset(folder), 2, 30, augment="mixup:alpha=2")
    differing = [row for row in range(60) if plain["label"][row] != plain["label"][row ^ 1]]
    assert len(differing) > 10 and rows["label"].sum(axis=1) == pytest.approx(1)
    for row in differing:
        pair = [row, row ^ 1]
        shares = rows["label"][row, plain["label"][pair]]
        expected = np.tensordot(shares, plain["image"][pair], axes=1)
        assert np.abs(rows["image"][row] - expected).max() <= 0.5


@pytest.mark.parametrize(
    ("augment", "fields"),
    [
        ("randaugment", ["image", "masks", "keypoints"]),
        ("randaugment:ops=color/translate", None),
        ("randaugment:loose_boxes=true", None),
        ("mixup,cutmix", ["image"]),
    ],
)
def test_the_ways_on_from_a_refusal_work(real_coco, augment, fields):
    with pytest.raises(UsageError, match="fields"):
        open_dataset(real_coco, "validation").batches(
            4, training=True, augment=augment.split(":")[0]
        )
    records = open_dataset(real_coco, "validation", fields=fields)
    assert len(take(records, 1, 4, augment=augment)["image"]) == 4


def test_the_manuals_examples(folder, tmp_path, monkeypatch):
    (tmp_path / "records").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    found = {}
    for code in blocks("augmentation.md", "python"):
        exec(code.replace("256", "4"), found)
    assert next(found["batches"])["image"].shape == found["batch"]["image"].shape
