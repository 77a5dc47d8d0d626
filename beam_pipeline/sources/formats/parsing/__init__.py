"""Text to rows and checked values, for the readers."""
