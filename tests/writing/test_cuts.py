import itertools
import random

import pytest

from beam_pipeline.writing import cuts


def test_no_shard_is_empty_and_each_is_within_one_record_of_the_mean():
    rng = random.Random(0)
    for _ in range(1500):
        tail = rng.choice([0.01, 0.5, 3])
        parts = [
            [int(16 + 100 * rng.lognormvariate(0, tail)) for _ in range(rng.randint(1, 12))]
            for _ in range(rng.randint(1, 8))
        ]
        lengths = [length for part in parts for length in part]
        shards = rng.randint(1, len(lengths))
        planned = cuts.plan_cuts(
            [len(part) for part in parts],
            [sum(part) for part in parts],
            shards,
            lambda indices, parts=parts: [parts[index] for index in indices],
        )
        assert (len(planned), planned[0].records, planned[-1].records) == (
            shards + 1,
            0,
            len(lengths),
        )
        for first, last in itertools.pairwise(planned):
            assert last.records > first.records
            assert last.offset == sum(lengths[: last.records])
            assert abs(last.offset - first.offset - sum(lengths) / shards) <= max(lengths) + 1
        as_one_part = cuts.plan_cuts(
            [len(lengths)],
            [sum(lengths)],
            shards,
            lambda indices, one=lengths: [one] * len(indices),
        )
        assert planned == as_one_part


def test_only_the_parts_that_are_cut_are_read():
    asked = []

    def read(indices):
        asked.extend(indices)
        return [[10] * 100] * len(indices)

    cuts.plan_cuts([100] * 1001, [1000] * 1001, 4, read)
    assert asked == [250, 500, 750]


@pytest.mark.parametrize(
    ("total", "num_shards", "hosts", "records", "expected"),
    [
        (1000, None, 1, 999, 10),
        (1, None, 1, 999, 1),
        (1000, None, 4, 999, 8),
        (1, None, 8, 999, 8),
        (1, 10, 4, 999, 12),
        (1, 16, 4, 11, 8),
        (1, 16, 4, 3, 3),
        (1, 16, 1, 11, 11),
    ],
)
def test_shard_counts(total, num_shards, hosts, records, expected):
    wanted = cuts.wanted_shards(total, num_shards, 100, hosts)
    assert cuts.possible_shards(wanted, records, hosts) == expected
