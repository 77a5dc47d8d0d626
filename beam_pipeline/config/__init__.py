"""Defines the options of every command.

Each option is defined once, as a field of a model. The flags, docs/options.md and the template's
metadata are all generated from those fields.
"""
