"""Stage 5: from parts to a published data set."""
