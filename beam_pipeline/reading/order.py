"""Computes the training order: which record is at each position, as a pure function of the seed.

A position counts the rows of all global batches, from the start of training. The order is built
in two steps:

1. A base sequence takes records from the groups in turn, each group as often as its weight says.
   A group goes through its members in blocks of neighbouring records, so that reads are long. The
   blocks are shuffled again for each of the group's epochs.
2. The base sequence is cut into windows, and the records are shuffled within each window. For
   this, the rows of a batch are divided into up to 16 lanes. Each lane gets one consecutive part
   of the window, so a host reads little besides the records of its own lanes.

The results must never change, or a job that is resumed after an upgrade would see other batches.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_pipeline.sample import hashing

_WINDOW_BYTES = 32 * 2**20
_MOST_IN_A_WINDOW = 2**16
_BLOCKS_IN_A_WINDOW = 32
_LANES = 16
# The schedule of the groups' turns repeats after about this many turns, which limits how exactly
# the weights are met. With very many groups, the schedule is longer.
_SCHEDULE_LENGTH = 10_000
_FEWEST_MEAN_TURNS = 16
_SHUFFLE_ROUNDS = 24

# Each use of the key hashes it with another salt, so that the uses are independent.
_AUGMENTATION_SALT = 1
_WINDOW_SALT = 2
_BLOCK_SALT = 3

# The constants of SplitMix64: its increment, and the shift and the factor of each mixing step.
_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_SPLITMIX_STEPS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
    (np.uint64(31), np.uint64(1)),
)
# A float32 holds whole numbers of this many bits exactly.
_FLOAT32_BITS = 24


class RecordGroup(NamedTuple):
    """Records that training draws from at a fixed rate, such as one class or one data set."""

    # The record numbers.
    members: np.ndarray | range
    # How often this group is drawn, relative to the other groups.
    weight: float
    # Whether consecutive members are mostly neighbours in a shard.
    is_dense: bool


def window_size(record_bytes: int, batch_size: int) -> int:
    """Returns how many records are read together: about 32 MB, but at least one batch."""
    return max(batch_size, min(_MOST_IN_A_WINDOW, _WINDOW_BYTES // record_bytes))


def _hash(*values: np.ndarray | int) -> np.ndarray:
    """Returns a uint64 hash for each element of the broadcast values, by SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for value in values:
        state = state + np.asarray(value).astype(np.uint64) + _SPLITMIX_INCREMENT
        for shift, factor in _SPLITMIX_STEPS:
            state = (state ^ (state >> shift)) * factor
    return state


def _below(hashes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Maps each hash to an integer from 0 to its bound minus 1."""
    return (hashes >> np.uint64(1)).astype(np.int64) % bounds


def _permute(indices: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Maps each index through the permutation of `range(count)` that its key selects.

    This is the swap-or-not shuffle, which needs no table of the whole permutation.
    """
    all_keys = _hash(keys, np.arange(_SHUFFLE_ROUNDS)[:, None])
    for round_keys, pivots in zip(all_keys, _below(all_keys, counts), strict=True):
        partners = (pivots - indices) % counts
        # Both indices of a pair hash the same value, so they agree on whether to swap.
        pair_ids = np.maximum(indices, partners).astype(np.uint64)
        swaps = _hash(round_keys ^ pair_ids) >> np.uint64(63)
        indices = np.where(swaps, partners, indices)
    return indices


def key_of(seed: int, repetition: int = 0) -> int:
    """Returns the key that selects an order and its augmentations.

    Each repetition of a seed gets another key.
    """
    return hashing.position("reading", seed, str(repetition)) >> 1


def draws(key: int, positions: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` random float32 numbers in [0, 1) for each position."""
    hashes = _hash(key, _AUGMENTATION_SALT, positions[:, None], np.arange(count))
    top_bits = hashes >> np.uint64(64 - _FLOAT32_BITS)
    return top_bits.astype(np.float32) / 2**_FLOAT32_BITS


class ShuffledOrder:
    """An endless shuffled order of records, which can be entered at any position.

    If there is only one group, each epoch holds every member once. `batch_size` counts the rows of
    all hosts together.
    """

    def __init__(
        self, groups: Sequence[RecordGroup], epoch_size: int, batch_size: int, window_size: int
    ) -> None:
        self._groups = groups
        self._epoch_size = epoch_size
        self._batch_size = batch_size
        self._window_size = window_size
        self._group_sizes = np.array([len(group.members) for group in groups])

        # A group that fits in a window is read whole, so it can be shuffled record by record.
        is_dense = np.array([group.is_dense for group in groups])
        uses_blocks = is_dense & (self._group_sizes > window_size)
        block_size = max(1, window_size // _BLOCKS_IN_A_WINDOW)
        self._block_sizes = np.where(uses_blocks, block_size, 1)

        # The schedule gives each group turns in proportion to its weight, and spreads them evenly.
        weights = np.array([group.weight for group in groups], float)
        schedule_length = max(_SCHEDULE_LENGTH, _FEWEST_MEAN_TURNS * len(groups))
        turn_counts = np.round(weights / weights.sum() * schedule_length)
        self._turn_counts = np.maximum(1, turn_counts).astype(np.int64)
        turn_groups = np.repeat(np.arange(len(groups)), self._turn_counts)
        turn_ranks = np.concatenate([np.arange(count) for count in self._turn_counts])
        turn_times = (turn_ranks + 0.5) / self._turn_counts[turn_groups]
        by_time = np.argsort(turn_times, kind="stable")
        # For each turn of the schedule: its group, and how many turns that group has had before.
        self._turn_groups = turn_groups[by_time]
        self._turn_ranks = turn_ranks[by_time]

    def windows(
        self, key: int, first: int, host: int = 0, hosts: int = 1
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each window's positions and record numbers for ever, from the position `first`.

        Only the rows of one host are computed, which are an equal part of each batch.
        """
        first_epoch, offset = divmod(first, self._epoch_size)
        # Windows count from the start of an epoch, and one must be computed whole.
        offset -= offset % self._window_size
        lane_count = min(_LANES, self._batch_size)
        for epoch_start in itertools.count(first_epoch * self._epoch_size, self._epoch_size):
            epoch_end = epoch_start + self._epoch_size
            for window_start in range(epoch_start + offset, epoch_end, self._window_size):
                window_end = min(window_start + self._window_size, epoch_end)
                positions = np.arange(window_start, window_end)
                rows_in_batch = positions % self._batch_size
                lanes = rows_in_batch * lane_count // self._batch_size
                # This sorts the positions by lane, and randomly within each lane.
                shuffled = np.lexsort((_hash(key, _WINDOW_SALT, positions), lanes))
                base_positions = np.empty_like(positions)
                base_positions[shuffled] = positions
                is_for_host = rows_in_batch * hosts // self._batch_size == host
                is_wanted = is_for_host & (positions >= first)
                yield positions[is_wanted], self._base_sequence(key, base_positions[is_wanted])
            offset = 0

    def _base_sequence(self, key: int, positions: np.ndarray) -> np.ndarray:
        """Returns the record number at each position, before the shuffle within windows."""
        # Find each position's group, and how far that group has come through its members.
        schedule_rounds, turns = np.divmod(positions, len(self._turn_groups))
        group_indices = self._turn_groups[turns]
        group_sizes = self._group_sizes[group_indices]
        drawn_before = schedule_rounds * self._turn_counts[group_indices] + self._turn_ranks[turns]
        group_epochs, indices = np.divmod(drawn_before, group_sizes)

        # Shuffle the whole blocks. A short last block stays last.
        epoch_keys = _hash(key, _BLOCK_SALT, group_indices, group_epochs)
        block_sizes = self._block_sizes[group_indices]
        blocks, indices_in_block = np.divmod(indices, block_sizes)
        whole_blocks = group_sizes // block_sizes
        shuffled_blocks = _permute(blocks % whole_blocks, whole_blocks, epoch_keys)
        blocks = np.where(blocks < whole_blocks, shuffled_blocks, blocks)
        # Rotating the members puts other records into that last block in each epoch.
        rotations = _below(epoch_keys, group_sizes)
        indices = (blocks * block_sizes + indices_in_block + rotations) % group_sizes

        records = np.empty_like(positions)
        for group_index in np.unique(group_indices):
            in_group = group_indices == group_index
            members = self._groups[group_index].members
            if isinstance(members, range):
                records[in_group] = members[0] + indices[in_group]
            else:
                records[in_group] = np.take(members, indices[in_group])
        return records
