"""Stage 1: from an input to samples, as a chain of tasks that any worker can run."""
