"""Stage 4: what only comparing the images shows."""
