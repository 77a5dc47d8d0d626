"""Splits, folds, groups and caps, on made-up samples that need no files."""

import pickle
import random
import uuid
from collections import Counter, defaultdict

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from beam_pipeline import Config, Sample
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.pipeline import runners, steps
from beam_pipeline.pipeline.select import select

_rng = random.Random(0)
SIZES = {f"c{n}": _rng.randint(1, 40) for n in range(60)} | {"large": 6000}
SHARES = {"train": 0.7, "validation": 0.2, "test": 0.1}


def labelled(sizes, split=None):
    return [
        Sample(f"{split}/{name}/{n}", "uri", split, (name,))
        for name, size in sizes.items()
        for n in range(size)
    ]


def pending_samples(rows):
    return [
        ("samples", steps.Plain(each))
        for each in to_samples(rows.filter(manifest.is_pending(rows)))
    ]


@pytest.fixture
def choose(tmp_path):
    def run(samples, **options):
        path = tmp_path / uuid.uuid4().hex
        with runners.new_pipeline(PipelineOptions([])) as pipeline:
            config = Config(input="in", output="out", **options)
            chosen = select(pipeline | beam.Create(samples), config, may_write=False).rows
            chosen = steps.for_each(chosen, "Samples", pending_samples, tags=["samples"])["samples"]
            save = beam.Map(lambda everything: path.write_bytes(pickle.dumps(everything)))
            _ = chosen | beam.combiners.ToList() | save
        return sorted(pickle.loads(path.read_bytes()), key=lambda sample: sample.id)

    return run


def counts(samples):
    return Counter((sample.split, label) for sample in samples for label in sample.labels)


def test_each_class_is_within_one_image_of_its_share(choose):
    fixed = labelled({"c0": 9}, "test")
    chosen = choose(labelled(SIZES) + fixed, splits=SHARES)
    assert [sample for sample in chosen if sample.id.startswith("test/")] == fixed
    found = counts(chosen) - counts(fixed)
    assert found.total() == sum(SIZES.values())
    for name, size in SIZES.items():
        for split, share in SHARES.items():
            assert abs(found[split, name] - size * share) < 1, (name, split)


def test_many_tiny_classes_still_add_up_to_the_shares(choose):
    chosen = choose(labelled({f"c{n}": 2 for n in range(500)}), splits="train:0.8,validation:0.2")
    assert 160 < sum(sample.split == "validation" for sample in chosen) < 240


def test_the_seed_decides_and_the_order_of_arrival_does_not(choose):
    samples = labelled({"a": 50, "b": 30})
    first = choose(samples, splits=SHARES)
    assert choose(samples[::-1], splits=SHARES) == first
    assert choose(samples, splits=SHARES, seed=1) != first


def test_folds_replace_train_after_the_splits(choose):
    found = counts(choose(labelled(SIZES), splits="train:0.8,test:0.2", folds=5))
    assert {split for split, _ in found} == {"test", *(f"fold{n}" for n in range(5))}
    for name, size in SIZES.items():
        share = (size - found["test", name]) / 5
        assert all(abs(found[f"fold{n}", name] - share) < 1 for n in range(5)), name


@pytest.mark.parametrize("options", [{"splits": "train:0.75,validation:0.25"}, {"folds": 4}])
def test_groups_stay_together(choose, options):
    rng = random.Random(1)
    samples = [
        Sample(f"{patient}/{n}", "uri", None, ("ab"[patient % 2],), group=str(patient))
        for patient in range(200)
        for n in range(rng.randint(1, 9))
    ]
    chosen = choose(samples, group_by="patient", **options)
    splits = defaultdict(set)
    for sample in chosen:
        splits[sample.group].add(sample.split)
    assert (len(chosen), {len(each) for each in splits.values()}) == (len(samples), {1})
    for label in "ab":
        quarter = counts(samples)[None, label] / 4
        assert (
            abs(counts(chosen)["fold1" if "folds" in options else "validation", label] - quarter)
            <= 9
        )


def test_new_rows_follow_their_group(choose):
    known = [Sample(f"known{n}", "uri", "test", group=str(n)) for n in range(10)]
    new = [Sample(f"new{n}", "uri", group=str(n)) for n in range(30)]
    chosen = choose(known + new, group_by="patient", splits="train:0.5,validation:0.5")
    assert Counter(s.split for s in chosen) == {"test": 20, "train": 10, "validation": 10}


@pytest.mark.slow
def test_caps_are_exact_in_each_split_and_chosen_at_random(choose):
    samples = labelled(SIZES, "train") + labelled({"large": 30}, "test")
    chosen = choose(samples, max_per_class=20)
    assert counts(chosen) == {key: min(20, count) for key, count in counts(samples).items()}
    numbers = [int(s.id.split("/")[2]) for s in chosen if s.id.startswith("train/large")]
    assert min(numbers) < 2000 and max(numbers) > 4000
    assert Counter(s.split for s in choose(samples, limit=100)) == {"train": 100, "test": 30}


def test_a_cap_holds_for_every_label_of_an_image(choose):
    rng = random.Random(2)
    samples = [Sample(str(n), "uri", None, tuple(rng.sample("abcde", 2))) for n in range(300)]
    assert 15 <= max(counts(choose(samples, max_per_class=25)).values()) <= 25
