"""Stage 2, on metadata alone: the vocabulary, splits, caps, order and work units."""
