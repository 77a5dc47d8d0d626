"""Stage 3: from work units of samples to part files of records."""
