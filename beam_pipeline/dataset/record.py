"""Reads the fields of a parsed record, in the same way for every layout."""

from typing import Any

from beam_pipeline.dataset import keys, output_layouts
from beam_pipeline.dataset.stats import Stats


class Record:
    """A parsed record, with the list of values for each of its keys."""

    def __init__(self, stored: dict[str, list[Any]]) -> None:
        # The values by the keys of the record's own layout, and by the standard keys.
        self.stored = stored
        self.features = output_layouts.to_standard(stored)

    def values(self, key: str) -> list[Any]:
        """Returns the values of a standard key, or `[]` if the record lacks it."""
        return self.features.get(key, [])

    def texts(self, key: str) -> list[str]:
        """Returns the same values as `values`, decoded as UTF-8 with invalid bytes replaced."""
        return [value.decode(errors="replace") for value in self.values(key)]

    @property
    def id(self) -> str:
        """Returns the image's id, or "" if the record has none."""
        return "".join(self.texts(keys.FILENAME))

    @property
    def image(self) -> bytes:
        """Returns the encoded image. It is empty in a feature set, which stores no images."""
        return b"".join(self.values(keys.ENCODED))

    def user_columns(self) -> dict[str, str]:
        """Returns the value of each of the user's columns as text, by its record key."""
        texts = {}
        for key, values in self.features.items():
            if key.startswith(keys.COLUMN_PREFIX) and values:
                value = values[0]
                texts[key] = value.decode() if isinstance(value, bytes) else repr(value)
        return texts

    def labels(self, stats: Stats) -> list[str]:
        """Returns the class names of the record's labels, skipping numbers that have no class."""
        numbers = self.values(keys.LABEL)
        indexes = (number - stats.label_offset for number in numbers)
        return [stats.classes[index] for index in indexes if 0 <= index < len(stats.classes)]
