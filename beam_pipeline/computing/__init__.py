"""Runs a model over the records of a published data set, for `attach` and `features`.

`stage.py` defines the steps of such a run, which `pipeline/compute.py` gives to Beam.
`inference.py` feeds a model, and `columns.py` stores its outputs as attached columns.
"""
