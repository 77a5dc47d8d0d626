"""Stage 2: decides the classes, splits, caps, order and work units, from metadata alone."""
