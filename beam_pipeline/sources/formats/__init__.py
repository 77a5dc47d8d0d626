"""Readers of annotation formats, with one module for each format.

`base` says what a format must provide, `recognition` finds the formats that an input has files of,
and `detect` chooses one of them. `parsing` has the helpers that read text, CSV, JSON and XML.
"""
