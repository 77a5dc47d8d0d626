"""Annotation formats, one module each. `detect` chooses among them, and `parsing` reads files."""
