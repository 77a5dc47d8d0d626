"""Stage 5: turns part files into a published data set.

Before encoding, `decision` works out which data set is wanted, `identity` and `overwrite` compare
it with what the output holds, and `room` checks the disk space. After encoding, `validation` checks
the totals, `shards` and `cuts` plan the shards, `staging` and `manifest` write them as work files
of a `transaction`, `summary` builds stats.json, and `commit` publishes everything.
"""
