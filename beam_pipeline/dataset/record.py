"""Reads the fields of a parsed record, in the same way for the standard and Kaggle layouts."""

from dataclasses import dataclass
from typing import Any

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.stats import Stats


@dataclass(frozen=True, eq=False)
class Record:
    """A parsed record, with the list of values for each of its keys."""

    features: dict[str, list[Any]]

    def values(self, *candidate_keys: str) -> list[Any]:
        """Returns the values under the first of these keys that the record has, or else `[]`."""
        for key in candidate_keys:
            if key in self.features:
                return self.features[key]
        return []

    def texts(self, *candidate_keys: str) -> list[str]:
        """Returns the same values as `values`, decoded as UTF-8 with invalid bytes replaced."""
        return [value.decode(errors="replace") for value in self.values(*candidate_keys)]

    @property
    def id(self) -> str:
        """Returns the image's id, or "" if the record has none."""
        return "".join(self.texts(keys.FILENAME, keys.KAGGLE_ID))

    @property
    def image(self) -> bytes:
        """Returns the encoded image. It is empty in a feature set, which stores no images."""
        return b"".join(self.values(keys.ENCODED, keys.KAGGLE_IMAGE))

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
        numbers = self.values(keys.LABEL, keys.KAGGLE_CLASS)
        indexes = (number - stats.label_offset for number in numbers)
        return [stats.classes[index] for index in indexes if 0 <= index < len(stats.classes)]
