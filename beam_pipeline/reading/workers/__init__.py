"""Fills batches in worker processes, through shared memory.

`pool` runs in the user's process, `child` runs in each worker, and `memory` is what they share.
"""
