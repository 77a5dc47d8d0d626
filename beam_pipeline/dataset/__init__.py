"""The on-disk contract of a data set."""
