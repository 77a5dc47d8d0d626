"""Connects the stages into one Apache Beam graph, and runs that graph.

The work itself is plain Python in the stages: `sources`, `selection`, `encoding`, `curation` and
`writing`. Read `steps.py` first, because every other module builds its part of the graph with it.
Then follow the data: `read.py`, `select.py`, `prepare.py` and `write.py`. `compute.py` is a graph
of its own, for the stage `computing`.
"""
