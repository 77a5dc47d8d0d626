"""One parsed record, read the same way in either layout."""

from dataclasses import dataclass
from typing import Any

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.stats import Stats


@dataclass(frozen=True, eq=False)
class Record:
    features: dict[str, list[Any]]

    def values(self, *spellings: str) -> list[Any]:
        """Those of the first key that the record has."""
        return next((self.features[key] for key in spellings if key in self.features), [])

    def texts(self, *spellings: str) -> list[str]:
        return [value.decode(errors="replace") for value in self.values(*spellings)]

    @property
    def id(self) -> str:
        return "".join(self.texts(keys.FILENAME, keys.KAGGLE_ID))

    @property
    def image(self) -> bytes:
        """Empty in a feature set."""
        return b"".join(self.values(keys.ENCODED, keys.KAGGLE_IMAGE))

    def user_columns(self) -> dict[str, str]:
        """Returns the text of each kept column, by its key."""
        cells = {
            k: v[0] for k, v in self.features.items() if k.startswith(keys.COLUMN_PREFIX) and v
        }
        return {k: v.decode() if isinstance(v, bytes) else repr(v) for k, v in cells.items()}

    def labels(self, stats: Stats) -> list[str]:
        numbers = self.values(keys.LABEL, keys.KAGGLE_CLASS)
        places = (number - stats.label_offset for number in numbers)
        return [stats.classes[place] for place in places if 0 <= place < len(stats.classes)]
