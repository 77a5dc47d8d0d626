"""Stage 3: encodes each work unit of samples into a part file of records."""
