"""Defines a data set on disk: its shards, its manifest, `stats.json` and the commit records."""
