"""The order of training: which record stands at each position, as a pure function of the seed.

Positions count the rows of all global batches. Two steps lead from one to its record:

1. Within a window of positions, they are shuffled. A batch's rows form up to 16 lanes, and each
   lane takes a stretch of its own of what follows, so that a host reads little but its own records.
2. What follows is the groups in turn, each by its weight. A group goes through its members in
   blocks of neighbours, which it shuffles anew for each of its epochs. So reads are long.

Nothing here may change, or a job that is resumed after an upgrade would see other batches.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_pipeline.sample import hashing

_WINDOW_BYTES, _MOST_IN_A_WINDOW, _BLOCKS_IN_A_WINDOW, _LANES = 32 * 2**20, 2**16, 32, 16
# The groups' turns repeat after about this many, which is how exactly weights are met.
_TURNS = 10_000
_ROUNDS = 24


class RecordGroup(NamedTuple):
    members: np.ndarray | range
    weight: float
    # Whether members that follow one another mostly do so in a shard.
    is_dense: bool


def window_size(record_bytes: int, batch: int) -> int:
    return max(batch, min(_MOST_IN_A_WINDOW, _WINDOW_BYTES // record_bytes))


def _mixed(*values: np.ndarray | int) -> np.ndarray:
    """A uint64 hash of each row, by SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for value in values:
        state = state + np.asarray(value).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state


def _below(hashes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(1)).astype(np.int64) % bounds


def _permuted(places: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key fixes a permutation of its count's places: the swap-or-not shuffle."""
    for number in range(_ROUNDS):
        round_keys = _mixed(keys, number)
        partners = (_below(round_keys, counts) - places) % counts
        swaps = _mixed(round_keys ^ np.maximum(places, partners).astype(np.uint64)) >> np.uint64(63)
        places = np.where(swaps, partners, places)
    return places


def key_of(seed: int, repetition: int = 0) -> int:
    return hashing.position("reading", seed, str(repetition)) >> 1


def draws(key: int, positions: np.ndarray, count: int) -> np.ndarray:
    """`count` float32 numbers from 0 to below 1 for each position."""
    hashes = _mixed(key, 1, positions[:, None], np.arange(count))
    return (hashes >> np.uint64(40)).astype(np.float32) / 2**24


class ShuffledOrder:
    """With one group, each `epoch` positions from 0 on hold every member once."""

    def __init__(self, groups: Sequence[RecordGroup], epoch: int, batch: int, window: int) -> None:
        self._groups, self._epoch, self._batch, self._window = groups, epoch, batch, window
        self._sizes = np.array([len(group.members) for group in groups])
        # What fits in a window is read whole, so it can be shuffled record by record.
        is_blocked = np.array([group.is_dense for group in groups]) & (self._sizes > window)
        self._blocks = np.where(is_blocked, max(1, window // _BLOCKS_IN_A_WINDOW), 1)
        weights = np.array([group.weight for group in groups], float)
        turns = np.round(weights / weights.sum() * max(_TURNS, 16 * len(groups)))
        self._turns = np.maximum(1, turns).astype(np.int64)
        owners = np.repeat(np.arange(len(groups)), self._turns)
        ranks = np.concatenate([np.arange(count) for count in self._turns])
        evenly = np.argsort((ranks + 0.5) / self._turns[owners], kind="stable")
        self._owners, self._ranks = owners[evenly], ranks[evenly]

    def windows(self, key: int, first: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For ever, from the position `first` on: some positions, and their records."""
        epoch, offset = divmod(first, self._epoch)
        offset -= offset % self._window
        for start in itertools.count(epoch * self._epoch, self._epoch):
            for low in range(start + offset, start + self._epoch, self._window):
                positions = np.arange(low, min(low + self._window, start + self._epoch))
                lanes = positions % self._batch * min(_LANES, self._batch) // self._batch
                records = np.empty_like(positions)
                shuffled = np.lexsort((_mixed(key, 2, positions), lanes))
                records[shuffled] = self._in_turn(key, positions)
                yield positions[positions >= first], records[positions >= first]
            offset = 0

    def _in_turn(self, key: int, positions: np.ndarray) -> np.ndarray:
        rounds, turn = np.divmod(positions, len(self._owners))
        owners = self._owners[turn]
        sizes, blocks = self._sizes[owners], self._blocks[owners]
        epochs, places = np.divmod(rounds * self._turns[owners] + self._ranks[turn], sizes)
        keys, (block, inside), whole = (
            _mixed(key, 3, owners, epochs),
            np.divmod(places, blocks),
            sizes // blocks,
        )
        # The short last block stays last. The rotation makes it other records in each epoch.
        block = np.where(block < whole, _permuted(block % whole, whole, keys), block)
        places = (block * blocks + inside + _below(keys, sizes)) % sizes
        records = np.empty_like(positions)
        for owner in np.unique(owners):
            own, members = owners == owner, self._groups[owner].members
            is_range = isinstance(members, range)
            records[own] = members[0] + places[own] if is_range else np.take(members, places[own])
        return records
