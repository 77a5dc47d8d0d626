"""Stage 4 of the pipeline, which finds the duplicates and flawed images among the encoded rows."""
