import hashlib
import itertools
import random

import numpy as np

from beam_pipeline.reading import order
from beam_pipeline.reading.order import RecordGroup, ShuffledOrder


def records(count, batch, window, length, first=0, seed=0):
    shuffled = ShuffledOrder([RecordGroup(range(count), 1, True)], count, batch, window)
    windows = shuffled.windows(order.key_of(seed), first)
    return list(itertools.islice((n for _, numbers in windows for n in numbers.tolist()), length))


def test_any_epoch_is_a_permutation_and_any_start_agrees():
    rng = random.Random(0)
    for _ in range(40):
        count, batch = rng.randint(1, 700), rng.randint(1, 70)
        sizes, first = (count, batch, max(batch, rng.randint(1, 300))), rng.randrange(2 * count)
        numbers_drawn = records(*sizes, 2 * count)
        assert sorted(numbers_drawn[:count]) == sorted(numbers_drawn[count:]) == list(range(count))
        assert records(*sizes, 2 * count - first, first) == numbers_drawn[first:]


def test_a_small_set_is_shuffled_evenly():
    columns = np.reshape(records(5, 1, 100, 5 * 600), (-1, 5)).T
    assert all(np.ptp(np.bincount(column)) < 60 for column in columns)
    assert len(set(zip(*columns, strict=True))) > 110


def test_each_host_reads_long_stretches_that_a_batch_mixes():
    rows = np.reshape(records(100_000, 128, 1600, 1536), (12, 128))
    for share in np.split(rows, 8, axis=1):
        stretches = np.count_nonzero(np.diff(np.sort(share.ravel())) > 6) + 1
        assert stretches <= 8
    assert all(len(np.unique(batch // 1000)) > 20 for batch in rows)


def test_it_stays_as_it_is():
    """A job that is resumed after an upgrade must see the same batches."""
    numbers_drawn = records(5000, 32, 640, 12_000, seed=7), order.draws(1, np.arange(9), 7).tolist()
    assert hashlib.sha256(repr(numbers_drawn).encode()).hexdigest()[:16] == "5889ac2e2d1a5781"
